"""`check_loss`, and the construction of the arguments that it calls a loss with."""

import inspect
from collections.abc import Callable, Collection, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, PyTree

from rlkit.errors import ConfigError
from rlkit.testing._loss_properties import (
    Inputs,
    LossUnderTest,
    collect_failures,
    is_float,
    select_floats,
)
from rlkit.testing.data import loss_inputs

_DEFAULT_SAMPLE_COUNT = 8


def check_loss(
    loss: Callable[..., Array],
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    shared: Mapping[str, PyTree] | None = None,
    learned: Collection[str] | None = None,
    seed: int = 0,
    masked_logits: bool = True,
) -> None:
    """Check a per-sample loss for common bugs that raise no error.

    The loss must return one finite value per sample, agree under `jax.jit` and `jax.vmap`, treat
    samples independently, and reject mismatched shapes. Its gradients must match finite
    differences, reach only the `learned` arguments, ignore samples that are not ``valid``, and stay
    finite for large inputs. The value of the loss is not compared with any reference.

    Args:
        loss: A function that returns shape ``[B]``. It is called with keyword arguments, which
            `loss_inputs` supplies by name. Bind its hyperparameters with `functools.partial`.
        inputs: Arrays of shape ``[B, ...]`` by argument name, which extend or override those of
            `loss_inputs`. Use random values, so that the loss is differentiable at them.
        shared: Arguments without a batch axis, such as a scalar, a key or network parameters.
        learned: The names of the arguments that must receive gradients. No other argument may. The
            default is the first argument.
        seed: The seed for `loss_inputs`.
        masked_logits: Whether to require finite results when an action that was not taken has a
            logit of ``-inf``. Disable it for a loss that is infinite there by definition.

    Raises:
        AssertionError: If any check fails. The message has one line per failure.
        ConfigError: If `inputs`, `shared` or `learned` do not match the signature of `loss`.

    Examples:
        This loss lacks a `jax.lax.stop_gradient` on its target:

        >>> import chex
        >>> from rlkit import testing
        >>> def squared_error(value, target):
        ...     chex.assert_equal_shape([value, target])
        ...     return (value - target) ** 2
        >>> testing.check_loss(squared_error)
        Traceback (most recent call last):
        AssertionError: squared_error failed these checks:
        - gradients flow into `target`; use stop_gradient, or list the argument in `learned`
    """
    __tracebackhide__ = True
    parameters = inspect.signature(loss).parameters

    # The checks operate on arrays, so each shared pytree is flattened to one vector.
    shared_vectors = {}
    unravel_functions = {}
    for name, tree in (shared or {}).items():
        shared_vectors[name], unravel_functions[name] = _ravel_floats(tree)

    def call_with_vectors(**arrays: Array) -> Array:
        shared_trees = {name: unravel(arrays[name]) for name, unravel in unravel_functions.items()}
        return loss(**(arrays | shared_trees))

    arguments = _build_arguments(parameters, inputs or {}, shared_vectors, seed)
    loss_under_test = LossUnderTest(
        function=call_with_vectors,
        inputs=arguments,
        shared_names=list(shared_vectors),
        learned_names=_resolve_learned_names(learned, parameters, arguments),
    )
    with jax.default_matmul_precision("highest"):
        failures = collect_failures(loss_under_test, masked_logits=masked_logits)
    if failures:
        unwrapped_loss = getattr(loss, "func", loss)  # A functools.partial has no name.
        loss_name = getattr(unwrapped_loss, "__name__", "the loss")
        raise AssertionError("\n- ".join([f"{loss_name} failed these checks:", *failures]))


def _ravel_floats(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Apply `ravel_pytree` to the floating-point leaves. Other leaves, like keys, stay constant."""
    leaves, treedef = jax.tree.flatten(tree)
    float_leaves = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}
    vector, unravel_floats = ravel_pytree(float_leaves)
    if not float_leaves:
        vector = jnp.zeros(0, int)  # An integer dtype excludes it from differentiation.

    def unravel_tree(vector: Array) -> PyTree:
        new_float_leaves = unravel_floats(vector)
        new_leaves = [new_float_leaves.get(index, leaf) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(treedef, new_leaves)

    return vector, unravel_tree


def _build_arguments(
    parameters: Mapping[str, inspect.Parameter],
    inputs: Mapping[str, ArrayLike],
    shared: Inputs,
    seed: int,
) -> Inputs:
    """Take each argument of the loss from `shared`, from `inputs`, or else from `loss_inputs`."""
    for name in [*inputs, *shared]:
        if name not in parameters:
            raise ConfigError(f"the loss has no argument {name!r}; it has {list(parameters)}")
    generated_inputs = loss_inputs(seed, size=_get_sample_count(inputs))

    arguments = {}
    for name, parameter in parameters.items():
        is_required = parameter.default is parameter.empty
        if name in shared:
            arguments[name] = shared[name]
        elif name in inputs:
            arguments[name] = jnp.asarray(inputs[name])
        elif name in generated_inputs and (is_required or name == "valid"):
            arguments[name] = generated_inputs[name]
        elif is_required and parameter.kind != parameter.VAR_KEYWORD:
            raise ConfigError(
                f"pass {name!r} in `inputs` if it has a batch axis, or else bind it with "
                f"functools.partial; check_loss generates only {list(generated_inputs)}"
            )
    if arguments.keys() <= shared.keys():
        raise ConfigError(
            f"the loss needs an argument with a batch axis, but all of {list(arguments)} are in "
            "`shared`"
        )
    return arguments


def _get_sample_count(inputs: Mapping[str, ArrayLike]) -> int:
    """Return the length of the leading axis that all `inputs` must have in common."""
    if not inputs:
        return _DEFAULT_SAMPLE_COUNT
    shapes = {name: np.shape(array) for name, array in inputs.items()}
    batch_shapes = {shape[:1] for shape in shapes.values()}
    batch_shape = batch_shapes.pop()
    if batch_shapes or batch_shape in ((), (1,)):
        raise ConfigError(
            f"`inputs` must share a leading axis of at least 2 samples, got shapes {shapes}; bind "
            "hyperparameters with functools.partial, and pass other unbatched arguments in `shared`"
        )
    return batch_shape[0]


def _resolve_learned_names(
    learned: Collection[str] | None, parameters: Mapping[str, inspect.Parameter], arguments: Inputs
) -> list[str]:
    if isinstance(learned, str):
        learned_names = [learned]
    elif learned:
        learned_names = list(learned)
    else:
        learned_names = list(parameters)[:1]

    float_names = list(select_floats(arguments))
    for name in learned_names:
        if name not in float_names:
            raise ConfigError(
                f"{name!r} is learned, so it must be one of the float arguments {float_names}"
            )
    return learned_names
