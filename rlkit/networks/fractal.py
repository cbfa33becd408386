"""FractalNet: a fully convolutional network, whose parameters apply to maps of any size."""

import functools
from typing import Any, Literal, get_args

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from rlkit._checks import check_count
from rlkit.errors import ConfigError
from rlkit.networks import expansions
from rlkit.networks.architectures import Network
from rlkit.networks.expansions import Expansion, ExpansionName
from rlkit.networks.initialisers import Initialiser
from rlkit.networks.layers import Conv

FractalInitialiser = Literal["identity", Initialiser]
MAX_LEVELS = 10


class _IdentityConv(Conv):
    """A convolution that initially copies input channel i to output channel i and adds `bias`."""

    bias: float = 0.0

    def _declare_weights(
        self, shape: tuple[int, ...], *, transposed: bool = False
    ) -> tuple[Array, Array]:
        kernel_size, _, input_channels, features = shape
        centre = kernel_size // 2

        def init_identity(key: PRNGKeyArray) -> Array:
            zeros = jnp.zeros(shape, "float32")
            return zeros.at[centre, centre].set(jnp.eye(input_channels, features))

        kernel = self.param("kernel", init_identity)
        bias = self.param("bias", lambda _: jnp.full((features,), self.bias, "float32"))
        return kernel.astype(self.dtype), bias.astype(self.dtype)


def _make_convolution(
    initialiser: FractalInitialiser,
    features: int,
    *,
    output_gain: float | None = None,
    **options: Any,
) -> Conv:
    """Return a 3x3 convolution: an output layer if `output_gain` is set, else a hidden layer."""
    if initialiser == "identity":
        bias = 0.1 if output_gain is None else 0.0
        return _IdentityConv(features, 3, padding="SAME", bias=bias, **options)
    gain = Conv.gain if output_gain is None else output_gain
    return Conv(features, 3, padding="SAME", initialiser=initialiser, gain=gain, **options)


class Fractal(nn.Module):
    """The torso of `FractalNet` (Larsson et al. 2017).

    It maps ``[..., planes, height, width]`` to ``[..., height, width, channels]``, starting with a
    linear 1x1 convolution. With ``C`` a 3x3 convolution and a ReLU, level 0 is ``C``, and level
    ``k`` is ``(C(x) + k * second(first(x))) / (k + 1)``, where ``first`` and ``second`` are copies
    of level ``k - 1``.

    Attributes:
        levels: The number of levels, which is also the number of columns, from 1 to 10. The deepest
            column has ``2**(levels - 1)`` layers.
        channels: The width of every layer.
        intra_shared: Share one kernel between the convolutions of each level.
        inter_shared: Share the kernel of each block's convolution with that of its first copy.
        drop_path: Enable `draw_paths`. All branches are used unless its result is passed.
        expansion: The name of a rule in `rlkit.networks.expansions`, or a function like them.
        initialiser: ``"identity"`` for identity kernels and hidden biases of 0.1, after an
            orthogonal embedding, or any other `Initialiser`.
        dtype: The computation dtype. Parameters stay float32.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from rlkit import networks
        >>> torso = networks.Fractal(levels=2, channels=8)
        >>> obs = jnp.zeros((2, 3, 5, 5))
        >>> features, params = jax.eval_shape(torso.init_with_output, jax.random.key(0), obs)
        >>> features.shape, list(params["params"])
        ((2, 5, 5, 8), ['embed', 'level0_0', 'level0_1', 'level1_0'])
    """

    levels: int = 3
    channels: int = 64
    intra_shared: bool = False
    inter_shared: bool = False
    drop_path: bool = False
    expansion: ExpansionName | Expansion = "extend"
    initialiser: FractalInitialiser = "identity"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not 1 <= self.levels <= MAX_LEVELS:
            raise ConfigError(f"levels must be from 1 to {MAX_LEVELS}, got {self.levels}")
        if self.channels < 1:
            raise ConfigError(f"channels must be 1 or more, got {self.channels}")
        if not callable(self.expansion) and self.expansion not in get_args(ExpansionName):
            allowed = f"a function or one of {get_args(ExpansionName)}"
            raise ConfigError(f"expansion must be {allowed}, got {self.expansion!r}")
        super().__post_init__()

    @nn.nowrap
    def kernel_name(self, level: int, index: int) -> str:
        """Return the parameter name of a block's convolution, after weight sharing.

        Args:
            level: The block's level, from 0 to ``levels - 1``.
            index: The block's index within its level. Its two copies are blocks ``2 * index`` and
                ``2 * index + 1`` of the level below.

        Returns:
            A key of the torso's parameters.

        Examples:
            >>> from rlkit import networks
            >>> networks.Fractal().kernel_name(1, 1)
            'level1_1'
            >>> networks.Fractal(inter_shared=True).kernel_name(1, 1)
            'level0_2'
        """
        if self.inter_shared:
            index *= 2**level
            level = 0
        if self.intra_shared:
            index = 0
        return f"level{level}_{index}"

    @nn.compact
    def __call__(self, obs: Float[Array, "*B P H W"]) -> Float[Array, "*B H W C"]:
        if obs.ndim < 3:
            raise ConfigError(
                f"FractalNet requires obs of shape (..., planes, height, width), got {obs.shape}"
            )
        expand = self.expansion if callable(self.expansion) else getattr(expansions, self.expansion)

        @functools.cache  # Blocks that share a kernel must use the same module instance.
        def get_convolution(name: str) -> Conv:
            return _make_convolution(self.initialiser, self.channels, dtype=self.dtype, name=name)

        def apply_block(level: int, index: int, x: Array) -> Array:
            def apply_skip(x: Array) -> Array:
                return nn.relu(get_convolution(self.kernel_name(level, index))(x))

            if level == 0:
                return apply_skip(x)
            apply_first = functools.partial(apply_block, level - 1, 2 * index)
            apply_second = functools.partial(apply_block, level - 1, 2 * index + 1)
            shallow, deep = expand(x, apply_skip, apply_first, apply_second)
            skip_weight = self._get_skip_weight(level, index)
            return skip_weight * shallow + (1 - skip_weight) * deep

        initialiser = "orthogonal" if self.initialiser == "identity" else self.initialiser
        embed = Conv(
            self.channels, 1, initialiser=initialiser, gain=1, dtype=self.dtype, name="embed"
        )
        return apply_block(self.levels - 1, 0, embed(jnp.moveaxis(obs, -3, -1)))

    def _get_skip_weight(self, level: int, index: int) -> float | Array:
        """Return the shallow branch's weight in a join, from `draw_paths` if that was passed."""
        if self.has_variable("paths", f"level{level}"):
            return self.get_variable("paths", f"level{level}")[index].astype(self.dtype)
        return 1 / (level + 1)


