"""Stable-Baselines3's A2C on envpool, with the settings of ``examples/paac.py``."""

import envpool
import numpy as np
from sb3_networks import Extractor
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecEnv


class Pool(VecEnv):
    """The thinnest adapter that trains: no monitor, and no extra call to reset."""

    def __init__(self, game, num_envs, stack=4):
        self.pool = envpool.make_gymnasium(
            f"{game}-v5", num_envs=num_envs, stack_num=stack, reward_clip=True
        )
        self.transitions = 0
        super().__init__(num_envs, self.pool.observation_space, self.pool.action_space)

    def reset(self):
        return self.pool.reset()[0]

    def step_async(self, actions):
        self.pool.send(actions)

    def step_wait(self):
        obs, reward, terminated, truncated, info = self.pool.recv()
        self.transitions += np.count_nonzero(info["elapsed_step"])  # Zero on reset steps.
        return obs, reward, terminated | truncated, [{} for _ in range(self.num_envs)]

    def get_attr(self, attr_name, indices=None):
        return [getattr(self.pool, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * self.num_envs

    def _unused(self, *args, **kwargs):
        raise NotImplementedError

    close = set_attr = env_method = _unused


class Ticker(BaseCallback):
    def __init__(self, pool, tick):
        super().__init__()
        self.pool, self.tick = pool, tick

    def _on_rollout_start(self):
        self.tick(self.pool.transitions)
        self.pool.transitions = 0

    def _on_step(self):
        return True


def a2c(pool, arch, length):
    # Its default extractor is the Nature network.
    own = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"arch": arch}}
    settings = {"n_steps": length, "ent_coef": 0.01, "vf_coef": 0.25}
    return A2C("CnnPolicy", pool, policy_kwargs={} if arch == "nature" else own, **settings)


def train(game, arch, num_envs, length, tick):
    pool = Pool(game, num_envs, stack=8 if arch == "lstm" else 4)
    a2c(pool, arch, length).learn(10**9, callback=Ticker(pool, tick))


def evaluate(game, games):
    model = a2c(Pool(game, 1), "nips", 5)
    while True:
        options = {"deterministic": False, "return_episode_rewards": True, "warn": False}
        yield sum(evaluate_policy(model, Pool(game, games), games, **options)[1])
