"""Side effects that are hidden from JAX still run, once each and in the order of their handle."""

import jax
import jax.numpy as jnp
from jax.experimental import io_callback

from rlkit import envs
from rlkit.envs.effects import call_without_effects
from rlkit.envs.traced import trace_envs


def test_hidden_callback_runs_at_every_iteration():
    received_handles = []

    def record_handle(handle):
        received_handles.append(int(handle))
        return handle + 1

    def run_iteration(handle, _):
        return call_without_effects(lambda x: io_callback(record_handle, x, x), handle), None

    program = jax.jit(lambda handle: jax.lax.scan(run_iteration, handle, length=3)[0])
    assert not program.trace(jnp.int32(0)).jaxpr.effects
    assert program(program(jnp.int32(0))) == 6
    assert received_handles == list(range(6))


def test_envpool_step_has_effects_only_in_xla():
    with envs.make("CartPole-v1", 2) as batch:
        traced_envs = trace_envs(batch)
        state, _ = traced_envs.reset()

        def run_step(handle, actions):
            handle = traced_envs.send(handle, state, actions, skip=False)
            return traced_envs.recv(handle, state, actions)

        traced = jax.jit(run_step).trace(traced_envs.get_handle(), jnp.zeros(2, int))
        assert not traced.jaxpr.effects
        assert "has_side_effect = true" in traced.lower().as_text()
