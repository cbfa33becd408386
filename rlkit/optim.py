"""Optax transformations that reproduce the optimisers of the reference implementations."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

from rlkit._checks import check_finite, check_positive, check_range
from rlkit._precision import promote_to_float32
from rlkit.errors import ConfigError
from rlkit.schedules import Schedule

__all__ = [
    "ClipMode",
    "Semantics",
    "anneal",
    "clip",
    "freeze_batch_stats",
    "gradient_statistics",
    "rmsprop",
]

ClipMode = Literal["global", "local", "none"]
"""The gradients whose norm `clip` limits: all together, each array separately, or none."""

Semantics = Literal["tf1", "torch"]
"""The framework whose RMSProp `rmsprop` reproduces."""

RMSPROP_SEMANTICS: Semantics = "torch"
RMSPROP_DECAY = 0.99
RMSPROP_EPS: dict[Semantics, float] = {"torch": 1e-5, "tf1": 0.1}


def rmsprop(
    learning_rate: float,
    *,
    decay: float = RMSPROP_DECAY,
    eps: float | None = None,
    semantics: Semantics = RMSPROP_SEMANTICS,
) -> optax.GradientTransformation:
    """Create the uncentred RMSProp of PyTorch or TensorFlow 1, without momentum.

    The two differ in the position of `eps` and in the initial mean square v. The defaults of
    `optax.rmsprop` match neither. For a gradient g::

        v = decay * v + (1 - decay) * g^2

        "torch":  update = -learning_rate * g / (sqrt(v) + eps)    v starts at 0
        "tf1":    update = -learning_rate * g / sqrt(v + eps)      v starts at 1

    Args:
        learning_rate: The non-negative step size.
        decay: The decay rate of v, in ``[0, 1)``.
        eps: A positive constant, whose units depend on `semantics`. The default is A2C's 1e-5 for
            ``"torch"``, and PAAC's 0.1 for ``"tf1"``.
        semantics: ``"torch"`` or ``"tf1"``.

    Returns:
        An `optax.GradientTransformation`.

    Raises:
        ConfigError: If an argument is out of range.

    References:
        Mnih et al. 2016 (A3C); Clemente et al. 2017 (PAAC).

    Examples:
        Here v = 0.25 * 2^2 = 1, so the update is -0.5 * 2 / (1 + 1):

        >>> import jax.numpy as jnp
        >>> from rlkit import optim
        >>> optimiser = optim.rmsprop(0.5, decay=0.75, eps=1.0)
        >>> opt_state = optimiser.init(jnp.array(0.0))
        >>> update, opt_state = optimiser.update(jnp.array(2.0), opt_state)
        >>> print(update)
        -0.5
    """
    if semantics not in ("tf1", "torch"):
        raise ConfigError(f"semantics must be 'tf1' or 'torch', got {semantics!r}")
    if eps is None:
        eps = RMSPROP_EPS[semantics]
    if not callable(learning_rate):
        check_finite(learning_rate=learning_rate)
        check_positive(learning_rate=learning_rate, or_zero=True)
    check_positive(eps=eps)
    check_range("at least 0 and below 1", lambda x: (x >= 0) & (x < 1), decay=decay)
    if semantics == "tf1":
        return optax.rmsprop(learning_rate, decay, eps, initial_scale=1.0, eps_in_sqrt=True)
    return optax.rmsprop(learning_rate, decay, eps, initial_scale=0.0, eps_in_sqrt=False)


def clip(mode: ClipMode, max_norm: float = 1.0) -> optax.GradientTransformation:
    """Create a transformation that limits the L2 norm of gradients.

    The norm is computed in float32 or wider, and each gradient keeps its dtype::

        clipped = g * min(max_norm / norm(g), 1)

    Args:
        mode: ``"global"`` treats all gradients as one vector g, ``"local"`` clips each array
            separately, and ``"none"`` disables clipping.
        max_norm: The positive upper bound of the norm.

    Returns:
        A stateless `optax.GradientTransformation`.

    Raises:
        ConfigError: If `mode` is unknown, or `max_norm` is not positive.

    Examples:
        The global norm of (6, 8) is 10:

        >>> import jax.numpy as jnp
        >>> from rlkit import optim
        >>> grads = jnp.array([6.0]), jnp.array([8.0])
        >>> for mode in ("global", "local"):
        ...     transformation = optim.clip(mode, max_norm=5.0)
        ...     clipped, _ = transformation.update(grads, transformation.init(grads))
        ...     print(mode, *clipped)
        global [3.] [4.]
        local [5.] [5.]
    """
    if mode not in ("global", "local", "none"):
        raise ConfigError(f"mode must be 'global', 'local' or 'none', got {mode!r}")
    if mode == "none":
        return optax.identity()
    check_positive(max_norm=max_norm)

    # Not optax.clip_by_global_norm, whose norm overflows in float16 and which rounds differently.
    def clip_by_norm(grads: PyTree) -> PyTree:
        norm = optax.tree.norm(promote_to_float32(grads))
        return _scale_tree(grads, jnp.minimum(max_norm / norm, 1))

    if mode == "global":
        return optax.stateless(lambda grads, _: clip_by_norm(grads))
    return optax.stateless(lambda grads, _: jax.tree.map(clip_by_norm, grads))


def freeze_batch_stats(
    optimiser: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimiser so that neither gradients nor weight decay change ``batch_stats``.

    `rlkit.minibatches.train_epochs` and the example scripts apply it. Unlike
    `optax.selective_transform`, it leaves the structure of the optimiser's state unchanged.

    Args:
        optimiser: The transformation to wrap.

    Returns:
        A transformation whose updates are zero under every ``"batch_stats"`` dictionary key.

    Examples:
        >>> import jax.numpy as jnp
        >>> import optax
        >>> from rlkit import optim
        >>> optimiser = optim.freeze_batch_stats(optax.sgd(0.5))
        >>> grads = {"params": jnp.array(1.0), "batch_stats": jnp.array(1.0)}
        >>> updates, _ = optimiser.update(grads, optimiser.init(grads))
        >>> print(updates["params"], updates["batch_stats"])
        -0.5 0.0
    """
    optimiser = optax.with_extra_args_support(optimiser)

    def zero_batch_stats(path: tuple[Any, ...], leaf: Array) -> Array:
        is_frozen = jax.tree_util.DictKey("batch_stats") in path
        return jnp.zeros_like(leaf) if is_frozen else leaf

    def update(
        grads: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, PyTree]:
        grads = jax.tree.map_with_path(zero_batch_stats, grads)
        updates, state = optimiser.update(grads, state, params, **extra_args)
        return jax.tree.map_with_path(zero_batch_stats, updates), state

    return optax.GradientTransformationExtraArgs(optimiser.init, update)


