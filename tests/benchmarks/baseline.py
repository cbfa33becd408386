"""Cases that time each trainer beside the same trainer of another checkout."""

from functools import partial

from harness import Case
from training import REPLAY, run_example

FLAGS = {
    "paac": "",
    "ppo": "",
    "pqn": "",
    "one_step": "--evaluate-steps None",
    "dqn": REPLAY,
    "sac": REPLAY,
    "es": "",
}
ATARI_FLAGS = {
    "paac": "",
    "ppo": "--preset quick",
    "pqn": "--preset quick",
    "one_step": "--preset quick",
    "dqn": "--arch nips",
    "sac": "--preset quick",
}


def make_case(name, env, flags, checkout):
    flags = f"--env {env} --steps 1e8 {FLAGS[name]} {flags}"
    implementations = {
        "rlkit": partial(run_example, name, flags),
        "baseline": partial(run_example, name, flags, checkout=checkout),
    }
    return Case(f"baseline-{name}", env, "steps", implementations, use_subprocesses=True)


def list_cases(checkout):
    for name in FLAGS:
        yield make_case(name, "CartPole-v1", "", checkout)
    for name, flags in ATARI_FLAGS.items():
        yield make_case(name, "Pong", flags, checkout)