class FractalNet(Network):
    """A fully convolutional actor-critic whose action is a tool and a tile of a map.

    The output is ``(logits, value)``. The logit of a tool at ``(x, y)`` has the index
    ``(tool * height + x) * width + y``. The value head applies one convolution of stride 2
    repeatedly, until a single cell remains.

    Attributes:
        torso: The fractal body.
        tools: The number of actions on each tile.
        value_head: If false, omit the value head and return only the logits.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from rlkit import networks
        >>> network = networks.FractalNet(networks.Fractal(levels=1, channels=4), tools=3)
        >>> params = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 5, 2, 2)))
        >>> logits, value = jax.eval_shape(network.apply, params, jnp.zeros((2, 5, 4, 4)))
        >>> logits.shape, value.shape  # The same parameters on a larger map.
        ((2, 48), (2,))
    """

    torso: Fractal
    tools: int
    value_head: bool = True

    @nn.compact
    def heads(self, features: Float[Array, "*B H W C"]) -> Any:
        """Return logits ``[..., tools * height * width]`` and, with `value_head`, values."""
        check_count(tools=self.tools)
        make_convolution = functools.partial(_make_convolution, self.torso.initialiser)
        logit_maps = make_convolution(self.tools, output_gain=0.01, name="policy")(features)
        logits = jnp.moveaxis(logit_maps, -1, -3).reshape(*logit_maps.shape[:-3], -1)
        if not self.value_head:
            return logits

        halve = make_convolution(self.torso.channels, stride=2, name="halve")
        map_size = max(features.shape[-3:-1])
        # At least 1, so that the parameters do not depend on the map size passed to `init`.
        halving_count = max(1, (map_size - 1).bit_length())
        for _ in range(halving_count):
            features = nn.relu(halve(features))
        value_map = make_convolution(1, output_gain=1.0, name="value")(features)
        return logits, value_map[..., 0, 0, 0]


def grow(network: FractalNet, params: PyTree, key: PRNGKeyArray) -> tuple[FractalNet, PyTree]:
    """Add one level to a trained `FractalNet`.

    The old body becomes the first half of the new deep branch, and the new top skip is a copy of
    the old one. The second half is newly initialised, unless it shares kernels with the first.

    Args:
        network: The network to grow.
        params: The parameters of `network`, which are not modified.
        key: The key for initialising the new layers.

    Returns:
        The network with ``levels + 1`` levels, and its parameters.

    Raises:
        ConfigError: If the layers of `params` do not match `network`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from rlkit import networks
        >>> key = jax.random.key(0)
        >>> network = networks.FractalNet(networks.Fractal(levels=1, channels=2), tools=1)
        >>> params = jax.jit(network.init)(key, jnp.zeros((1, 2, 2, 2)))
        >>> network, params = networks.grow(network, params, key)
        >>> network.torso.levels, sorted(params["params"]["torso"])
        (2, ['embed', 'level0_0', 'level0_1', 'level1_0'])
    """
    torso = network.torso
    layers = params["params"]["torso"]
    plane_count = layers["embed"]["kernel"].shape[2]
    obs = jnp.zeros((plane_count, 2, 2))
    expected_layers = jax.eval_shape(torso.init, key, obs)["params"]
    if layers.keys() != expected_layers.keys():
        raise ConfigError(
            f"params do not match the network: the torso's layers are {list(layers)}, expected "
            f"{list(expected_layers)}; pass the network that they were trained with"
        )

    grown_torso = torso.clone(levels=torso.levels + 1)
    grown_layers = grown_torso.init(key, obs)["params"] | layers
    old_top_skip = layers[torso.kernel_name(torso.levels - 1, 0)]
    grown_layers[torso.kernel_name(torso.levels, 0)] = jax.tree.map(jnp.copy, old_top_skip)
    grown_params = {"params": params["params"] | {"torso": grown_layers}}
    return network.clone(torso=grown_torso), grown_params
