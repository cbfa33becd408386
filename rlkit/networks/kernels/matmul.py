"""A dense layer's matrix product, in the form that is fastest on the CPU for its shape."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Repacking a smaller kernel costs less than the transposes that swapping the operands adds.
_MIN_SWAPPED_KERNEL_SIZE = 2**14


def multiply_by_kernel(
    rows: Float[Array, "B N"], kernel: Float[Array, "F N"]
) -> Float[Array, "B F"]:
    """Return ``rows @ kernel.T``."""
    # The CPU repacks the right operand on every call, so that should be the smaller one.
    row_count = rows.shape[0]
    has_few_rows = not jax.export.is_symbolic_dim(row_count) and row_count < len(kernel)
    is_large = kernel.size >= _MIN_SWAPPED_KERNEL_SIZE
    if has_few_rows and is_large and jax.default_backend() == "cpu":
        return _multiply_swapped(rows, kernel)
    return _multiply(rows, kernel)


def _multiply(rows: Float[Array, "B N"], kernel: Float[Array, "F N"]) -> Float[Array, "B F"]:
    # Under `vmap`, XLA would copy the kernel for an explicit transpose.
    return jnp.tensordot(rows, kernel, axes=(1, 1))


@jax.custom_jvp
def _multiply_swapped(
    rows: Float[Array, "B N"], kernel: Float[Array, "F N"]
) -> Float[Array, "B F"]:
    # The barrier prevents XLA from restoring the original operand order.
    return jax.lax.optimization_barrier(_multiply(kernel, rows)).T


@_multiply_swapped.defjvp
def _multiply_swapped_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """Compute the tangent in the original operand order, whose transpose is faster."""
    rows, kernel = primals
    rows_tangent, kernel_tangent = tangents
    output_tangent = _multiply(rows_tangent, kernel) + _multiply(rows, kernel_tangent)
    return _multiply_swapped(rows, kernel), output_tangent
