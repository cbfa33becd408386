"""Estimates of the peak memory of training and evaluation, for `check_available_memory`.

Nothing here allocates an array or starts an emulator. The factors are fitted to measured peaks on
the CPU, and sizes stay integers because a product of flags can overflow a float.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from rlkit import envs, networks
from rlkit._microbatching import divide_rounding_up, get_gradient_element_limit
from rlkit.errors import ConfigError
from rlkit.evaluation.episodes import MAX_IMAGE_BATCH_SIZE, MAX_VECTOR_BATCH_SIZE
from rlkit.policy import Policy
from rlkit.runs.memory_limits import Allocation, Location, check_available_memory
from rlkit.spaces import HeadSizes

_FLOAT_BYTES = 4
_EMULATOR_BYTES = 1_000_000
_OTHER_ENV_BYTES = 10_000
_ENV_OBS_COPIES = 5  # The frame stack, the backend's queues and the batch that is returned.
_SPACE_OBS_COPIES = 10  # The bounds of the observation space, and their masks.
_RENDERED_FRAME_BYTES = 2_000_000  # A rendered frame, its tile and the encoder's copy.
_REPETITION_CHOICE_BYTES = 2_000  # An entry in the table, and a row in the smallest typical head.
_ATARI_ACTION_COUNT = 18
_LEARNER_PARAM_COPIES = 9  # With gradients, optimiser state, a target network and a checkpoint.
_ROLLOUT_COPIES = 4  # Timesteps, their concatenation, the previous rollout and microbatches.
_SAMPLE_BYTES = 300  # An agent step's action, reward, masks and targets, with their copies.
_TIMESTEP_BYTES = 200_000  # Compiling the concatenation, which has arguments for each timestep.
_MINIBATCH_BYTES = 64  # Its metrics and its key.
_REPLAY_ROW_BYTES = 26
_REPLAY_SAMPLE_BYTES = 1_500  # The random numbers that descend the sum tree.
_REPLAY_WINDOW_BYTES = 32  # For each of a sampled transition's steps.
_MAX_UNCHECKED_BYTES = 10**8
_NETWORK_SIZE_FLAGS = (
    "arch",
    "widths",
    "recurrent_size",
    "channels",
    "n_recs",
    "actor_width",
    "critic_width",
    "head_widths",
    "atom_count",
    "fraction_count",
    "acting_fraction_count",
    "max_repetition",
    "nb_choices",
)


class ObservationSpec(NamedTuple):
    """The shapes and dtypes of one observation, and the flags that determine them."""

    arrays: PyTree[jax.ShapeDtypeStruct]
    flags: dict[str, object]

    @property
    def element_count(self) -> int:
        return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(self.arrays))

    @property
    def size_bytes(self) -> int:
        return count_bytes(self.arrays)

    @property
    def has_images(self) -> bool:
        return any(len(leaf.shape) == 3 for leaf in jax.tree.leaves(self.arrays))


class NetworkSize(NamedTuple):
    """A network's memory use, and the flags that determine them.

    Attributes:
        param_bytes: The size of one copy of the parameters.
        input_bytes: The size of one observation, as float32.
        activation_bytes: The size of all layers' outputs for one observation.
    """

    param_bytes: int
    input_bytes: int
    activation_bytes: int
    flags: dict[str, object]

    @property
    def forward_bytes(self) -> int:
        """The peak memory per sample of a forward pass."""
        return self.input_bytes + 2 * self.activation_bytes

    @property
    def backward_bytes(self) -> int:
        """The peak memory per sample of a backward pass, including convolution patches."""
        return 4 * self.input_bytes + 5 * self.activation_bytes


def describe_observation(protocol: envs.Protocol, config: Any = None) -> ObservationSpec:
    """Return the observation's shape and dtype.

    For Atari and the city they are computed, because an `Envs` allocates bounds of that shape.
    """
    if atari := protocol.atari:
        channel_count = atari.stack * (3 if atari.rgb else 1)
        shape = (channel_count, atari.frame_size, atari.frame_size)
        flags: dict[str, object] = {"stack": atari.stack, "frame_size": atari.frame_size}
        return ObservationSpec(jax.ShapeDtypeStruct(shape, np.uint8), flags)
    if city := protocol.city:
        planes = jax.ShapeDtypeStruct(city.obs_shape, np.float32)
        return ObservationSpec(planes, {"map_width": city.width})
    environments = config.environments if config else envs.make(protocol, 1)
    low, _ = environments.obs_limits
    return ObservationSpec(jax.eval_shape(lambda obs: obs, low), {})


def measure_network(config: Any) -> NetworkSize:
    """Return the size of the network that an `EnvFlags` selects, tracing its `make_torso`."""
    obs = describe_observation(config.protocol, config)
    flags = obs.flags | get_changed_flags(config, *_NETWORK_SIZE_FLAGS)
    try:
        network = _make_representative_network(config)
    except ConfigError:  # The script reports it, if it uses these flags.
        network = None
    return trace_network(network, obs, flags)


def trace_network(network: Any, obs: ObservationSpec, flags: Mapping[str, object]) -> NetworkSize:
    """Return the size of a linen module, or a lower bound from `flags` if tracing fails."""
    leaves, structure = jax.tree.flatten(obs.arrays)
    try:
        param_bytes, activation_bytes = _trace_sizes(network, structure, tuple(leaves))
    except Exception:  # Its sizes overflow, or it is not linen. Training reports any real error.
        sizes = [size for size in jax.tree.leaves(dict(flags)) if isinstance(size, int)]
        param_bytes = activation_bytes = _FLOAT_BYTES * sum(sizes)
    return NetworkSize(param_bytes, _FLOAT_BYTES * obs.element_count, activation_bytes, dict(flags))


def estimate_acting(config: Any) -> list[Allocation]:
    """Estimate the environments, forward passes and parameters of an `EnvFlags`."""
    obs = describe_observation(config.protocol, config)
    network = measure_network(config)
    env_count = count_local_envs(config)
    flags = {"num_envs": config.num_envs}
    allocations = _estimate_envs(config.protocol, obs, network, env_count, flags)
    if config.evaluate_steps:
        allocations += _estimate_evaluation(
            config.protocol, obs, network, config.evaluate_games, "evaluate_games"
        )
    if config.watch and config.screens == "all":
        allocations.append(_estimate_rendering(env_count, flags))
    learner_bytes = _LEARNER_PARAM_COPIES * network.param_bytes
    return [*allocations, Allocation("the network", learner_bytes, network.flags, "device")]


def estimate_rollout(config: Any) -> Allocation:
    """Estimate the rollouts of a `RolloutFlags` that are in memory at the same time."""
    obs = describe_observation(config.protocol, config)
    sample_bytes = _SAMPLE_BYTES + (_ROLLOUT_COPIES + config.lag) * obs.size_bytes
    timestep_bytes = _TIMESTEP_BYTES + count_local_envs(config) * sample_bytes
    flags = _get_rollout_flags(config) | obs.flags
    return Allocation("the rollout", config.rollout_length * timestep_bytes, flags, "device")


def estimate_kept_activations(config: Any) -> list[Allocation]:
    """Estimate the activations that an `ActorCriticFlags` without lag stores in its rollout."""
    if config.lag or not hasattr(config, "make_actor_critic"):
        return []
    network = measure_network(config)
    sample_count = config.rollout_length * count_local_envs(config)
    size_bytes = (_ROLLOUT_COPIES - 1) * sample_count * network.activation_bytes
    flags = _get_rollout_flags(config) | network.flags
    return [Allocation("the rollout's activations", size_bytes, flags, "device")]


def estimate_rollout_gradient(config: Any, *, minibatches: int) -> Allocation:
    """Estimate `masked_mean_grad` on one minibatch of the rollout of a `RolloutFlags`."""
    obs = describe_observation(config.protocol, config)
    network = measure_network(config)
    sample_count = divide_rounding_up(config.rollout_length * count_local_envs(config), minibatches)
    if jax.default_backend() == "cpu":
        # An upper bound: large activations make a microbatch smaller.
        max_elements = get_gradient_element_limit(network.param_bytes // _FLOAT_BYTES)
        sample_count = min(sample_count, divide_rounding_up(max_elements, obs.element_count))
    if getattr(config, "recurrent", False) or getattr(config, "arch", None) == "lstm":
        sample_count = max(sample_count, config.rollout_length)  # A sequence is never split.
    flags = _get_rollout_flags(config) | network.flags
    return Allocation("the gradient", sample_count * network.backward_bytes, flags, "device")


def estimate_epochs(config: Any) -> Allocation:
    """Estimate the outputs that `scan_epochs` stacks for a `MinibatchFlags`."""
    size_bytes = config.epochs * config.minibatches * _MINIBATCH_BYTES
    flags = {"epochs": config.epochs, "minibatches": config.minibatches}
    return Allocation("the minibatches' metrics", size_bytes, flags, "device")


def estimate_replay(config: Any, stack: int, frames_per_step: float) -> list[Allocation]:
    """Estimate the replay buffer of a `ReplayFlags`, and the update on one batch."""
    obs = describe_observation(config.protocol, config)
    network = measure_network(config)
    frame_bytes = obs.size_bytes // stack
    frames_per_100_steps = round(
        100 * frames_per_step
    )  # An integer, so that sizes cannot overflow.
    step_bytes = _REPLAY_ROW_BYTES + frame_bytes * frames_per_100_steps // 100
    buffer_flags = {"buffer_size": config.buffer_size} | obs.flags
    buffer_flags |= get_changed_flags(config, "max_repetition")
    location: Location = "host" if config.host_replay else "device"
    sample_bytes = _REPLAY_SAMPLE_BYTES + config.n_steps * _REPLAY_WINDOW_BYTES
    sample_bytes += 2 * obs.size_bytes + network.backward_bytes
    sample_bytes += 2 * _FLOAT_BYTES * _count_return_outcomes(config) ** 2
    batch_flags = {"batch_size": config.batch_size, "n_steps": config.n_steps} | network.flags
    return [
        Allocation("the replay buffer", config.buffer_size * step_bytes, buffer_flags, location),
        Allocation("the gradient", config.batch_size * sample_bytes, batch_flags, "device"),
    ]


def check_evaluation_memory(
    policy: Policy, protocol: envs.Protocol, games: int, *, screen_count: int = 0
) -> None:
    """Check the memory for evaluating `games` episodes and rendering `screen_count` of them.

    Raises:
        ConfigError: The estimate exceeds the available memory.
    """
    obs = describe_observation(protocol)
    network = trace_network(policy.network, obs, obs.flags)
    allocations = _estimate_evaluation(protocol, obs, network, games, "games")
    rendering = _estimate_rendering(screen_count, {"games": games})
    check_available_memory([*allocations, rendering])


def check_repetition_memory(max_repetition: int, nb_choices: int | None) -> None:
    """Raise `ConfigError` if the repetition table that `envs.resolve` builds is too large."""
    choice_count = min(nb_choices or max_repetition + 1, max_repetition + 1)
    flags = {"max_repetition": max_repetition}
    if nb_choices:
        flags["nb_choices"] = nb_choices
    size_bytes = choice_count * _REPETITION_CHOICE_BYTES
    # The check initialises JAX, which resolving a typical protocol must not do.
    if size_bytes > _MAX_UNCHECKED_BYTES:
        check_available_memory([Allocation("the repetition table", size_bytes, flags)])


def count_local_envs(config: Any) -> int:
    """Return the number of environments on this host."""
    return divide_rounding_up(config.num_envs, jax.process_count())


def count_bytes(tree: PyTree) -> int:
    """Return the size of a pytree of arrays or `ShapeDtypeStruct`s."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def get_changed_flags(config: Any, *names: str) -> dict[str, object]:
    """Return the flags in `names` that `config` has and that differ from the class default."""
    fields = [field for field in dataclasses.fields(config) if field.name in names]
    values = {field: getattr(config, field.name) for field in fields}
    return {field.name: value for field, value in values.items() if value != field.default}


