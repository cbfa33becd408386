"""Drop path: sampling a subnetwork of a `FractalNet`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from rlkit.networks.fractal import FractalNet

# Folded into the key, so that the caller can use the same key for other sampling.
_KEY_SALT = 0xF4AC7A15


def draw_paths(network: nn.Module, key: PRNGKeyArray) -> dict[str, PyTree]:
    """Sample the branches that drop path keeps (Larsson et al. 2017).

    With probability 1/2 the sample is global, and keeps one uniformly chosen column. Otherwise it
    is local: it keeps each level-k skip with probability 1/2, and each deep branch with probability
    ``2**-k`` if both of its halves have a path. If no path remains, the top skip is kept. When one
    branch of a join is dropped, the other has weight 1.

    Args:
        network: Any network.
        key: A random key. It remains safe to use for other sampling.

    Returns:
        A variable collection to use as ``network.apply(params | paths, obs)``. It is empty unless
        `network` is a `FractalNet` with `drop_path`.

    Examples:
        >>> import jax
        >>> from rlkit import networks
        >>> network = networks.FractalNet(networks.Fractal(levels=3, drop_path=True), tools=1)
        >>> paths = networks.draw_paths(network, jax.random.key(0))
        >>> jax.tree.map(len, paths)  # A weight for each join.
        {'paths': {'torso': {'level1': 2, 'level2': 1}}}
    """
    if not (isinstance(network, FractalNet) and network.torso.drop_path):
        return {}
    return {"paths": {"torso": _sample_skip_weights(network.torso.levels, key)}}


@functools.partial(jax.jit, static_argnums=0)
def _sample_skip_weights(levels: int, key: PRNGKeyArray) -> dict[str, Array]:
    """Return, for each level above 0, the weight of the skip in each of its joins."""
    # The axes are (level, skip or deep branch, block). An extra last level is for global sampling.
    shape = (levels + 1, 2, 2 ** (levels - 1))
    uniform = jax.random.uniform(jax.random.fold_in(key, _KEY_SALT), shape)
    is_global = uniform[-1, 0, 0] < 0.5
    global_column = jnp.floor(uniform[-1, 1, 0] * levels)

    has_path = uniform[0, 0] < 0.5
    skip_weights = {}
    for level in range(1, levels):
        block_count = len(has_path) // 2
        skip_uniform, deep_uniform = uniform[level, :, :block_count]
        keeps_skip = skip_uniform < 0.5
        keeps_deep = (deep_uniform < 0.5**level) & has_path[::2] & has_path[1::2]
        has_path = keeps_skip | keeps_deep
        # A block without its deep branch uses its skip, even a dropped one. That only affects the
        # output at the top level, because a parent drops a branch that has no path.
        local_weights = jnp.where(keeps_deep, keeps_skip / (level + 1), 1.0)
        skip_weights[f"level{level}"] = jnp.where(is_global, level <= global_column, local_weights)
    return skip_weights
