"""Checks and synthetic data for custom losses and loops. They need no emulator or test runner."""

from rlkit.testing import probes
from rlkit.testing.data import loss_inputs, replay_batch, rollout
from rlkit.testing.loss_checks import check_loss

__all__ = ["check_loss", "loss_inputs", "probes", "replay_batch", "rollout"]
