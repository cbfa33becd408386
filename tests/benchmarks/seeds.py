"""Cases for `ppo_seeds.py` on gymnax, at the settings of purejaxrl's PPO."""

from functools import partial

from harness import Case
from training import run_example

COMMON_FLAGS = (
    "--rollout-length 128 --epochs 4 --widths 64 64 --no-shared-torso --value-clip 0.2 --arch mlp"
)
FLAGS = {
    "CartPole-v1": "--steps 5e6 --num-envs 4 --minibatches 4 --learning-rate 2.5e-4",
    "Breakout-MinAtar": (
        "--steps 1e7 --num-envs 64 --minibatches 8 --learning-rate 5e-3 --activation relu "
        "--layout flat"
    ),
}


def make_flags(env, seed_count):
    return f"--env gymnax/{env} --seeds {seed_count} {COMMON_FLAGS} {FLAGS[env]}"


def run_seeds(env, seed_count, tick):
    """The example as users run it. A tick follows the records of every seed, from one call."""
    step_counts = []

    def tick_after_last_seed(step_count, finish):
        step_counts.append(step_count)
        if len(step_counts) == seed_count:
            tick(sum(step_counts), finish)
            step_counts.clear()

    run_example("ppo_seeds", make_flags(env, seed_count), tick_after_last_seed)


def list_cases():
    for env in FLAGS:
        for seed_count in (1, 32):
            implementations = {"rlkit": partial(run_seeds, env, seed_count)}
            label = f"{env}, {seed_count} seeds"
            yield Case("ppo-seeds", label, "steps", implementations, use_subprocesses=True)
