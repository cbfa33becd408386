"""The update of a network's non-trainable variables, such as batch normalisation's statistics."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PyTree

from rlkit import spaces
from rlkit.networks.architectures import Network, make_initial_states
from rlkit.networks.batch_axes import merge_batch_axes
from rlkit.networks.composite import RunningNorm
from rlkit.networks.model import DIFFERENTIABLE_COLLECTIONS
from rlkit.networks.modes import STATISTICS, select_modes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _StaticNetwork:
    """A module as an argument of `jax.jit`. Unlike a static argument, it need not be hashable."""

    module: nn.Module = dataclasses.field(metadata={"static": True})


def has_statistics(params: PyTree) -> bool:
    """Return whether `params` has variables that `update_statistics` would update.

    Args:
        params: The variables of a linen module.

    Returns:
        True if there is a collection that gradients do not train, such as ``batch_stats``.

    Examples:
        >>> from rlkit import networks
        >>> networks.has_statistics({"params": {}})
        False
        >>> networks.has_statistics({"params": {}, "batch_stats": {}})
        True
    """
    return isinstance(params, Mapping) and not params.keys() <= set(DIFFERENTIABLE_COLLECTIONS)


def update_statistics(
    network: nn.Module,
    params: PyTree,
    obs: PyTree[Array],
    valid: Bool[Array, "*B"] | None = None,
    state: PyTree = None,
    first: Bool[Array, "T B"] | None = None,
) -> PyTree:
    """Update the statistics of `Normalised`, `nn.BatchNorm` and other stateful layers.

    Every other forward pass uses the stored statistics and leaves them unchanged, so acting, the
    loss and evaluation all compute the same function. Call this once per rollout, after learning
    from it. It runs one compiled forward pass in training mode: a module whose ``__call__`` has a
    parameter named ``train``, ``training`` or ``is_training`` receives True for it.

    Args:
        network: A linen module.
        params: The variables of `network`. If they have no statistics, nothing is computed.
        obs: Observations ``[*B, ...]``.
        valid: Mask, shape ``[*B]``. Invalid samples are ignored, and may be NaN. Without it, `obs`
            has one batch axis.
        state: The recurrent state before a time-major `obs`, with shapes ``[B, ...]``. Without it,
            a recurrent network starts from its initial state for each sample.
        first: With `state`, whether each observation starts an episode, ``[T, B]``.

    Returns:
        `params`, with new values in the collections other than ``params``.

    Examples:
        >>> import flax.linen as nn
        >>> import jax, jax.numpy as jnp
        >>> from rlkit import networks
        >>> network = networks.QNetwork(nn.BatchNorm(momentum=0.5), num_actions=2)
        >>> obs = jnp.array([[2.0], [6.0], [jnp.nan]])
        >>> params = jax.jit(network.init)(jax.random.key(0), obs)
        >>> valid = jnp.array([True, True, False])
        >>> params = networks.update_statistics(network, params, obs, valid)
        >>> print(params["batch_stats"]["torso"]["mean"])
        [2.]
    """
    if not has_statistics(params):
        return params
    if valid is None:
        valid = jnp.ones(spaces.get_batch_size(obs), bool)
    statistics = _compute_statistics(_StaticNetwork(network), params, obs, valid, state, first)
    return type(params)({**params, **statistics})


@jax.jit
def _compute_statistics(
    static_network: _StaticNetwork,
    params: PyTree,
    obs: PyTree[Array],
    valid: Array,
    state: PyTree,
    first: Array | None,
) -> dict[str, PyTree]:
    network = static_network.module
    names = [name for name in params if name not in DIFFERENTIABLE_COLLECTIONS]
    obs = _replace_invalid_samples(obs, valid)
    if jax.tree.leaves(state):
        inputs: tuple[Any, ...] = (obs, state, first)
    else:
        obs = merge_batch_axes(obs, valid.ndim)
        inputs = (obs,)
        if isinstance(network, Network):
            inputs = (obs, make_initial_states(network, obs))

    rngs = {"dropout": jax.random.key(0)}
    with nn.intercept_methods(functools.partial(_call_with_mask, valid)), select_modes():
        _, updated = network.apply(params, *inputs, rngs=rngs, mutable=[STATISTICS, *names])
    return {
        name: optax.tree.where(valid.any(), updated[name], nn.FrozenDict(params[name]).unfreeze())
        for name in names
    }


def _replace_invalid_samples(obs: PyTree[Array], valid: Array) -> PyTree[Array]:
    """Replace invalid samples by copies of valid ones, for layers that cannot take a mask."""
    is_valid = valid.ravel()
    indices = jnp.arange(is_valid.size)
    (valid_indices,) = jnp.nonzero(is_valid, size=is_valid.size)
    substitutes = valid_indices[indices % jnp.maximum(is_valid.sum(), 1)]
    sources = jnp.where(is_valid, indices, substitutes).reshape(valid.shape)
    return jax.tree.map(lambda leaf: leaf[sources], merge_batch_axes(obs, valid.ndim))


def _call_with_mask(
    valid: Array, method: Callable[..., Any], args: Any, kwargs: Any, context: Any
) -> Any:
    """Pass `valid` to each normalisation layer whose input starts with the batch's axes."""
    is_normalisation = isinstance(context.module, nn.BatchNorm | RunningNorm)
    if not (is_normalisation and context.method_name == "__call__" and args):
        return method(*args, **kwargs)
    shape = args[0].shape
    for batch_shape in (valid.shape, (valid.size,), (1, valid.size)):
        if shape[: len(batch_shape)] == batch_shape:
            mask = valid.reshape(*batch_shape, *[1] * (len(shape) - len(batch_shape)))
            if kwargs.get("mask") is not None:
                mask = mask & jnp.broadcast_to(kwargs["mask"], shape).astype(bool)
            return method(*args, **(kwargs | {"mask": jnp.broadcast_to(mask, shape)}))
    return method(*args, **kwargs)