def _get_rollout_flags(config: Any) -> dict[str, object]:
    return {"num_envs": config.num_envs, "rollout_length": config.rollout_length}


def _estimate_rendering(env_count: int, flags: Mapping[str, object]) -> Allocation:
    return Allocation("the rendered frames", env_count * _RENDERED_FRAME_BYTES, flags)


def _estimate_evaluation(
    protocol: envs.Protocol,
    obs: ObservationSpec,
    network: NetworkSize,
    episode_count: int,
    flag_name: str,
) -> list[Allocation]:
    batch_size = MAX_IMAGE_BATCH_SIZE if obs.has_images else MAX_VECTOR_BATCH_SIZE
    env_count = min(episode_count, batch_size)
    return _estimate_envs(protocol, obs, network, env_count, {flag_name: episode_count})


def _estimate_envs(
    protocol: envs.Protocol,
    obs: ObservationSpec,
    network: NetworkSize,
    env_count: int,
    flags: Mapping[str, object],
) -> list[Allocation]:
    state_bytes = _EMULATOR_BYTES if protocol.atari else _OTHER_ENV_BYTES
    env_bytes = env_count * (state_bytes + _ENV_OBS_COPIES * obs.size_bytes)
    env_bytes += _SPACE_OBS_COPIES * obs.size_bytes
    forward_bytes = env_count * network.forward_bytes
    return [
        Allocation("the environments", env_bytes, {**flags, **obs.flags}),
        Allocation("the forward pass", forward_bytes, {**flags, **network.flags}, "device"),
    ]


