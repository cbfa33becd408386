"""The flags of a replay buffer, and of the schedule of updates from it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlkit import replay
from rlkit.errors import ConfigError
from rlkit.experiment import memory_estimates
from rlkit.experiment.flags.batches import RolloutFlags
from rlkit.experiment.flags.network import NetworkFlags
from rlkit.experiment.flags.numbers import Count, Fraction, Natural, Positive
from rlkit.experiment.flags.run import may_change, may_rise
from rlkit.replay import layouts
from rlkit.runs.memory_limits import Allocation
from rlkit.runs.run import Run


@dataclass(frozen=True)
class ReplayFlags(RolloutFlags, NetworkFlags):
    """The replay buffer and the schedule of updates.

    `make_buffer` uses `buffer_size` and `host_replay`. The training script passes the other flags
    to `rlkit.replay.make_updates` and `rlkit.replay.count_updates`.
    """

    buffer_size: Count = 1_000_000
    """The buffer's capacity in steps. A million Atari steps take 7.4 GB."""
    host_replay: bool = may_change(False)
    """Keep the buffer's frames in host memory, for a GPU with too little memory for them."""
    batch_size: Count = 32
    """Transitions sampled for each update."""
    learning_starts: Natural = 20_000
    """Warm-up steps before the first update."""
    steps_per_update: Positive = 4.0
    """The update period in steps, summed over environments. It may be fractional."""
    n_steps: Count = 1
    """The number of rewards that each target sums before it bootstraps."""
    priority_alpha: Fraction = 0.0
    """Sample transitions in proportion to this power of their TD error. 0 is uniform sampling."""
    priority_beta: Fraction = 0.4
    """The exponent of the importance weights at step 0."""
    priority_anneal_steps: Count = may_rise(10_000_000)
    """The step at which that exponent reaches 1. By default, --steps."""

    def defaults(self) -> dict[str, Any]:
        """Anneal the exponent of the importance weights over all of `steps`."""
        return super().defaults() | {"priority_anneal_steps": self.steps}

    def make_buffer(self) -> replay.Replay:
        """Validate the replay flags, and allocate a buffer for the training environments.

        It warns if the run would end before its first update.

        Returns:
            An empty buffer of `buffer_size` steps, on the device or, with `host_replay`, on the
            host. Pass it to ``run.restore(buffer, "replay")`` to resume with the saved steps.

        Raises:
            ConfigError: The network is recurrent, `priority_beta` is set without `priority_alpha`,
                or the buffer exceeds the available memory.
        """
        if self.recurrent or self.arch == "lstm":
            raise ConfigError(
                "the replay buffer samples single transitions and requires a feedforward network; "
                f"got recurrent={self.recurrent}, arch={self.arch!r}"
            )
        self.check_needs("priority_beta", "--priority-alpha", self.priority_alpha > 0)
        envs = self.environments
        layout = replay.layout(
            self.buffer_size,
            envs.num_envs,
            envs.obs_shape,
            envs.obs_dtype,
            stack=self._stack_size,
            max_repetition=max(self.protocol.repetitions),
        )
        buffer = replay.host.init(layout) if self.host_replay else replay.init(layout)
        if self.updates_by(self.steps) == 0:
            warnings.warn(
                f"the run ends before its first update: --steps is {self.steps:,} and "
                f"--learning-starts is {self.learning_starts:,}",
                stacklevel=2,
            )
        return buffer

    def make_run(self, may_change: Sequence[str] = (), **options: Any) -> Run:
        """As `RunFlags.make_run`. For a new run, also check that `buffer_size` is large enough.

        Raises:
            ConfigError: The buffer cannot store one rollout, one n-step transition or one batch.
        """
        run = super().make_run(may_change, **options)
        if not run.resumed:
            self._check_replay_sizes()
        return run

    def updates_by(self, step: int) -> int:
        """Count the updates that are due from step 0 to `step`, by `rlkit.replay.count_updates`.

        Examples:
            >>> from rlkit.experiment import flags
            >>> flags.ReplayFlags(env="CartPole-v1", learning_starts=100).updates_by(140)
            10
        """
        return replay.count_updates(
            0, step, learning_starts=self.learning_starts, steps_per_update=self.steps_per_update
        )

    @property
    def _stack_size(self) -> int:
        return self.protocol.atari.stack if self.protocol.atari else 1

    @property
    def _frames_per_step(self) -> float:
        return layouts.choose_frames_per_step(self._stack_size, max(self.protocol.repetitions))

    def _estimate_update_memory(self) -> list[Allocation]:
        return memory_estimates.estimate_replay(self, self._stack_size, self._frames_per_step)

    def _check_replay_sizes(self) -> None:
        if self.buffer_size > layouts.MAX_COUNT:
            raise ConfigError(f"--buffer-size must be at most 2**30, got {self.buffer_size:,}")
        stack = self._stack_size
        row_count = layouts.compute_row_count(self.buffer_size, self.num_envs)
        ring_length = layouts.compute_ring_length(row_count, stack, self._frames_per_step)
        if self.n_steps > row_count:
            raise self._make_capacity_error(
                f"--n-steps {self.n_steps:,} with --num-envs {self.num_envs:,}",
                required_size=self.n_steps * self.num_envs,
            )
        if self.rollout_length > layouts.compute_max_rollout_length(row_count, ring_length, stack):
            raise self._make_capacity_error(
                f"--rollout-length {self.rollout_length:,} with --num-envs {self.num_envs:,}",
                required_size=stack * self.rollout_length * self.num_envs,
            )
        if self.batch_size > self.buffer_size:
            raise self._make_capacity_error(
                f"--batch-size {self.batch_size:,}", required_size=self.batch_size
            )
        updates_per_rollout = self.num_envs * self.rollout_length / self.steps_per_update
        if updates_per_rollout > layouts.MAX_COUNT:
            raise ConfigError(
                f"--steps-per-update {self.steps_per_update:g} gives over 2**30 updates per "
                "rollout; increase it"
            )

    def _make_capacity_error(self, cause: str, *, required_size: int) -> ConfigError:
        return ConfigError(
            f"--buffer-size {self.buffer_size:,} is too small for {cause}; "
            f"increase it to {required_size:,}"
        )
