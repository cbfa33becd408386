"""The cases that only compute: networks, losses, returns, attacks, bounds, ES and the city."""

from functools import partial

import ask_and_tell
import jax
import jax.numpy as jnp
import numpy as np
from harness import Case

from rlkit import losses, networks, returns, robust
from rlkit.envs.city import City

RNG, KEY, ACTIONS = np.random.default_rng(0), jax.random.key(0), 18


def repeat_call(size, function, *args):
    function, args = jax.jit(function), jax.device_put(args)
    while True:
        jax.block_until_ready(function(*args))
        yield size


def sample_floats(*shape):
    return RNG.random(shape, np.float32)


def sample_frames(count, stack=4):
    return RNG.integers(256, size=(count, stack, 84, 84), dtype=np.uint8)


def make_params(network, *inputs):
    """Any weights take the same time, and these need no compiling."""
    shapes = jax.eval_shape(network.init, {"params": KEY, "dropout": KEY}, *inputs)
    return jax.tree.map(lambda x: (sample_floats(*x.shape) - 0.5) / 20, shapes)


def run_gradient(arch, count):
    network = networks.QNetwork(getattr(networks, arch.capitalize())(), ACTIONS)
    obs, first = sample_frames(count)[None], np.zeros((1, count), bool)
    memory = jax.tree.map(lambda x: jnp.stack([x] * count), network.initial_state(obs.shape[2:]))

    def loss(params, obs, first, *, state):
        q, _ = network.apply(params, obs, state, first, rngs={"dropout": KEY})
        return jnp.square(q).sum(-1), ()

    def step(params, obs, memory):
        return losses.masked_mean_grad(loss, params, obs, first, valid=~first, state=memory)

    yield from repeat_call(count, step, make_params(network, obs[0]), obs, memory)


def run_torch(arch, count, attack_steps=0):
    """One gradient of the weights, or a PGD attack."""
    import sb3_networks
    import torch

    device, layers = "cuda" if torch.cuda.is_available() else "cpu", getattr(sb3_networks, arch)()
    network = torch.nn.Sequential(*layers, torch.nn.Linear(layers[-2].out_features, ACTIONS))
    network = network.to(device).requires_grad_(not attack_steps)
    obs = torch.as_tensor(sample_frames(count, 8 if arch == "lstm" else 4), device=device)
    while True:
        x = clean = obs / 255
        if attack_steps:
            action = network(clean).argmax(-1)
            for _ in range(attack_steps):
                loss = torch.nn.functional.cross_entropy(network(x.requires_grad_()), action)
                x = x.detach() + torch.autograd.grad(loss, x)[0].sign() / 1000
                x = x.clamp(clean - 1 / 255, clean + 1 / 255).clamp(0, 1)
        else:
            network.zero_grad()
            network(x).square().sum(-1).mean().backward()
        getattr(torch, device).synchronize()
        yield count


def run_robust(function, count):
    network, obs = networks.QNetwork(networks.Nature(), 6), sample_frames(count)
    work = network.apply if function is None else partial(function, network.apply, epsilon=1 / 255)
    yield from repeat_call(count, work, make_params(network, obs), obs)


def make_loss_pairs(n):
    """By name: rlkit's function, rlax's on one sample, and their arguments."""
    import rlax

    action, atoms = RNG.integers(ACTIONS, size=n), jnp.linspace(-10, 10, 51)
    step, levels = (action, sample_floats(n), sample_floats(n)), (jnp.arange(51) + 0.5) / 51
    values, spread = sample_floats(n, ACTIONS), sample_floats(n, ACTIONS, 51)

    def surrogate(logits, action, advantage, old):
        ratio = jnp.exp(jax.nn.log_softmax(logits)[action] - old)
        return rlax.clipped_surrogate_pg_loss(ratio[None], advantage[None], 0.2)

    return {
        "double-q": (
            losses.double_q_loss,
            lambda *inputs: rlax.double_q_learning(*inputs) ** 2,
            (values, *step, values, values),
        ),
        "ppo": (partial(losses.clipped_policy_loss, clip=0.2), surrogate, (values, *step)),
        "c51": (
            partial(losses.categorical_q_loss, atoms=atoms),
            lambda x, *rest: rlax.categorical_q_learning(atoms, x, *rest[:3], atoms, rest[3]),
            (spread, *step, spread),
        ),
        "quantile": (
            partial(losses.quantile_q_loss, delta=1.0),
            lambda x, *rest: rlax.quantile_q_learning(x.T, levels, *rest[:3], *[rest[3].T] * 2, 1),
            (spread, *step, spread),
        ),
    }


