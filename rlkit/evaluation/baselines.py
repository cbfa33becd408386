"""Random and human scores of the 57 standard Atari games.

The scores are from DeepMind's DQN Zoo (Quan and Ostrovski 2020, `dqn_zoo/atari_data.py`).
They apply to starts with up to 30 no-ops and a limit of 108,000 frames. Tables for human starts
differ, and some tables give VideoPinball a random score of 0.
"""

from typing import NamedTuple

import numpy as np

from rlkit.envs import Protocol

_MAX_FRAMES = 108_000
_NOOP_MAX = 30


class Baseline(NamedTuple):
    """An Atari game's mean scores for a uniformly random policy and a professional tester."""

    random: float
    human: float

    def normalise[Score: (float, np.ndarray)](self, score: Score) -> Score:
        """Rescale a score or an array of scores, so that `random` is 0 and `human` is 1."""
        return (score - self.random) / (self.human - self.random)


BASELINES = {
    "Alien": Baseline(227.8, 7127.7),
    "Amidar": Baseline(5.8, 1719.5),
    "Assault": Baseline(222.4, 742.0),
    "Asterix": Baseline(210.0, 8503.3),
    "Asteroids": Baseline(719.1, 47388.7),
    "Atlantis": Baseline(12850.0, 29028.1),
    "BankHeist": Baseline(14.2, 753.1),
    "BattleZone": Baseline(2360.0, 37187.5),
    "BeamRider": Baseline(363.9, 16926.5),
    "Berzerk": Baseline(123.7, 2630.4),
    "Bowling": Baseline(23.1, 160.7),
    "Boxing": Baseline(0.1, 12.1),
    "Breakout": Baseline(1.7, 30.5),
    "Centipede": Baseline(2090.9, 12017.0),
    "ChopperCommand": Baseline(811.0, 7387.8),
    "CrazyClimber": Baseline(10780.5, 35829.4),
    "Defender": Baseline(2874.5, 18688.9),
    "DemonAttack": Baseline(152.1, 1971.0),
    "DoubleDunk": Baseline(-18.6, -16.4),
    "Enduro": Baseline(0.0, 860.5),
    "FishingDerby": Baseline(-91.7, -38.7),
    "Freeway": Baseline(0.0, 29.6),
    "Frostbite": Baseline(65.2, 4334.7),
    "Gopher": Baseline(257.6, 2412.5),
    "Gravitar": Baseline(173.0, 3351.4),
    "Hero": Baseline(1027.0, 30826.4),
    "IceHockey": Baseline(-11.2, 0.9),
    "Jamesbond": Baseline(29.0, 302.8),
    "Kangaroo": Baseline(52.0, 3035.0),
    "Krull": Baseline(1598.0, 2665.5),
    "KungFuMaster": Baseline(258.5, 22736.3),
    "MontezumaRevenge": Baseline(0.0, 4753.3),
    "MsPacman": Baseline(307.3, 6951.6),
    "NameThisGame": Baseline(2292.3, 8049.0),
    "Phoenix": Baseline(761.4, 7242.6),
    "Pitfall": Baseline(-229.4, 6463.7),
    "Pong": Baseline(-20.7, 14.6),
    "PrivateEye": Baseline(24.9, 69571.3),
    "Qbert": Baseline(163.9, 13455.0),
    "Riverraid": Baseline(1338.5, 17118.0),
    "RoadRunner": Baseline(11.5, 7845.0),
    "Robotank": Baseline(2.2, 11.9),
    "Seaquest": Baseline(68.4, 42054.7),
    "Skiing": Baseline(-17098.1, -4336.9),
    "Solaris": Baseline(1236.3, 12326.7),
    "SpaceInvaders": Baseline(148.0, 1668.7),
    "StarGunner": Baseline(664.0, 10250.0),
    "Surround": Baseline(-10.0, 6.5),
    "Tennis": Baseline(-23.8, -8.3),
    "TimePilot": Baseline(3568.0, 5229.2),
    "Tutankham": Baseline(11.4, 167.6),
    "UpNDown": Baseline(533.4, 11693.2),
    "Venture": Baseline(0.0, 1187.5),
    "VideoPinball": Baseline(16256.9, 17667.9),
    "WizardOfWor": Baseline(563.5, 4756.5),
    "YarsRevenge": Baseline(3092.9, 54576.9),
    "Zaxxon": Baseline(32.5, 9173.3),
}


def get_baseline(protocol: Protocol | None) -> Baseline | None:
    """Return the baseline for scores under `protocol`, or None if there is no comparable one.

    A baseline requires one of the 57 games, with `max_frames` of 108,000 and `noop_max` of at most
    30. The literature uses the same table for any sticky actions, action set and preprocessing.
    """
    if protocol is None or protocol.atari is None:
        return None
    if protocol.atari.max_frames != _MAX_FRAMES or protocol.atari.noop_max > _NOOP_MAX:
        return None
    return BASELINES.get(protocol.env)


def human_normalised(game: str | Protocol, score: float) -> float | None:
    """Rescale an Atari score, so that a random policy is 0 and a human is 1.

    The baselines are those of DQN Zoo (Quan and Ostrovski 2020), for the 57 standard games.

    Args:
        game: An environment config, or a canonical title as in `Protocol.env`. A config must have
            the default `max_frames`, and `noop_max` of at most 30.
        score: A raw score.

    Returns:
        The normalised score, or None if there is no baseline for `game`.

    Examples:
        >>> from rlkit.experiment import human_normalised
        >>> human_normalised("Pong", 14.6)
        1.0
        >>> human_normalised("CartPole-v1", 500) is None
        True
    """
    baseline = BASELINES.get(game) if isinstance(game, str) else get_baseline(game)
    return None if baseline is None else baseline.normalise(score)
