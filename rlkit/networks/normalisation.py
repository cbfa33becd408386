"""Layer normalisation with few passes over memory, which dominate its cost on the CPU."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

_EPSILON = 1e-6


class LayerNorm(nn.Module):
    """Layer normalisation with the outputs and parameters of `flax.linen.LayerNorm`.

    Attributes:
        centred: The input already has zero mean, so skip subtracting it.
    """

    centred: bool = False

    @nn.compact
    def __call__(self, x: Float[Array, "*B C"]) -> Float[Array, "*B C"]:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        rows = x.reshape(-1, x.shape[-1]).astype("float32")
        if not self.centred:
            rows = rows - rows.mean(-1, keepdims=True)
        normalised, _ = _normalise_rms(rows)
        outputs = normalised * scale[None] + bias[None]
        return outputs.reshape(x.shape).astype(x.dtype)


@jax.custom_jvp
def _normalise_rms(rows: Float[Array, "N C"]) -> tuple[Float[Array, "N C"], Float[Array, "N 1"]]:
    """Return `rows` divided by their root mean squares, and the reciprocals of those."""
    inverse_rms = jax.lax.rsqrt((rows * rows).mean(-1, keepdims=True) + _EPSILON)
    return rows * inverse_rms, inverse_rms


@_normalise_rms.defjvp
def _normalise_rms_jvp(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (rows,) = primals
    (rows_tangent,) = tangents
    normalised, inverse_rms = _normalise_rms(rows)
    projection = (normalised * rows_tangent).mean(-1, keepdims=True)
    normalised_tangent = inverse_rms * (rows_tangent - normalised * projection)
    inverse_rms_tangent = -inverse_rms * inverse_rms * projection
    return (normalised, inverse_rms), (normalised_tangent, inverse_rms_tangent)