def loss(name, count, peer):
    rlkit_side, peer_side, args = make_loss_pairs(count)[name]
    each = jax.vmap(peer_side) if peer else rlkit_side
    yield from repeat_call(count, jax.value_and_grad(lambda *inputs: each(*inputs).mean()), *args)


def run_returns(name, length, count, peer):
    """rlax has neither truncation nor a mask, so it does less."""
    import rlax

    def peer_side(reward, discount, next_value, value, log_ratio):
        if name == "lambda":
            return rlax.lambda_returns(reward, discount, next_value, 0.9)
        inputs = value, next_value, reward, discount, jnp.exp(log_ratio)
        return rlax.vtrace_td_error_and_advantage(*inputs)[:2]

    def rlkit_side(reward, discount, next_value, value, log_ratio, valid):
        inputs = reward, discount, next_value, ~valid, valid
        if name == "lambda":
            return returns.lambda_returns(*inputs, lambda_=0.9)
        return returns.vtrace(*inputs, value=value, log_ratio=log_ratio)

    rows = [*sample_floats(5, length, count)]
    work = (jax.vmap(peer_side, 1, 1), *rows) if peer else (rlkit_side, *rows, rows[0] > 0.01)
    yield from repeat_call(length * count, *work)


def run_es(build, size):
    config = ask_and_tell.Config()
    generation, state, key = build(size, config, fused=False)
    while True:
        state = jax.block_until_ready(generation(state, key))
        yield config.members


def run_city(maps):
    task = City(20)

    def episode(key, actions):
        return jax.lax.scan(lambda *now: task.step(*now)[:2], task.reset(key), actions)[1]

    actions = RNG.integers(task.num_actions, size=(maps, task.max_steps))
    yield from repeat_call(actions.size, jax.vmap(episode), jax.random.split(KEY, maps), actions)


def list_cases():
    for arch in ("nips", "nature", "bayesian", "pwyx", "lstm", "impala"):
        for count in (8, 40 if arch == "lstm" else 160):
            rlkit_side, peer = partial(run_gradient, arch, count), partial(run_torch, arch, count)
            yield Case(
                f"gradient-{arch}", f"{count}", "samples", {"rlkit": rlkit_side, "PyTorch": peer}
            )

    def make_rlax_case(row, label, work, *args):
        implementations = {"rlkit": partial(work, *args, False), "rlax": partial(work, *args, True)}
        return Case(row, label, "samples", implementations)

    for name in ("double-q", "ppo", "c51", "quantile"):
        for count in (32, 4096):
            yield make_rlax_case(f"loss-{name}", f"{count}", loss, name, count)
    for name in ("lambda", "vtrace"):
        for shape in [(5, 8), (128, 512)]:
            yield make_rlax_case(
                f"returns-{name}", "{1}x{0}".format(*shape), run_returns, name, *shape
            )

    for count in (4, 64):
        rlkit_side, peer = (
            partial(run_robust, robust.pgd, count),
            partial(run_torch, "nature", count, 10),
        )
        yield Case(
            "attack-pgd", f"{count}, 10 steps", "samples", {"rlkit": rlkit_side, "PyTorch": peer}
        )
        for name in ("interval", "crown"):
            rlkit_side = partial(run_robust, getattr(robust, f"{name}_bounds"), count)
            implementations = {"rlkit": rlkit_side, "one pass": partial(run_robust, None, count)}
            yield Case(f"bounds-{name}", f"{count}", "samples", implementations)

    for size in (3_000, 1_000_000):
        builds = {"rlkit": ask_and_tell.rlkit, "evosax": ask_and_tell.evosax}
        implementations = {name: partial(run_es, build, size) for name, build in builds.items()}
        yield Case("ask-tell", f"{size:,} parameters", "members", implementations)
    for maps in (1, 1024):
        yield Case("city", f"{maps:,} of 20x20", "steps", {"rlkit": partial(run_city, maps)})
