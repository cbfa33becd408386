"""Cases that step environments: the examples, the collector, repetition and evaluation."""

import itertools
import os
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import Case, adapt_generator

CHECKOUT = Path(__file__).parents[2]
REPLAY = "--learning-starts 0 --buffer-size 1e5 --evaluate-steps None"
# Those with a counterpart in CleanRL have its batch size and its updates for each step.
LEARNERS = {
    "ppo": "",
    "pqn": "--num-envs 8 --rollout-length 128 --epochs 4 --minibatches 4",
    "one_step": "--evaluate-steps None",
    "dqn": REPLAY,
    "sac": f"{REPLAY} --no-shared-trunk",
}
# The first inputs of Rainbow and IQN have dqn_zoo's settings, and that of IMPALA has Cleanba's.
PUBLISHED_AGENTS = [
    ("rainbow", "Rainbow", REPLAY),
    ("rainbow", "DER", f"{REPLAY} --preset der"),
    (
        "iqn",
        "dqn_zoo's IQN",
        f"{REPLAY} --arch nature --n-steps 1 --acting-fraction-count 64 --rollout-length 1",
    ),
    ("iqn", "BTR", f"{REPLAY} --preset btr --num-envs 8 --batch-size 32 --steps-per-update 8"),
    ("impala", "8x20", "--num-envs 8 --minibatches 1"),
    ("impala", "32x20, Nature", "--num-envs 32 --arch nature"),
    ("dqn", "DrQ", f"{REPLAY} --preset drq"),
    ("pqn", "Hadamax, 8x8", "--arch hadamax --num-envs 8 --rollout-length 8 --minibatches 2"),
]
OTHER_SHAPES = {
    "ppo": "--num-envs 64 --rollout-length 8",
    "pqn": "--num-envs 128 --rollout-length 8 --minibatches 8",
    "one_step": "--evaluate-steps None --num-envs 128",
    "dqn": f"{REPLAY} --num-envs 64 --batch-size 256 --steps-per-update 32",
    "sac": f"{REPLAY} --num-envs 64 --batch-size 256 --steps-per-update 32",
}
SCAN_INPUTS = [
    ("Pong-v5", 8, 128),
    ("Seaquest-v5", 8, 128),
    ("Qbert-v5", 8, 128),
    ("MsPacman-v5", 32, 16),
    ("CartPole-v1", 16, 128),
    ("Acrobot-v1", 8, 32),
    ("MountainCar-v0", 64, 64),
    ("CartPole-v1", 256, 16),
]


def run_example(name, flags, tick, checkout=CHECKOUT):
    """The example as users run it, logging included, with the library of the same checkout."""
    sys.path[:0] = [str(checkout / "examples"), str(checkout)]
    import jax

    import rlkit

    record = rlkit.Run.record

    def record_and_tick(run, tally, *args, **items):
        record(run, tally, *args, **items)
        tick(tally.emulated, lambda: jax.block_until_ready(items))

    rlkit.Run.record = record_and_tick
    with tempfile.TemporaryDirectory() as directory:
        script = checkout / "examples" / f"{name}.py"
        sys.argv = [str(script), *flags.split(), "--run-dir", directory]
        runpy.run_path(sys.argv[0], run_name="__main__")


def run_collector(game, num_envs, length, backend, driver=None):
    """A policy that costs next to nothing."""
    import jax

    import rlkit

    envs, key = rlkit.envs.make(game, num_envs, backend=backend), jax.random.key(0)

    def policy(params, key, obs):
        return jax.random.randint(key, (len(obs),), 0, envs.num_actions), None

    with rlkit.Collector(envs, policy, length=length, driver=driver) as collect:
        while True:
            rollout, tally = collect(None, key)
            rollout.obs.block_until_ready()  # One program computes all its fields.
            yield tally.steps


def run_repetition(game, num_envs):
    """The environment layer alone, with random actions that are repeated 0 to 10 times."""
    import rlkit

    rng = np.random.default_rng(0)
    with rlkit.envs.make(game, num_envs, max_repetition=10) as envs:
        envs.reset()
        while True:
            yield envs.step(rng.integers(envs.num_actions, size=num_envs)).elapsed.sum()


def run_evaluation(game, games):
    """Complete calls of `rlkit.evaluate` on an untrained network, with emulator start-up."""
    import jax

    import rlkit

    envs = rlkit.envs.make(game, 1)
    network = rlkit.networks.ActorCritic(rlkit.networks.Nips(), envs.num_actions)
    params = jax.jit(network.init)(jax.random.key(0), envs.blank_obs)
    while True:
        yield sum(rlkit.evaluate(rlkit.Policy(network, params), games, env=game).lengths)


def run_sb3(function, *args):
    import sb3_a2c

    return getattr(sb3_a2c, function)(*args)


def run_sb3_ppo(env_id, tick):
    import sb3_ppo

    sb3_ppo.train(env_id, tick)


