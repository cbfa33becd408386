"""The core is light, and no package outgrows its job. import-linter checks the layers."""

import subprocess
import sys
from pathlib import Path

import rlkit

PACKAGE = Path(rlkit.__file__).parent


def count_lines(directory):
    return sum(len(path.read_bytes().splitlines()) for path in directory.rglob("*.py"))


def test_no_package_holds_more_than_a_quarter_of_the_library():
    line_counts = {path.name: count_lines(path) for path in PACKAGE.iterdir() if path.is_dir()}
    assert max(line_counts.values()) <= count_lines(PACKAGE) / 4, line_counts


def test_importing_the_core_loads_nothing_heavy_and_changes_no_setting():
    script = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import rlkit
rlkit.losses, rlkit.networks, rlkit.returns, rlkit.optim, rlkit.schedules, rlkit.exploration
rlkit.Policy, rlkit.targets
rlkit.minibatches, rlkit.replay, rlkit.robust, rlkit.testing, rlkit.evolution
heavy = {"envpool", "ale_py", "gymnasium", "orbax", "tensorstore", "tensorboard", "matplotlib"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
assert before == ({name: jax.config.values[name] for name in before[0]}, dict(os.environ))
assert all(getattr(rlkit, name) for name in rlkit.__all__)
assert not {"Box2D", "ray"} & sys.modules.keys(), "an optional extra was imported"
assert before[0].items() <= jax.config.values.items()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
