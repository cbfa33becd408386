"""FractalNet, against its recursion in NumPy."""

import collections
import itertools

import jax
import numpy as np
import pytest
from random_params import sample_params

from rlkit import Policy, networks
from rlkit.errors import ConfigError
from rlkit.networks import Fractal, FractalNet, draw_paths, grow

KEY = jax.random.key(0)
OBS = np.random.default_rng(0).normal(size=(2, 4, 5, 6)).astype(np.float32)


def make_params(network):
    return sample_params(network, OBS, seed=1, mean=0.05, std=0.3)


def convolve(layer, x, stride=1):
    """Convolve one (height, width, channels) map, with SAME padding."""
    size = len(layer["kernel"])
    output_shape = [-(-length // stride) for length in x.shape[:2]]
    padding = [
        max((output_length - 1) * stride + size - length, 0)
        for output_length, length in zip(output_shape, x.shape[:2], strict=True)
    ]
    x = np.pad(x, [*((total // 2, total - total // 2) for total in padding), (0, 0)])
    y = np.zeros((*output_shape, len(layer["bias"])))
    for i, j in np.ndindex(*output_shape):
        patch = x[i * stride : i * stride + size, j * stride : j * stride + size]
        y[i, j] = np.tensordot(patch, layer["kernel"], 3) + layer["bias"]
    return y


def apply_layer(weights, name, x):
    return np.maximum(convolve(weights[name], x), 0)


def embed_obs(weights, obs):
    return convolve(weights["embed"], obs.transpose(1, 2, 0))


def apply_three_levels(weights, x, names):
    """`names` are the kernels of the top skip, then of each half's skip and two layers."""
    top, *names = (f"level{name}" for name in names.split())
    deep = x
    for skip, first, second in names[:3], names[3:]:
        inner = apply_layer(weights, second, apply_layer(weights, first, deep))
        deep = (apply_layer(weights, skip, deep) + inner) / 2
    return (apply_layer(weights, top, x) + 2 * deep) / 3


@pytest.mark.parametrize(
    ("intra", "inter", "names"),
    [
        (False, False, "2_0  1_0 0_0 0_1  1_1 0_2 0_3"),
        (True, False, "2_0  1_0 0_0 0_0  1_0 0_0 0_0"),
        (False, True, "0_0  0_0 0_0 0_1  0_2 0_2 0_3"),
        (True, True, "0_0  0_0 0_0 0_0  0_0 0_0 0_0"),
    ],
)
def test_body_matches_numpy(intra, inter, names):
    torso = Fractal(3, 3, intra, inter)
    params = make_params(torso)
    weights = params["params"]
    assert weights.keys() == {"embed", *(f"level{name}" for name in names.split())}
    expected = apply_three_levels(weights, embed_obs(weights, OBS[1]), names)
    np.testing.assert_allclose(jax.jit(torso.apply)(params, OBS)[1], expected, atol=1e-4)


def test_same_params_apply_to_any_map_size():
    network = FractalNet(Fractal(1, 3), tools=2)
    params = make_params(network)
    weights = params["params"]
    torso = weights["torso"]
    for shape in (3, 4), (20, 20):
        obs = np.random.default_rng(2).normal(size=(4, *shape))
        x = apply_layer(torso, "level0_0", embed_obs(torso, obs))
        planes = convolve(weights["policy"], x)
        while x.shape[:2] != (1, 1):
            x = np.maximum(convolve(weights["halve"], x, stride=2), 0)
        logits, value = jax.jit(network.apply)(params, obs[None])
        expected = [planes[i, j, tool] for tool, i, j in np.ndindex(2, *shape)]
        np.testing.assert_allclose(logits, [expected], atol=1e-4)
        np.testing.assert_allclose(value, convolve(weights["value"], x).ravel(), rtol=1e-4)
    policy_only = network.clone(value_head=False)
    assert make_params(policy_only)["params"].keys() == {"torso", "policy"}
    assert jax.eval_shape(policy_only.apply, params, OBS).shape == (2, 60)


def test_identity_initialiser_copies_embedding():
    network = FractalNet(Fractal(2, 3), tools=2, value_head=False)
    logits, params = jax.jit(network.init_with_output)(KEY, OBS)
    x = embed_obs(jax.tree.map(np.asarray, params["params"]["torso"]), OBS[0])
    assert x.std() > 0.3
    expected = np.maximum(x + 0.1, 0) + 0.05  # The deep branch, of weight 1/2, adds a second bias.
    np.testing.assert_allclose(logits[0], expected[..., :2].transpose(2, 0, 1).ravel(), atol=1e-5)


def apply_at_half_resolution(block, x):
    pooled = [[x[i : i + 2, j : j + 2].mean((0, 1)) for j in (0, 2, 4)] for i in (0, 2, 4)]
    return block(np.array(pooled))[np.ix_(np.arange(5) // 2, np.arange(6) // 2)]


def sum_wide1_branches(x, skip, first, second):
    return skip(x) + (first(x) + apply_at_half_resolution(second, x)) / 2


def sum_extend_sqz_branches(x, skip, first, second):
    return apply_at_half_resolution(skip, x) + second(first(x))


def expand_custom(x, skip, first, second):
    return x + skip(x), first(first(x))


@pytest.mark.parametrize(
    ("expansion", "sum_branches"),
    [
        ("wide1", sum_wide1_branches),
        ("extend_sqz", sum_extend_sqz_branches),
        (expand_custom, lambda x, skip, first, second: x + skip(x) + first(first(x))),
    ],
)
def test_expansion_matches_numpy(expansion, sum_branches):
    torso = Fractal(2, 3, expansion=expansion)
    params = make_params(torso)
    weights = params["params"]
    blocks = [lambda x, n=n: apply_layer(weights, f"level{n}", x) for n in ("1_0", "0_0", "0_1")]
    actual = jax.jit(torso.apply)(params, OBS)[0]
    expected = sum_branches(embed_obs(weights, OBS[0]), *blocks) / 2
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_drop_path_subnetwork_frequencies_match_probabilities():
    network = FractalNet(Fractal(3, 3, drop_path=True), tools=1, value_head=False)
    params = make_params(network)
    weights = params["params"]["torso"]
    sample_count = 20_000

    def apply_half(index, x, skip, deep):
        inner = apply_layer(weights, f"level0_{2 * index}", x)
        inner = apply_layer(weights, f"level0_{2 * index + 1}", inner)
        return (skip * apply_layer(weights, f"level1_{index}", x) + deep * inner) / (skip + deep)

    # A subnetwork is whether it has the top skip, and each half's (skip, deep) or None.
    # Global sampling selects each of the 3 columns with probability 1/6.
    probabilities = collections.Counter(
        {(1, None): 1 / 6, (0, ((1, 0), (1, 0))): 1 / 6, (0, ((0, 1), (0, 1))): 1 / 6}
    )
    half_probabilities = {
        (skip, deep): (1 / 8 if deep else 7 / 8) / 2 for skip in (0, 1) for deep in (0, 1)
    }
    for skip, deep, first, second in itertools.product(
        (0, 1), (0, 1), half_probabilities, half_probabilities
    ):
        subnetwork = (skip, (first, second)) if deep and any(first) and any(second) else (1, None)
        top_probability = (1 / 4 if deep else 3 / 4) / 2
        halves_probability = half_probabilities[first] * half_probabilities[second]
        probabilities[subnetwork] += top_probability * halves_probability / 2

    keys = jax.random.split(KEY, sample_count)
    samples = jax.device_get(jax.jit(jax.vmap(lambda key: draw_paths(network, key)))(keys))
    rows = np.concatenate(jax.tree.leaves(samples), 1)
    _, indices, counts = np.unique(rows, axis=0, return_index=True, return_counts=True)
    apply = jax.jit(lambda paths: network.apply(params | paths, OBS[:1])[0])
    outputs = np.array([apply(jax.tree.map(lambda x, i=i: x[i], samples)) for i in indices])

    x = embed_obs(weights, OBS[0])
    matched_count = 0
    for (skip, halves), probability in probabilities.items():
        y = apply_layer(weights, "level2_0", x)
        if halves:
            deep_branch = apply_half(1, apply_half(0, x, *halves[0]), *halves[1])
            y = (skip * y + 2 * deep_branch) / (skip + 2)
        expected_output = convolve(params["params"]["policy"], y).ravel()
        actual_count = counts[abs(outputs - expected_output).max(1) < 1e-3].sum()
        expected_count = probability * sample_count
        assert abs(actual_count - expected_count) < 4 * expected_count**0.5 + 1
        matched_count += actual_count
    assert matched_count == sample_count
    assert draw_paths(FractalNet(Fractal(), 1), KEY) == {}


@pytest.mark.parametrize(("intra", "inter"), [(False, False), (True, False), (False, True)])
def test_grow_keeps_old_body_as_first_half(intra, inter):
    network = FractalNet(Fractal(2, 3, intra, inter), tools=2)
    params = make_params(network)
    grown_network = FractalNet(Fractal(3, 3, intra, inter), tools=2)
    grown_params = jax.jit(lambda params: grow(network, params, KEY)[1])(params)
    assert jax.tree.structure(grown_params) == jax.tree.structure(make_params(grown_network))
    old = params["params"]["torso"]
    new = grown_params["params"]["torso"]
    copied = old | ({} if inter else {"level2_0": old["level1_0"]})
    identity = {"kernel": np.pad(np.eye(3)[None, None], [(1, 1)] * 2 + [(0, 0)] * 2), "bias": 0.1}
    expected = params["params"] | {"torso": dict.fromkeys(new, identity) | copied}
    jax.tree.map(np.testing.assert_allclose, grown_params["params"], expected)
    with pytest.raises(ConfigError, match="do not match the network"):
        grow(network.clone(torso=Fractal(4, 3)), params, KEY)


def test_only_named_expansion_is_serialised():
    def describe_network(expansion):
        return Policy(FractalNet(Fractal(expansion=expansion), 1), {}).describe()["network"]

    assert describe_network("wide1")["torso"]["expansion"] == "wide1"
    assert describe_network(networks.expansions.wide1) is None


@pytest.mark.parametrize("options", [{"levels": 0}, {"channels": 0}, {"expansion": "wide"}])
def test_invalid_option_raises(options):
    with pytest.raises(ConfigError, match=f"{next(iter(options))} must be"):
        Fractal(**options)