def _make_representative_network(config: Any) -> Any:
    """Build the config's torso with heads of the script's size, or None if it has no torso."""
    protocol = config.protocol
    if protocol.city and hasattr(config, "make_fractal"):
        return networks.FractalNet(config.make_fractal(), len(protocol.city.tools))
    if protocol.city or not hasattr(config, "make_torso"):
        return None
    heads: HeadSizes
    if protocol.atari:
        heads = _ATARI_ACTION_COUNT * len(protocol.repetitions)
    else:
        heads = config.environments.heads
    if hasattr(config, "make_distributional_network") and isinstance(heads, int):
        return _make_distributional_network(config, heads)
    torso = config.make_torso()
    if hasattr(config, "critic_width") and hasattr(torso, "trunk"):  # An actor and two critics.
        head_width = config.actor_width + 2 * config.critic_width
        return networks.Actor(torso.trunk(), heads, "glorot_uniform", (head_width,))
    return networks.Actor(torso, heads, "glorot_uniform")


def _make_distributional_network(config: Any, num_actions: int) -> Any:
    """Build a network of the size of a `DistributionalFlags`, without creating environments."""
    arguments: tuple[Any, ...] = config.make_trunk(), num_actions, "glorot_uniform"
    options = {name: getattr(config, name) for name in ("dueling", "noisy", "head_widths")}
    outcome_count = _count_return_outcomes(config)
    if hasattr(config, "atom_count"):
        return networks.CategoricalQNetwork(*arguments, atom_count=outcome_count, **options)
    fraction_count = max(outcome_count, getattr(config, "acting_fraction_count", 1))
    return networks.ImplicitQuantileNetwork(*arguments, fraction_count=fraction_count, **options)


