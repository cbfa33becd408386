"""The logic of one agent step: validity, lives, repeats, scores and truncation.

These functions are pure, and accept NumPy or JAX arrays of shape `[B]`, so the host loop and the
compiled rollout both call them. An agent step is `begin_step`, then `add_emulator_step` until no
environment is active, then `finish_step`.
"""

from typing import Any, NamedTuple

from jaxtyping import PyTree

from rlkit.envs.arrays import get_array_module
from rlkit.envs.backends import BackendStep, fire
from rlkit.envs.timestep import Step

type AnyArray = Any
"""A NumPy or JAX array."""


class StepRules(NamedTuple):
    """The static options of a step.

    Attributes:
        episodic_life: A life loss terminates the episode, without resetting the environment.
        clip_rewards: Clip the summed reward to [-1, 1].
        life_loss_fire_steps: The number of emulator steps for which FIRE follows a life loss.
    """

    episodic_life: bool
    clip_rewards: bool
    life_loss_fire_steps: int


class EpisodeState(NamedTuple):
    """What one agent step carries to the next."""

    lives: AnyArray
    score: AnyArray
    length: AnyArray
    needs_reset: AnyArray  # The last step was `game_over`.
    needs_fire: AnyArray  # The last step was a life loss, and FIRE must follow it.


class StepProgress(NamedTuple):
    """An agent step in progress. Rewards and flags accumulate over its emulator steps."""

    action: AnyArray  # The environment action.
    repeats: AnyArray
    is_stepped: AnyArray  # The environment is not paused.
    is_active: AnyArray  # The environment takes another emulator step.
    reward: AnyArray
    raw_reward: AnyArray
    terminated: AnyArray
    truncated: AnyArray
    game_over: AnyArray
    elapsed: AnyArray


def init_episodes(lives: AnyArray) -> EpisodeState:
    """Return the state after a reset of every environment."""
    xp = get_array_module(lives)
    shape = lives.shape
    return EpisodeState(
        lives=lives.astype(xp.int32),
        score=xp.zeros(shape, float),
        length=xp.zeros(shape, int),
        needs_reset=xp.zeros(shape, bool),
        needs_fire=xp.zeros(shape, bool),
    )


def begin_step(
    rules: StepRules, state: EpisodeState, action: AnyArray, repeats: AnyArray, is_stepped: AnyArray
) -> StepProgress:
    """Start an agent step. The result's `action` is the one to send to the emulators."""
    xp = get_array_module(state.score)
    if rules.life_loss_fire_steps:
        action = xp.where(state.needs_fire, fire.FIRE_ACTION, action)
        repeats = xp.where(state.needs_fire, rules.life_loss_fire_steps - 1, repeats)
    zeros = xp.zeros(is_stepped.shape, state.score.dtype)
    all_false = xp.zeros(is_stepped.shape, bool)
    return StepProgress(
        action=action,
        repeats=repeats,
        is_stepped=is_stepped,
        is_active=is_stepped,
        reward=zeros,
        raw_reward=zeros,
        terminated=all_false,
        truncated=all_false,
        game_over=all_false,
        elapsed=xp.zeros(is_stepped.shape, xp.int32),
    )


def add_emulator_step(
    rules: StepRules, state: EpisodeState, progress: StepProgress, result: BackendStep
) -> tuple[EpisodeState, StepProgress]:
    """Add one emulator step. The rewards and flags of `result` are zero in the inactive rows."""
    xp = get_array_module(state.score)
    in_episode = progress.is_active & ~state.needs_reset
    terminated = progress.terminated | result.terminated
    lives = state.lives
    if rules.episodic_life:
        # Ignore zero lives: Pong always reports zero, and some games continue at zero.
        lost_life = in_episode & (result.lives > 0) & (result.lives < lives)
        terminated = terminated | lost_life
        lives = xp.where(progress.is_active, result.lives, lives)

    raw_reward = result.reward if result.raw_reward is None else result.raw_reward
    score = state.score + raw_reward
    if result.score is not None:
        score = xp.where(xp.isnan(result.score), score, result.score)

    truncated = progress.truncated | result.truncated
    elapsed = progress.elapsed + in_episode
    next_state = EpisodeState(lives, score, state.length, state.needs_reset, state.needs_fire)
    return next_state, StepProgress(
        action=progress.action,
        repeats=progress.repeats,
        is_stepped=progress.is_stepped,
        is_active=in_episode & ~(terminated | truncated) & (elapsed <= progress.repeats),
        reward=progress.reward + result.reward,
        raw_reward=progress.raw_reward + raw_reward,
        terminated=terminated,
        truncated=truncated,
        game_over=progress.game_over | result.terminated | result.truncated,
        elapsed=elapsed,
    )


def finish_step(
    rules: StepRules, state: EpisodeState, progress: StepProgress, obs: PyTree
) -> tuple[EpisodeState, Step]:
    """Complete an agent step whose last observations are `obs`, and return its record."""
    xp = get_array_module(state.score)
    is_reset = progress.is_stepped & state.needs_reset
    valid = progress.is_stepped & ~(state.needs_reset | state.needs_fire)
    score = xp.where(is_reset, 0, state.score)
    length = xp.where(is_reset, 0, state.length + progress.elapsed)
    needs_reset = xp.where(progress.is_stepped, progress.game_over, state.needs_reset)
    needs_fire = state.needs_fire
    if rules.life_loss_fire_steps:
        lost_life = progress.terminated & ~progress.game_over
        needs_fire = xp.where(progress.is_stepped, lost_life, needs_fire)
    reward = progress.reward.clip(-1, 1) if rules.clip_rewards else progress.reward
    return EpisodeState(state.lives, score, length, needs_reset, needs_fire), Step(
        obs=obs,
        reward=reward.astype(xp.float32),
        raw_reward=progress.raw_reward.astype(xp.float32),
        terminated=progress.terminated,
        truncated=progress.truncated & ~progress.terminated,
        game_over=progress.game_over,
        valid=valid,
        score=score.copy(),  # A caller that modifies the record must not affect the state.
        length=length.copy(),
        elapsed=progress.elapsed * valid,
        action=progress.action,
        repeats=progress.repeats,
    )
