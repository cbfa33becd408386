"""Samples the observations of a population's episodes, for a network's running statistics."""

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray, PyTree


class ObservationSampler:
    """Keeps one observation per environment, sampled uniformly from those that `add` received.

    Pass `add` to `play_members`, and `obs` to `rlkit.networks.update_statistics`.

    Args:
        key: Seeds the sampling.

    Attributes:
        obs: The samples, ``[B, ...]``, or None before the first call of `add`.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from rlkit.experiment.populations import ObservationSampler
        >>> sampler = ObservationSampler(jax.random.key(0))
        >>> sampler.add(np.array([[1.0], [2.0]]), np.array([True, True]))
        >>> sampler.add(np.array([[1.0], [9.0]]), np.array([True, False]))
        >>> sampler.obs.tolist()
        [[1.0], [2.0]]
    """

    def __init__(self, key: PRNGKeyArray) -> None:
        self.obs: PyTree[np.ndarray] = None
        self._rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        self._counts = np.zeros((), int)

    def add(self, obs: PyTree[np.ndarray], valid: Bool[np.ndarray, " B"]) -> None:
        """Add one timestep of observations ``[B, ...]``. In the first, all must be `valid`."""
        if self.obs is None:
            self.obs = jax.tree.map(np.array, obs)
        self._counts = self._counts + valid
        # Reservoir sampling: the n-th observation replaces the sample with probability 1 / n.
        is_selected = valid & (self._rng.random(len(valid)) * self._counts < 1)
        if not np.count_nonzero(is_selected):
            return
        for samples, entry in zip(jax.tree.leaves(self.obs), jax.tree.leaves(obs), strict=True):
            samples[is_selected] = entry[is_selected]
