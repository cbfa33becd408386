"""Derivation of per-environment seeds.

The 31-bit seeds that the emulators accept are divided into blocks of `MAX_ENVS`. Each run seed has
an even block for training, and the next odd block for evaluation.
"""

import operator
from numbers import Integral

import numpy as np

from rlkit.errors import ConfigError

MAX_ENVS = 2**14
_BLOCK_PAIR_COUNT = 65521  # The largest prime below 2**16.


def derive_env_seeds(seed: int, num_envs: int, *, evaluation: bool = False) -> list[int]:
    """Return `num_envs` seeds from the training or evaluation block of the run seed `seed`.

    With the backends' default, ``seed + index``, runs 1 and 2 would share all but one environment.
    Here two run seeds share environments only if they differ by a multiple of 65,521.
    """
    if not isinstance(num_envs, Integral) or not 1 <= num_envs <= MAX_ENVS:
        raise ConfigError(f"num_envs must be from 1 to {MAX_ENVS}, got {num_envs}")
    block = operator.index(seed) % _BLOCK_PAIR_COUNT * 2 + int(evaluation)
    first_seed = block * MAX_ENVS + 1
    return list(range(first_seed, first_seed + num_envs))


def derive_resume_seed(env_seed: int, step: int) -> int:
    """Return the seed of an environment that restarts at `step`. At step 0 it is `env_seed`.

    The seeds of one batch stay distinct, and a training seed never becomes an evaluation seed.
    """
    if operator.index(step) < 0:
        raise ConfigError(f"step must be non-negative, got {step}")
    if step == 0:
        return env_seed
    block, index = divmod(env_seed - 1, MAX_ENVS)
    block_hash, index_offset = np.random.SeedSequence([block, step]).generate_state(2).tolist()
    derived_block = block_hash % _BLOCK_PAIR_COUNT * 2 + block % 2
    return derived_block * MAX_ENVS + (index + index_offset) % MAX_ENVS + 1
