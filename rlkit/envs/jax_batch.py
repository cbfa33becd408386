"""A batch of one `JaxEnv`, as pure functions that reset an environment after its episode ends."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, PRNGKeyArray, PyTree, UInt32

from rlkit.envs.arrays import any_across_batch
from rlkit.envs.backends import BackendStep
from rlkit.envs.episodes import AnyArray
from rlkit.envs.jax_env import JaxEnv, Transition
from rlkit.errors import ConfigError


class BatchState(NamedTuple):
    """The state of B environments."""

    keys: PRNGKeyArray  # Constant. Each call receives one with `call_counts` folded in.
    call_counts: UInt32[Array, " B"]
    env_state: PyTree


class JaxBatch:
    """Batches a `JaxEnv`, and validates its results while tracing.

    `reset` and `step` are jitted, so the pools that share this object compile them once.
    """

    def __init__(self, env: JaxEnv) -> None:
        self.env = env
        self._name = type(env).__name__
        for name in ("observation_space", "action_space"):
            space = getattr(env, name, None)
            if not isinstance(space, gymnasium.Space):
                raise ConfigError(f"{self._name}.{name} must be a gymnasium space, got {space!r}")
        self._reset_env = jax.jit(self._call_reset)
        self._step_env = jax.jit(self._call_step)
        self.reset = jax.jit(self._reset_batch)
        self.step = jax.jit(self._step_batch)
        self.step_subset = jax.jit(self._step_subset, donate_argnums=0)

    def _reset_batch(self, keys: PRNGKeyArray, call_counts: Array) -> tuple[BatchState, PyTree]:
        """Start an episode in every environment, and return the state and the observations."""
        env_state, obs = jax.vmap(self._reset_env)(_derive_keys(keys, call_counts))
        env_state, obs = _cast_tree((env_state, obs), self._infer_dtypes())
        return BatchState(keys, call_counts + 1, env_state), obs

    def _step_batch(
        self, state: BatchState, actions: Array, needs_reset: Bool[Array, " B"]
    ) -> tuple[BatchState, BackendStep]:
        """Reset the environments where `needs_reset` is set, and step the others."""
        step_keys = _derive_keys(state.keys, state.call_counts)
        env_state, transition = jax.vmap(self._step_env)(step_keys, state.env_state, actions)
        stepped = _cast_tree((env_state, transition.obs), self._infer_dtypes())

        def apply_resets() -> tuple[PyTree, PyTree]:
            initial_state, initial_obs = self._reset_batch(state.keys, state.call_counts)
            return _select_rows(needs_reset, (initial_state.env_state, initial_obs), stepped)

        env_state, obs = jax.lax.cond(any_across_batch(needs_reset), apply_resets, lambda: stepped)
        reward: AnyArray = jnp.where(needs_reset, 0, transition.reward)
        lives: AnyArray = jnp.zeros(needs_reset.shape, jnp.int32)
        result = BackendStep(
            obs=obs,
            reward=reward,
            terminated=transition.terminated & ~needs_reset,
            truncated=transition.truncated & ~needs_reset,
            lives=lives,
        )
        return BatchState(state.keys, state.call_counts + 1, env_state), result

    def _step_subset(
        self, state: BatchState, actions: Array, needs_reset: Array, is_selected: Array
    ) -> tuple[BatchState, BackendStep]:
        """As `step`, but the state changes only where `is_selected` is set."""
        next_state, result = self._step_batch(state, actions, needs_reset)
        return _select_rows(is_selected, next_state, state), result

    def _call_reset(self, key: PRNGKeyArray) -> tuple[PyTree, PyTree]:
        results = self.env.reset(key)
        if type(results) is not tuple or len(results) != 2:
            raise ConfigError(f"{self._name}.reset must return (state, obs)")
        state, obs = results
        return state, _convert_obs(obs, self.env.observation_space, f"{self._name}.reset")

    def _call_step(
        self, key: PRNGKeyArray, state: PyTree, action: Array
    ) -> tuple[PyTree, Transition]:
        source = f"{self._name}.step"
        match self.env.step(key, state, action):
            case (next_state, Transition() as transition):
                pass
            case _:
                raise ConfigError(f"{source} must return (state, rlkit.envs.Transition(...))")
        _check_same_shapes(state, next_state, source)
        return next_state, Transition(
            obs=_convert_obs(transition.obs, self.env.observation_space, source),
            reward=_convert_scalar(transition.reward, jnp.float32, f"the reward of {source}"),
            terminated=_convert_scalar(transition.terminated, bool, f"`terminated` of {source}"),
            truncated=_convert_scalar(transition.truncated, bool, f"`truncated` of {source}"),
        )

    def _infer_dtypes(self) -> PyTree[jax.ShapeDtypeStruct]:
        """Return dtypes for ``(state, obs)`` that hold the results of both `reset` and `step`.

        A loop needs fixed dtypes, but `reset` may return the integer 0 where `step` adds floats.
        """
        key = jax.eval_shape(jax.random.key, 0)
        action_space: Any = self.env.action_space
        is_discrete = isinstance(action_space, gymnasium.spaces.Discrete)
        action_dtype = jax.dtypes.canonicalize_dtype(action_space.dtype)
        action = jax.ShapeDtypeStruct(action_space.shape, "int32" if is_discrete else action_dtype)
        initial_specs = self._reset_env.eval_shape(key)
        specs = jax.tree.map(_promote_specs, initial_specs, initial_specs)
        while True:  # Promotion is monotonic, so this terminates.
            state, transition = self._step_env.eval_shape(key, specs[0], action)
            promoted_specs = jax.tree.map(_promote_specs, specs, (state, transition.obs))
            if jax.tree.leaves(promoted_specs) == jax.tree.leaves(specs):
                return specs
            specs = promoted_specs


def _derive_keys(keys: PRNGKeyArray, call_counts: Array) -> PRNGKeyArray:
    # Unlike splitting a carried key, this costs nothing if the environment ignores the result.
    return jax.vmap(jax.random.fold_in)(keys, call_counts)


def _select_rows(mask: Bool[Array, " B"], where_true: PyTree, where_false: PyTree) -> PyTree:
    return jax.vmap(optax.tree.where)(mask, where_true, where_false)


def _promote_specs(first: Any, second: Any) -> jax.ShapeDtypeStruct:
    dtype = first.dtype if first.dtype == second.dtype else jnp.result_type(first, second)
    return jax.ShapeDtypeStruct(first.shape, dtype)


def _cast_tree(tree: PyTree, specs: PyTree[jax.ShapeDtypeStruct]) -> PyTree:
    def cast_leaf(leaf: Array, spec: jax.ShapeDtypeStruct) -> Array:
        is_key = jnp.issubdtype(spec.dtype, jax.dtypes.prng_key)
        return leaf if is_key else jax.lax.convert_element_type(leaf, spec.dtype)

    return jax.tree.map(cast_leaf, tree, specs)


def _convert_scalar(value: Any, dtype: Any, description: str) -> Array:
    if jnp.size(value) != 1:
        raise ConfigError(f"{description} must be a scalar, got shape {jnp.shape(value)}")
    return jnp.asarray(value, dtype).reshape(())


def _convert_obs(obs: PyTree, space: gymnasium.Space[Any], source: str, path: str = "") -> PyTree:
    """Check `obs` against `space`, and convert its containers to plain dicts and tuples."""
    if isinstance(space, gymnasium.spaces.Dict):
        if isinstance(obs, Mapping) and set(obs) == set(space.keys()):
            return {
                name: _convert_obs(obs[name], subspace, source, f"{path}[{name!r}]")
                for name, subspace in space.items()
            }
    elif isinstance(space, gymnasium.spaces.Tuple):
        if isinstance(obs, tuple | list) and len(obs) == len(space):
            return tuple(
                _convert_obs(obs[index], subspace, source, f"{path}[{index}]")
                for index, subspace in enumerate(space)
            )
    elif jax.tree_util.all_leaves([obs]) and jnp.shape(obs) == space.shape:
        array = jnp.asarray(obs)
        if space.dtype == jnp.uint8 and jnp.issubdtype(array.dtype, jnp.floating):
            raise ConfigError(  # Values in [0, 1] would be truncated to zero.
                f"{source} returned obs{path} of dtype {array.dtype}, but observation_space{path} "
                "is uint8; return integers, or declare a float32 space"
            )
        return array
    raise ConfigError(
        f"{source} returned obs{path} with shapes {jax.tree.map(jnp.shape, obs)}, which does not "
        f"match observation_space{path}, {space}"
    )


def _check_same_shapes(state: PyTree, next_state: PyTree, source: str) -> None:
    structure: object = jax.tree.structure(state)
    is_same_structure = structure == jax.tree.structure(next_state)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(state)]
    next_shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(next_state)]
    if not is_same_structure or shapes != next_shapes:
        raise ConfigError(
            f"{source} must return a state with the structure and shapes of its argument, "
            f"{jax.tree.map(jnp.shape, state)}; got {jax.tree.map(jnp.shape, next_state)}"
        )
