import jax
import jax.numpy as jnp
import numpy as np
import pytest
from transitions import VALID

from rlkit.errors import ConfigError
from rlkit.minibatches import scan_epochs

# This generator compiles several times faster than the default.
KEY = jax.random.key(0, impl="unsafe_rbg")
OTHER_KEY = jax.random.key(1, impl="unsafe_rbg")
SAMPLE_IDS = np.arange(21.0).reshape(7, 3)


def record_minibatches(key, ids=SAMPLE_IDS, epochs=3, **options):
    """Return the sum of the valid `ids` over all updates, and the arguments of each update."""

    def update(total, ids, nested, *, valid, state=None):
        return total + (ids * valid).sum(), (ids, nested["pairs"], valid, state)

    nested = {"pairs": jnp.stack([ids, -ids], -1)}
    return scan_epochs(update, 0.0, ids, nested, valid=VALID, key=key, epochs=epochs, **options)


def test_each_epoch_has_every_valid_sample_once_in_a_new_order():
    # The gradient of the sum is the number of times that each sample was included.
    count_uses = jax.grad(
        lambda ids, key: record_minibatches(key, ids, minibatches=4), has_aux=True
    )
    count_uses = jax.jit(jax.vmap(count_uses, (0, None)))
    results = [jax.device_get(count_uses(SAMPLE_IDS[None], key)) for key in (KEY, OTHER_KEY, KEY)]
    use_counts, (ids, pairs, valid, _) = jax.tree.map(lambda *x: np.concatenate(x), *results)
    assert ids.shape == (3, 3, 4, 6)  # Keys, epochs, minibatches, samples.
    assert (use_counts == 3 * VALID).all()
    assert (pairs == np.stack([ids, -ids], -1)).all()
    assert set(valid.sum(-1).flat) == {4, 5}
    orders = [tuple(ids[index][valid[index]]) for index in np.ndindex(3, 3)]
    assert all(sorted(order) == SAMPLE_IDS[VALID].tolist() for order in orders)
    assert len(set(orders)) == 6
    assert orders[:3] == orders[6:]


def test_sequences_are_shuffled_as_units_with_their_recurrent_state():
    record = jax.jit(lambda key: record_minibatches(key, minibatches=2, state=np.arange(3)))
    total, (ids, _, valid, env_indices) = jax.device_get(record(KEY))
    assert total == 3 * SAMPLE_IDS[VALID].sum()
    for index in np.ndindex(3, 2):
        assert (ids[index] == SAMPLE_IDS[:, env_indices[index]]).all()
    for epoch in range(3):
        assert sorted(ids[epoch][valid[epoch]]) == SAMPLE_IDS[VALID].tolist()


def test_empty_state_adds_a_time_axis_of_length_one():
    _, outputs = jax.eval_shape(lambda: record_minibatches(KEY, minibatches=7, state=()))
    ids, _, valid, state = outputs
    assert (ids.shape, valid.shape, state) == ((3, 7, 1, 3), (3, 7, 1, 3), ())


@pytest.mark.parametrize(
    ("options", "error_type", "message"),
    [
        ({"minibatches": 22}, ConfigError, r"number of samples \(21\), got 22"),
        ({"minibatches": 4, "state": np.zeros(3)}, ConfigError, r"environments \(3\), got 4"),
        ({"minibatches": 0}, ConfigError, "minibatches must be positive"),
        ({"minibatches": 2, "epochs": 0}, ConfigError, "epochs must be positive"),
        ({"minibatches": 2, "ids": SAMPLE_IDS.T}, AssertionError, "prefix"),
    ],
)
def test_invalid_counts_and_shapes_raise(options, error_type, message):
    with pytest.raises(error_type, match=message):
        jax.eval_shape(lambda: record_minibatches(KEY, **options))
