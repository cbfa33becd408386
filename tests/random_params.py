"""Random parameters for a linen module, without compiling its initialisers."""

import jax
import numpy as np


def sample_params(module, *inputs, seed=0, mean=0.0, std=0.1):
    """Return normally distributed variables for `module`. Unlike `init`, no bias is zero."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(module.init, jax.random.key(0), *inputs)
    return jax.tree.map(lambda leaf: rng.normal(mean, std, leaf.shape).astype(leaf.dtype), shapes)
