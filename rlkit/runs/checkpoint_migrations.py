"""Upgrades of a checkpoint's arrays from format 1, applied when they are restored."""

from typing import Any

import jax.numpy as jnp


def migrate_leaves(saved: dict[str, Any], template: dict[str, Any]) -> dict[str, Any]:
    """Return `saved` in the current format. Both arguments map ``a/b/c`` paths to leaves.

    Format 1 has no ``residual`` in a `targets.Target`, and a float32 ``background`` in a
    `networks.Conv` and in its optimiser state. Neither upgrade changes a network's outputs.
    """
    migrated = dict(saved)
    for path, expected in template.items():
        if path not in saved:
            if _is_target_residual(path, saved):
                migrated[path] = jnp.zeros(expected.shape, expected.dtype)
        elif path.endswith("/background") and getattr(expected, "dtype", None) == jnp.bfloat16:
            migrated[path] = saved[path].astype(jnp.bfloat16)
    return migrated


def _is_target_residual(path: str, saved: dict[str, Any]) -> bool:
    names = path.split("/")
    for index, name in enumerate(names):
        step_path = "/".join([*names[:index], "step"])
        params_path = "/".join([*names[:index], "params", *names[index + 1 :]])
        if name == "residual" and step_path in saved and params_path in saved:
            return True
    return False