def anneal(schedule: Schedule) -> optax.GradientTransformationExtraArgs:
    """Create a transformation that multiplies updates by ``schedule(step)``.

    Optax's schedules count updates. This one takes the environment step count, so it does not
    depend on the batch size and has no state to checkpoint. Place it last in an `optax.chain`.

    Args:
        schedule: A function of the environment step count, such as `rlkit.schedules.linear`.

    Returns:
        A stateless transformation, whose ``update`` requires the keyword argument ``step``.

    Examples:
        A quarter of the way through the schedule, the update is 0.75 of SGD's -2:

        >>> import jax.numpy as jnp
        >>> import optax
        >>> from rlkit import optim, schedules
        >>> schedule = schedules.linear(1.0, 0.0, horizon_steps=1000)
        >>> optimiser = optax.chain(optax.sgd(2.0), optim.anneal(schedule))
        >>> opt_state = optimiser.init(jnp.array(0.0))
        >>> update, opt_state = optimiser.update(jnp.array(1.0), opt_state, step=250.0)
        >>> print(update)
        -1.5
    """

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, *, step: ArrayLike, **_: Any
    ) -> tuple[PyTree, PyTree]:
        return _scale_tree(updates, promote_to_float32(schedule(step))), state

    return optax.GradientTransformationExtraArgs(optax.identity().init, update)


def gradient_statistics(grads: PyTree) -> dict[str, Float[Array, ""]]:
    """Compute summary metrics over all elements of a gradient pytree.

    Args:
        grads: A pytree of arrays.

    Returns:
        The float32 scalars ``grad_norm`` (L2), ``grad_mean``, ``grad_std``, ``grad_min`` and
        ``grad_max``, by name.

    Examples:
        >>> import jax.numpy as jnp
        >>> from rlkit import optim
        >>> metrics = optim.gradient_statistics({"a": jnp.array([3.0]), "b": jnp.array([4.0])})
        >>> print(metrics["grad_norm"], metrics["grad_mean"], metrics["grad_std"])
        5.0 3.5 0.5
    """
    leaves = [jnp.asarray(leaf, jnp.float32) for leaf in jax.tree.leaves(grads)]
    element_count = float(sum(leaf.size for leaf in leaves))
    norm = optax.tree.norm(leaves)
    mean = optax.tree.sum(leaves) / element_count
    variance = jnp.maximum(norm**2 / element_count - mean**2, 0)
    return {
        "grad_norm": norm,
        "grad_mean": mean,
        "grad_std": jnp.sqrt(variance),
        "grad_min": optax.tree.min(leaves),
        "grad_max": optax.tree.max(leaves),
    }


def _scale_tree(tree: PyTree, scale: Array) -> PyTree:
    """Multiply each leaf by `scale`. Unlike `optax.tree.scale`, this preserves its dtype."""
    return jax.tree.map(lambda leaf: (leaf * scale).astype(leaf.dtype), tree)
