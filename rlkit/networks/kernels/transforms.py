"""Control over how JAX differentiates, and XLA fuses, parts of a kernel."""

from collections.abc import Callable

import jax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array


@jax.custom_jvp
def override_primal(differentiable: Array, primal: Array) -> Array:
    """Return `primal`, with the derivative of `differentiable`.

    Under `jit`, the computation of the value of `differentiable` is eliminated as dead code.
    """
    return primal


@override_primal.defjvp
def _override_primal_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    differentiable_tangent, _ = tangents
    return override_primal(*primals), differentiable_tangent


def call_unfused(function: Callable[..., Array], *args: Array) -> Array:
    """Call ``function(*args)`` as a separate XLA loop, and its gradient as another.

    Otherwise XLA fuses them with the adjacent reshapes and computes each index by integer
    division, which it cannot vectorise. `lax.optimization_barrier` does not prevent that.
    """
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(*args)
