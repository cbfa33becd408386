"""The scan driver: each rollout is one XLA program, which includes the environments."""

import contextlib
from typing import Any

import jax
from jaxtyping import PRNGKeyArray, PyTree

from rlkit._records import Rollout, Tally
from rlkit.envs import Envs
from rlkit.envs.traced import trace_envs
from rlkit.rollout.actor import Actor, GroupInputs
from rlkit.rollout.scan import RolloutScan, ScanState
from rlkit.rollout.worker_thread import StopCheck

# XLA's default schedule hands a timestep's small operations to threads, which compete with the
# emulators for the cores.
_COMPILER_OPTIONS = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}

# A program contains the addresses of its envpool instances, so they must outlive its execution.
# These are the environments of programs that an interrupt left running, with no way to wait.
_retained_envs: list[list[Envs]] = []


class ScanDriver:
    """Holds the state of a `RolloutScan`, and the emulators that its program refers to.

    The arguments are those of `HostDriver`.
    """

    def __init__(
        self,
        env_groups: list[Envs],
        group_inputs: list[GroupInputs],
        *,
        actor: Actor,
        length: int,
        redraw: bool,
        sharding: jax.sharding.Sharding | None,
    ) -> None:
        self._env_groups = env_groups
        self._traced_groups = [trace_envs(envs) for envs in env_groups]
        self._group_inputs = group_inputs
        self._redraw = redraw
        self._sharding = sharding
        options: dict[str, Any] = {}
        if sharding is not None:
            options = {"in_shardings": sharding, "out_shardings": sharding}
        self._scan = RolloutScan(
            self._traced_groups,
            actor=actor,
            length=length,
            redraw=redraw,
            act=jax.jit(actor.act, **options),
        )
        self._collect = jax.jit(
            self._scan.collect_and_reduce,
            donate_argnames="handle",
            compiler_options=_COMPILER_OPTIONS,
            **options,
        )
        self._handle: jax.Array | None = None
        self._state: ScanState | None = None

    def collect(
        self, params: PyTree, key: PRNGKeyArray, check_stop: StopCheck = lambda: None
    ) -> tuple[Rollout, Tally]:
        """Collect one rollout. After any exception, only `close` may be called."""
        check_stop()
        if self._state is None:
            resets = [envs.reset() for envs in self._traced_groups]
            state = self._scan.start(params, key, resets, self._group_inputs)
            handle = self._traced_groups[0].get_handle()
            self._handle, state = jax.device_put((handle, state), self._sharding)
        elif self._redraw:
            state = self._scan.resample_actions(params, key, self._state)
        else:
            state = self._state
        self._handle, self._state, rollout, stats = self._collect(params, key, self._handle, state)
        return rollout, self._scan.summarise(*stats)

    def close(self) -> None:
        """Wait for the program, and then stop the emulators."""
        if self._handle is not None:
            _retained_envs.append(self._env_groups)
            if self._handle.is_deleted():  # The interrupt came between dispatch and assignment.
                return
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # `collect` has raised it.
                self._handle.block_until_ready()
            _retained_envs.remove(self._env_groups)
        for envs in self._env_groups:
            envs.close()
