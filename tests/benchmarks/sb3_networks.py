"""rlkit's torsos in PyTorch, as Stable-Baselines3's feature extractors."""

import torch
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


def nips():
    convolutions = [nn.Conv2d(4, 16, 8, stride=4), nn.ReLU(), nn.Conv2d(16, 32, 4, stride=2)]
    return [*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(2592, 256), nn.ReLU()]


def nature():
    sizes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
    convolutions = [layer for size in sizes for layer in (nn.Conv2d(*size), nn.ReLU())]
    return [*convolutions, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU()]


def bayesian():
    return [*nips(), nn.Dropout(0.1), nn.Linear(256, 256), nn.ReLU()]


def pwyx_convolutions():
    layers = []
    for i, sizes in enumerate([(4, 32, 5), (32, 32, 5), (32, 64, 4), (64, 64, 3)]):
        layers += [nn.Conv2d(*sizes, padding="same"), *[nn.MaxPool2d(2)] * (i < 3), nn.ReLU()]
    return [*layers, nn.Flatten()]


def pwyx():
    return [*pwyx_convolutions(), nn.Linear(6400, 512), nn.ReLU()]


class Window(nn.Module):
    """Five observations of four frames, from a stack of eight."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.Sequential(*pwyx_convolutions())
        self.core = nn.LSTM(6400, 32)

    def forward(self, frames):
        features = torch.stack([self.convolutions(frames[:, i : i + 4]) for i in range(5)])
        return self.core(features)[0][-1]


def lstm():
    return [Window(), nn.Linear(32, 32), nn.Linear(32, 128), nn.ReLU()]


class Residual(nn.Sequential):
    def __init__(self, n):
        super().__init__(*(x for _ in "12" for x in (nn.ReLU(), nn.Conv2d(n, n, 3, padding=1))))

    def forward(self, x):
        return x + super().forward(x)


def impala():
    layers = []
    for before, n in [(4, 16), (16, 32), (32, 32)]:
        layers += [nn.Conv2d(before, n, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
        layers += [Residual(n), Residual(n)]
    return [*layers, nn.ReLU(), nn.Flatten(), nn.Linear(3872, 256), nn.ReLU()]


class Extractor(BaseFeaturesExtractor):
    def __init__(self, observation_space, arch):
        layers = globals()[arch]()
        super().__init__(observation_space, features_dim=layers[-2].out_features)
        self.layers = nn.Sequential(*layers)

    def forward(self, observations):
        return self.layers(observations)