def _count_return_outcomes(config: Any) -> int:
    """Return the number of atoms or quantiles in the loss, which pairs each with every other."""
    return getattr(config, "atom_count", 0) or getattr(config, "fraction_count", 0)


@functools.lru_cache(maxsize=16)
def _trace_sizes(network: Any, obs_structure: Any, obs_leaves: tuple[Any, ...]) -> tuple[int, int]:
    """Return the bytes of the variables, and of the layers' outputs for one observation."""

    def init(obs: PyTree) -> PyTree:
        return network.init(jax.random.key(0), obs, capture_intermediates=True, mutable=True)

    batch_size = 2  # `subtract_background` cannot be initialised on one observation.
    batches = [jax.ShapeDtypeStruct((batch_size, *leaf.shape), leaf.dtype) for leaf in obs_leaves]
    obs = jax.tree.unflatten(obs_structure, batches)
    variables = dict(jax.eval_shape(init, obs))
    layer_outputs = list(_find_layer_outputs(variables.pop("intermediates")))
    return count_bytes(variables), count_bytes(layer_outputs) // batch_size


def _find_layer_outputs(intermediates: Mapping[str, Any]) -> Iterator[PyTree]:
    """Yield the outputs of the leaf modules. A parent's output duplicates a child's."""
    submodules = [value for value in intermediates.values() if isinstance(value, Mapping)]
    if not submodules:
        yield intermediates
    for submodule in submodules:
        yield from _find_layer_outputs(submodule)