def run_bare_envpool(game):
    """Random actions in envpool's asynchronous mode, with several environments for each core."""
    import envpool

    batch_size = 2 * os.cpu_count()
    pool = envpool.make_gymnasium(f"{game}-v5", num_envs=4 * batch_size, batch_size=batch_size)
    rng = np.random.default_rng(0)
    pool.async_reset()
    while True:
        info = pool.recv()[-1]
        yield np.count_nonzero(info["elapsed_step"])  # Zero on reset steps.
        pool.send(rng.integers(pool.action_space.n, size=batch_size), info["env_id"])


def run_synchronous_envpool(env_id, num_envs, length):
    """Precomputed random actions through envpool's `step`, with its default threads."""
    import envpool

    pool = envpool.make_gymnasium(env_id, num_envs=num_envs)
    actions = np.random.default_rng(0).integers(pool.action_space.n, size=(16, length, num_envs))
    pool.reset()
    for rollout_actions in itertools.cycle(actions.astype(np.int32)):
        elapsed_steps = [pool.step(action)[-1]["elapsed_step"] for action in rollout_actions]
        yield np.count_nonzero(elapsed_steps)  # Zero on reset steps.


def make_training_case(row, name, game, flags, label, **peer):
    rlkit_side = {"rlkit": partial(run_example, name, f"--env {game} {flags}")}
    limit = {"bare": partial(adapt_generator, partial(run_bare_envpool, game))}
    return Case(row, f"{game}, {label}", "steps", rlkit_side | peer | limit, use_subprocesses=True)


def make_stepping_case(row, game, label, **implementations):
    return Case(
        row,
        f"{game}, {label}",
        "steps",
        implementations | {"bare": partial(run_bare_envpool, game)},
    )


def list_cases():
    for game, count, length in [("Pong", 32, 5), ("Seaquest", 8, 20)]:
        shape, label = f"--num-envs {count} --rollout-length {length}", f"{count}x{length}"
        for arch in ("nips", "nature"):
            peer = partial(run_sb3, "train", game, arch, count, length)
            yield make_training_case(
                f"paac-{arch}", "paac", game, f"{shape} --arch {arch}", label, SB3=peer
            )
        yield make_training_case("figar", "paac", game, f"{shape} --max-repetition 10", label)
    yield make_training_case("paac-recurrent", "paac", "Pong", "--recurrent", "32x5")
    for name, flags in LEARNERS.items():
        yield make_training_case(name, name, "Pong", flags, "usual batch")
        yield make_training_case(name, name, "Qbert", OTHER_SHAPES[name], "wide batch")
    for name, label, flags in PUBLISHED_AGENTS:
        yield make_training_case(name, name, "Pong", flags, label)

    for row, env_id in [("ppo-box", "Pendulum-v1"), ("ppo-dict", "MiniGrid-DoorKey-5x5-v0")]:
        implementations = {
            "rlkit": partial(run_example, "ppo", f"--env {env_id} --steps 1e7"),
            "SB3": partial(run_sb3_ppo, env_id),
        }
        yield Case(row, env_id, "steps", implementations, use_subprocesses=True)

    for flags in ("--pairs 32", "--pairs 256 --num-envs 512"):
        es = {"rlkit": partial(run_example, "es", f"--env CartPole-v1 --steps 1e9 {flags}")}
        yield Case("es", f"CartPole, {flags.split()[1]} pairs", "steps", es, use_subprocesses=True)
    for domain in ("city", "walker"):
        poet = {"rlkit": partial(run_example, "poet", f"--domain {domain}")}
        yield Case("poet", domain, "steps", poet, use_subprocesses=True)

    for env_id, count, length in SCAN_INPUTS:
        implementations = {
            "rlkit": partial(run_collector, env_id, count, length, "envpool", "scan"),
            "envpool": partial(run_synchronous_envpool, env_id, count, length),
        }
        yield Case("collector-scan", f"{env_id}, {count}x{length}", "steps", implementations)
    for backend, large in {"envpool": 512, "ale": 64, "gymnasium": 32}.items():
        for game, count, length in [("Pong", 8, 128), ("Qbert", large, 5)]:
            rlkit_side = partial(run_collector, game, count, length, backend)
            yield make_stepping_case(
                f"collector-{backend}", game, f"{count}x{length}", rlkit=rlkit_side
            )
    for game, count in [("Pong", 8), ("Qbert", 64)]:
        yield make_stepping_case(
            "repetition", game, f"{count} envs", rlkit=partial(run_repetition, game, count)
        )
    for game, count in [("Breakout", 2), ("Breakout", 16)]:
        rlkit_side, peer = (
            partial(run_evaluation, game, count),
            partial(run_sb3, "evaluate", game, count),
        )
        yield make_stepping_case("evaluation", game, f"{count} envs", rlkit=rlkit_side, SB3=peer)
