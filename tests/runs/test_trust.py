"""An untrusted run directory cannot make rlkit import a module or write outside it."""

import io
import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import import_example, read_all_files, read_metrics
from run_fixtures import train_counter

from rlkit import load_policy
from rlkit.errors import RunFolderError
from rlkit.runs.checkpoints import Checkpoints

FORMAT_1_RUN = Path(__file__).parents[1] / "format_1/dqn"


@pytest.fixture
def untrusted_run(tmp_path, monkeypatch):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "untrusted")
    (run_directory / "marker.py").touch()
    config = json.loads((run_directory / "config.json").read_text())
    config["protocol"] |= {"env": "untrusted.marker:CartPole-v1", "backend": "gymnasium"}
    (run_directory / "config.json").write_text(json.dumps(config))
    monkeypatch.syspath_prepend(tmp_path)
    yield run_directory
    for name in ("untrusted", "untrusted.marker"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("script_name", ["evaluate", "visualise"])
def test_script_imports_no_module_that_a_run_names(untrusted_run, capsys, script_name):
    with pytest.raises(SystemExit, match="1"):
        import_example(script_name).main([str(untrusted_run)])
    assert "module 'untrusted.marker'; if you trust" in capsys.readouterr().err
    assert "untrusted" not in sys.modules


def test_trust_code_allows_the_import(untrusted_run):
    with pytest.raises(RunFolderError, match="trust_code=True"):
        load_policy(untrusted_run)
    import_example("evaluate").main([str(untrusted_run), "--games", "1", "--trust-code"])
    assert "untrusted.marker" in sys.modules


@pytest.mark.parametrize(
    "name",
    [
        ".lock",
        "metrics.jsonl",
        "metrics.discarded.jsonl",
        "checkpoints",
        "checkpoints/10",
        "policies",
        "replay",
        "replay/replay",
        "niches",
    ],
)
def test_symbolic_link_is_rejected(tmp_path, name):
    run_directory, outside = tmp_path / "run", tmp_path / "outside"
    train_counter(run_directory, 10)
    link = run_directory / name
    link.parent.mkdir(exist_ok=True)
    if link.exists():
        link.rename(outside)
    else:
        outside.write_text("unrelated")
    link.symlink_to(outside)
    files_before = read_all_files(tmp_path)
    with pytest.raises(RunFolderError, match=f"{name} is a symbolic link"):
        train_counter(run_directory, 20)
    assert read_all_files(tmp_path) == files_before


def test_links_under_temporary_names_are_not_followed(tmp_path):
    run_directory, outside = tmp_path / "run", tmp_path / "outside"
    train_counter(run_directory, 10)
    outside.write_text("unrelated")
    for name in (".config.json.tmp", ".metrics.jsonl.tmp", "latest"):
        (run_directory / name).symlink_to(outside)
    assert train_counter(run_directory, 20) == 1
    assert outside.read_text() == "unrelated"


def test_resume_leaves_a_hard_linked_backup_unchanged(tmp_path):
    train_counter(tmp_path / "run", 10)
    backup = shutil.copytree(tmp_path / "run", tmp_path / "backup", copy_function=os.link)
    files_before = read_all_files(backup)
    train_counter(tmp_path / "run", 20)
    assert read_all_files(backup) == files_before
    assert len(read_metrics(tmp_path / "run")) == 2


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/10/checkpoint.npz"])
def test_named_pipe_is_an_error_and_does_not_block(tmp_path, name):
    train_counter(tmp_path, 10)
    (tmp_path / name).unlink()
    os.mkfifo(tmp_path / name)
    with pytest.raises(RunFolderError, match=name):
        train_counter(tmp_path, 20)


def test_pickled_array_is_not_loaded(tmp_path):
    train_counter(tmp_path, 10)
    index, pickled = Checkpoints(tmp_path).read_index(10), io.BytesIO()
    np.save(pickled, np.array([len]))
    with zipfile.ZipFile(tmp_path / "checkpoints/10/checkpoint.npz", "w") as members:
        members.writestr("index.json", json.dumps(index))
        members.writestr("0/0.npy", pickled.getvalue())
    with pytest.raises(RunFolderError, match=r"corrupt.*allow_pickle=False"):
        train_counter(tmp_path, 20)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"class": "QNetwork"', '"class": "os.system"'),
        ('"class": "QNetwork"', '"kind": "QNetwork"'),
        ('"items": {', '"items": 3, "other": {'),
    ],
)
def test_edited_index_is_an_error(tmp_path, old, new):
    run_directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run")
    path = run_directory / "checkpoints/346/index/metadata"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RunFolderError):
        load_policy(run_directory)


def test_format_1_run_opens_under_a_path_with_a_backslash(tmp_path):
    actual = load_policy(shutil.copytree(FORMAT_1_RUN, tmp_path / "runs\\dqn"))
    bias = actual.params["params"]["q"]["Dense_0"]["bias"]
    assert bias == pytest.approx([0.2023055, 0.2198939])
