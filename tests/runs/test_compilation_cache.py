import os

import jax
import pytest

from rlkit.experiment import script


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """The user's cache, with three entries of 100 bytes, of which `0-cache` is the oldest."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_MAX_SIZE", raising=False)
    directory = tmp_path / "compiled"
    directory.mkdir()
    for i in range(3):
        (directory / f"{i}-cache").write_bytes(bytes(100))
        os.utime(directory / f"{i}-cache", (i, i))
    (directory / "truncated-cache").touch()
    names = ("jax_compilation_cache_dir", "jax_compilation_cache_max_size")
    previous_values = {name: jax.config.values[name] for name in names}
    jax.config.update("jax_compilation_cache_dir", None)
    yield directory
    for name, value in previous_values.items():
        jax.config.update(name, value)


@pytest.mark.parametrize(
    ("max_bytes", "expected_names"),
    [(None, ["0", "1", "2"]), (250, ["1", "2"]), (-1, ["0", "1", "2", "truncated"])],
)
def test_cache_is_pruned_once_at_startup(cache_directory, monkeypatch, max_bytes, expected_names):
    if max_bytes is not None:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", str(max_bytes))
        jax.config.update("jax_compilation_cache_max_size", max_bytes)
    with script():
        # With any limit, JAX reads every entry at each write.
        assert jax.config.values["jax_compilation_cache_max_size"] == -1
        assert jax.config.values["jax_compilation_cache_dir"] == str(cache_directory)
    names = sorted(path.name.removesuffix("-cache") for path in cache_directory.iterdir())
    assert names == expected_names
