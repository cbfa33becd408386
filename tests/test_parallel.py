"""Sharded computations match those on one device, and hosts exchange only data."""

import pickle
import signal
import sys
from collections import Counter
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import optax
import pytest

import rlkit
from rlkit import parallel
from rlkit._host_messages import decode_message

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(5, 12, 64)).astype(np.float32)
WEIGHTS = RNG.normal(size=(64, 64)).astype(np.float32) / 8
VALID = RNG.random((5, 12)) < 0.7


def compute_loss(weights, inputs, key=None):
    return jnp.square(inputs @ weights).sum(-1), {"first": inputs[:, 0]}


def count_flops_per_device(function, *args):
    return jax.jit(function).lower(*args).compile().cost_analysis()["flops"]


def test_masked_mean_grad_distributes_a_sharded_batch():
    def compute_gradient(weights, inputs, valid):
        return rlkit.losses.masked_mean_grad(compute_loss, weights, inputs, valid=valid)

    sharded_batch = parallel.shard((INPUTS, VALID), parallel.make_mesh(), axis=1)
    grads, metrics = jax.jit(compute_gradient)(WEIGHTS, *sharded_batch)

    valid_inputs = INPUTS[VALID]
    expected = 2 * valid_inputs.T @ valid_inputs @ WEIGHTS / len(valid_inputs)
    np.testing.assert_allclose(grads, expected, atol=1e-5)
    assert metrics["first"] == pytest.approx(valid_inputs[:, 0].mean(), abs=1e-6)
    assert grads.is_fully_replicated
    unsharded_flops = count_flops_per_device(compute_gradient, WEIGHTS, INPUTS, VALID)
    assert (
        count_flops_per_device(compute_gradient, WEIGHTS, *sharded_batch) < 0.35 * unsharded_flops
    )


def test_train_epochs_distributes_a_sharded_batch():
    optimiser = optax.with_extra_args_support(optax.sgd(0.01))

    def train(inputs, valid):
        learner = WEIGHTS, optimiser.init(WEIGHTS), jax.random.key(0)
        (weights, _, _), _ = rlkit.minibatches.train_epochs(
            compute_loss, optimiser, learner, inputs, step=0, valid=valid, epochs=2, minibatches=1
        )
        return weights

    sharded_batch = parallel.shard((INPUTS, VALID), parallel.make_mesh(), axis=1)
    expected = jax.jit(train)(INPUTS, VALID)
    np.testing.assert_allclose(jax.jit(train)(*sharded_batch), expected, atol=1e-6)
    unsharded_flops = count_flops_per_device(train, INPUTS, VALID)
    assert count_flops_per_device(train, *sharded_batch) < 0.4 * unsharded_flops


def test_es_distributes_a_population_with_sharded_keys():
    es = rlkit.evolution.Es()
    state = es.init(WEIGHTS)
    keys = jax.random.split(jax.random.key(0), 8)
    sharded_keys = parallel.shard(keys, parallel.make_mesh())

    def compute_returns(keys):
        return es.evaluate(lambda weights: (INPUTS @ weights).sum(), state, keys, chunk_pairs=8)

    expected = jax.jit(compute_returns)(keys)
    np.testing.assert_allclose(jax.jit(compute_returns)(sharded_keys), expected, atol=1e-2)
    unsharded_flops = count_flops_per_device(compute_returns, keys)
    assert count_flops_per_device(compute_returns, sharded_keys) < 0.35 * unsharded_flops
    assert jax.jit(es.ask)(state, sharded_keys).addressable_shards[0].data.shape == (4, 64, 64)


def test_local_inverts_replicate_and_shard():
    mesh = parallel.make_mesh()
    tree = {"x": jnp.arange(8), "key": jax.random.key(3)}
    replicated = parallel.replicate(tree, mesh)
    sharded = parallel.shard(tree["x"], mesh)
    assert sharded.addressable_shards[1].data.tolist() == [2, 3]
    assert len(replicated["x"].devices()) == 4

    local_tree, local_array, _ = parallel.local((replicated, sharded, "text"))

    assert local_tree["key"] == tree["key"]
    for array in (local_tree["x"], local_array):
        assert array.devices() == {jax.devices()[0]}
        assert array.tolist() == list(range(8))


@pytest.fixture
def two_equal_hosts(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(parallel.multihost_utils, "process_allgather", lambda x: np.stack([x, x]))
    monkeypatch.setattr(pickle, "loads", pytest.fail)


@pytest.mark.parametrize(
    "value",
    [
        None,
        signal.SIGTERM,
        rlkit.Tally(3, [1.5], [3], 12, {"actions": Counter({2: 3})}),
        {"steps": 10**30, "limit": float("inf"), (1, 2): [True, b"x", {"a"}], "file": Path("a")},
        rlkit.experiment.Evaluation("Pong", [1.0], [2], [3.0]),
        (np.float32(2), np.array(["ab"]), np.zeros((0, 3), np.int8), np.eye(2, dtype=bool)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_gather_preserves_values_and_types(two_equal_hosts, value):
    assert repr(parallel.gather(value)) == repr([value, value])


def test_gather_preserves_jax_arrays(two_equal_hosts):
    key = jax.random.key(1)
    array = jnp.ones(2, jnp.bfloat16)
    actual_key, actual_array = parallel.gather((key, array))[1]
    assert actual_key == key
    chex.assert_trees_all_equal(actual_array, array, strict=True)


def test_gather_rejects_code(two_equal_hosts):
    with pytest.raises(TypeError, match="only data"):
        parallel.gather([print])


@pytest.mark.parametrize(
    "node",
    [
        ["namedtuple", ["this", "s"], []],
        ["dataclass", ["builtins", "print"], ["x"]],
        ["enum", ["builtins", "dict"], "x"],
        ["array", "object", [1], bytes(8)],
    ],
)
def test_decoding_imports_and_calls_nothing(node):
    with pytest.raises(ValueError, match=r"another host sent|OBJECT"):
        decode_message(msgspec.msgpack.encode(node))
    assert "this" not in sys.modules


@pytest.mark.parametrize("size", [1, 2, 3, 6])
def test_vmap_across_devices_equals_vmap(size):
    def compute_results(inputs, key):
        return {"sum": inputs.sum(), "key": jax.random.fold_in(key, 1)}

    arguments = (INPUTS[0, :size], jax.random.split(jax.random.key(0), size))
    mapped = parallel.vmap_across_devices(compute_results, size, jax.local_devices()[:2])
    results = parallel.local(mapped(*arguments))
    expected = jax.vmap(compute_results)(*arguments)
    np.testing.assert_allclose(results["sum"], expected["sum"], atol=1e-5)
    assert (results["key"] == expected["key"]).all()
