"""POET's bipedal walker. It requires Box2D, which the `walker` extra installs."""

from rlkit.envs.walker.domain import Walker

__all__ = ["Walker"]
