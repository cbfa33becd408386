"""Flax linen torsos, heads and layers.

A torso maps observations to features, and a `Network` adds heads to it. Observations may have any
leading batch axes, which shapes here show as ``...``.
"""

from rlkit.networks import expansions
from rlkit.networks.activations import convolution_outputs, keep_activations, reuse_activations
from rlkit.networks.architectures import Actor, ActorCritic, Network, QNetwork, TwinCritic
from rlkit.networks.atari_torsos import Hadamax, PaddedNature, SpectralImpala
from rlkit.networks.composite import Combined, Normalised
from rlkit.networks.distributional import (
    CategoricalOutputs,
    CategoricalQNetwork,
    CosineEmbedding,
    DistributionalNetwork,
    ImplicitQuantileNetwork,
    QuantileOutputs,
)
from rlkit.networks.drop_path import draw_paths
from rlkit.networks.fractal import Fractal, FractalNet, grow
from rlkit.networks.heads import DuelingHead, PolicyHead, QHead, ValueHead
from rlkit.networks.initialisers import Initialiser
from rlkit.networks.layers import Conv, Dense
from rlkit.networks.noisy import NoisyDense
from rlkit.networks.recurrent import Lstm, Recurrent
from rlkit.networks.sample_keys import apply_with_sample_keys, make_sample_keys
from rlkit.networks.spectral import SpectralConv, normalise_spectrum
from rlkit.networks.statistics import has_statistics, update_statistics
from rlkit.networks.torsos import Activation, Bayesian, Grid, Impala, Mlp, Nature, Nips, Pwyx, Torso

__all__ = [
    "Activation",
    "Actor",
    "ActorCritic",
    "Bayesian",
    "CategoricalOutputs",
    "CategoricalQNetwork",
    "Combined",
    "Conv",
    "CosineEmbedding",
    "Dense",
    "DistributionalNetwork",
    "DuelingHead",
    "Fractal",
    "FractalNet",
    "Grid",
    "Hadamax",
    "Impala",
    "ImplicitQuantileNetwork",
    "Initialiser",
    "Lstm",
    "Mlp",
    "Nature",
    "Network",
    "Nips",
    "NoisyDense",
    "Normalised",
    "PaddedNature",
    "PolicyHead",
    "Pwyx",
    "QHead",
    "QNetwork",
    "QuantileOutputs",
    "Recurrent",
    "SpectralConv",
    "SpectralImpala",
    "Torso",
    "TwinCritic",
    "ValueHead",
    "apply_with_sample_keys",
    "convolution_outputs",
    "draw_paths",
    "expansions",
    "grow",
    "has_statistics",
    "keep_activations",
    "make_sample_keys",
    "normalise_spectrum",
    "reuse_activations",
    "update_statistics",
]
