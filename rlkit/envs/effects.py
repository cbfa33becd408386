"""Calls whose side effects are visible to XLA, but not to JAX.

JAX dispatches a program that has effects through Python, which takes longer than a short rollout of
a cheap environment. envpool's calls need no effects in JAX: their handle already orders them.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import PyTree


def call_without_effects(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Trace ``function(*arguments)`` as one pure operation.

    `function` must not close over traced values, or have ordered effects. JAX removes the operation
    if none of its results is used.
    """
    jaxpr, result_specs = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = _pure_call.bind(*jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(result_specs), results)


def _evaluate_jaxpr(*operands: Any, jaxpr: core.ClosedJaxpr) -> Any:
    return core.jaxpr_as_fun(jaxpr)(*operands)


_pure_call = core.Primitive("rlkit_pure_call")
_pure_call.multiple_results = True
_pure_call.def_impl(_evaluate_jaxpr)
_pure_call.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_pure_call, mlir.lower_fun(_evaluate_jaxpr))
