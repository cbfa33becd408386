"""The novelty of an environment, relative to an archive of earlier ones."""

import chex
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from rlkit._checks import check_positive


def novelty(
    points: Float[ArrayLike, "N D"], archive: Float[ArrayLike, "M D"], *, neighbours: int = 5
) -> Float[Array, " N"]:
    """Compute each point's mean Euclidean distance to its nearest neighbours in an archive.

    POET (Wang et al. 2019) ranks candidate environments by this measure.

    Args:
        points: Feature vectors of shape [N, D].
        archive: Feature vectors of shape [M, D].
        neighbours: The number of nearest neighbours. If M is smaller, all M are used.

    Returns:
        The mean distances, of shape [N].

    Examples:
        >>> from rlkit.evolution import novelty
        >>> novelty([[0.0], [5.0]], archive=[[1.0], [3.0], [9.0]], neighbours=2).tolist()
        [2.0, 3.0]
    """
    check_positive(neighbours=neighbours)
    points = jnp.asarray(points, jnp.float32)
    archive = jnp.asarray(archive, jnp.float32)
    chex.assert_shape([points, archive], (None, points.shape[-1]))
    distances = jnp.linalg.norm(points[:, None] - archive[None], axis=-1)
    return jnp.sort(distances, axis=1)[:, :neighbours].mean(axis=1)
