import dataclasses

import jax
import numpy as np
import pytest

from rlkit import networks
from rlkit.envs.city import City
from rlkit.errors import ConfigError
from rlkit.evolution import Seeds
from rlkit.experiment.populations import CityDomain

NETWORK = networks.FractalNet(networks.Fractal(2, 4, drop_path=True), 20, value_head=False)
DOMAIN = CityDomain(City(width=8, max_steps=12), NETWORK)


def test_only_selected_weights_mutate_within_bounds():
    names = "residential", "commercial", "traffic", "plants"
    domain = dataclasses.replace(DOMAIN, categories=names)
    rng = np.random.default_rng(0)
    parent = domain.root | {"traffic": -1.0, "plants": 3.0}
    children = np.array([domain.describe(domain.mutate(parent, rng)) for _ in range(50)])
    expected = [{0.75, 1}, {-0.25, 0, 0.25}, {0}, {-1, -0.75}, {2.75, 3}, {0}]
    assert [{*column} for column in children.T] == expected


def test_invalid_input_raises():
    with pytest.raises(ConfigError, match="got 'pit'"):
        CityDomain(City(), NETWORK, ("pit",))
    with pytest.raises(ConfigError, match="simple reward has no weights"):
        CityDomain(City(reward="simple"), NETWORK)
    with pytest.raises(ConfigError, match="tools=1"):
        CityDomain(City(power_puzzle=True), NETWORK)


@pytest.mark.slow
def test_episodes_depend_on_members_weights_seeds_and_paths():
    members = jax.tree.map(lambda x: np.stack([x] * 3), DOMAIN.zeros())
    bias = members["params"]["policy"]["bias"]
    bias[0, DOMAIN.city.tools.index("coal")] = bias[1, DOMAIN.city.tools.index("road")] = 100
    config = DOMAIN.root | {"residential": 0, "plants": -0.5}
    seeds = np.uint32([1, 2, 3])
    returns, lengths = DOMAIN.evaluate(config, members, Seeds(seeds, seeds))
    plant_steps = returns[0] / (-0.5 * 16 / 12)  # Each step rewards 16 tiles per plant.
    assert 1 <= round(plant_steps) == pytest.approx(plant_steps, rel=1e-5)
    assert (returns[1], [*lengths]) == (0, [12, 12, 12])

    rng = np.random.default_rng(0)
    params = jax.tree.map(lambda x: rng.normal(0, 0.2, x.shape).astype("f"), DOMAIN.zeros())
    params["params"]["policy"]["bias"][DOMAIN.city.tools.index("coal")] += 2
    members = jax.tree.map(lambda x: np.stack([x] * 3), params)

    def compute_returns(update):
        return (*DOMAIN.evaluate(config, members, Seeds(seeds * 0, seeds, update))[0],)

    assert len({*compute_returns(None)}) > 1
    assert compute_returns(1) == compute_returns(1)
    assert len({compute_returns(update) for update in range(8)}) > 1
    steps = [*DOMAIN.play(config, params, 0, 2)]
    assert sum(reward for reward, _ in steps) == pytest.approx(compute_returns(None)[1])
    assert steps[-1][1]().shape == (64, 64, 3)
