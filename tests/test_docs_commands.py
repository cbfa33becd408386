"""Each shell command in the manual parses as it stands, and runs with a small budget."""

import argparse
import re
import shlex
import subprocess
import tomllib

import pytest
import tyro
from doc_snippets import (
    PAGES,
    ROOT,
    extract_blocks,
    run_script,
    run_small_examples,
    shrink_command,
    write_named_blocks,
)

# What is not run, and why. The flags of these commands are still checked.
NOT_RUN = {
    r"pip install|install\.sh|source \.venv": "installs, as CI does before any test",
    r"\.venv/bin/pytest": "is the test suite",
    r"^nox ": "builds an environment, and most sessions take many minutes",
    r"^git worktree ": "changes the repository",
    r"^tensorboard ": "is another project's server",
    r"--coordinator": "needs several machines, or a scheduler",
    r"--ray": "needs a running cluster",
    r"tests/benchmarks/|runs/time-to-score": "is a benchmark, or plots one's runs",
}
# The runs that a page assumes.
PONG = "paac.py --env Pong --checkpoint-steps 100 --run-dir runs/pong"
PREREQUISITES = {
    "evaluation": [PONG],
    "reports": [PONG],
    "video": [PONG],
    "plots": [
        "paac.py --env Pong --run-dir runs/paac-0",
        "paac.py --env Pong --max-repetition 2 --run-dir runs/figar-0",
    ],
    "poet-runs": [f"poet.py --domain {name} --run-dir runs/{name}" for name in ("walker", "city")],
}
SHELL_PAGES = [page for page in PAGES if extract_blocks(page, "sh")]


def list_commands(page):
    """Each command in turn. A loop is one, and `&&` separates two."""
    for block in extract_blocks(page, "sh"):
        for line in re.findall(r"^for (?s:.*?)^done$|^[^#\n].*", block, re.MULTILINE):
            yield from line.split(" && ")


def expand_python_calls(command):
    """The arguments that `python` gets, once a shell has expanded the command."""
    command = command.replace(".venv/bin/python ", "python ")
    if not re.match(r"python |for ", command):
        return []
    script = "python() { printf '%q ' \"$@\"; echo; }\n" + command
    lines = subprocess.run(["bash", "-ec", script], check=True, capture_output=True, text=True)
    return [shlex.split(line) for line in lines.stdout.splitlines()]


def is_run(command):
    return not any(re.search(pattern, command) for pattern in NOT_RUN)


class ParsedError(Exception):
    pass


def parse(words, monkeypatch):
    """Give a script's parser its flags, and go no further."""

    def then_stop(parser):
        def parse_only(*args, **options):
            try:
                parsed = parser(*args, **options)
            except SystemExit:
                pytest.fail(f"usage error in {shlex.join(words)}")
            raise ParsedError(parsed)

        return parse_only

    with monkeypatch.context() as patch:
        uses_argparse = "import argparse" in (ROOT / words[0]).read_text("utf-8")
        owner, name = (argparse.ArgumentParser, "parse_args") if uses_argparse else (tyro, "cli")
        patch.setattr(owner, name, then_stop(getattr(owner, name)))
        with pytest.raises(ParsedError):
            run_script([word for word in words if word != "--help"])


def check_nox(command, monkeypatch):
    _, _, session, *flags = shlex.split(command, comments=True)
    body = (ROOT / "noxfile.py").read_text("utf-8").split(f"def {session}(")[1].split("@nox")[0]
    if script := re.search(r'"(tests/benchmarks/\w+\.py)"', body):
        parse([script[1], *flags[1:]], monkeypatch)


@pytest.mark.docs
@pytest.mark.parametrize("page", SHELL_PAGES)
def test_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for command in list_commands(page):
        calls = expand_python_calls(command)
        assert calls or command.startswith("cp -r runs/") or not is_run(command), command
        for words in calls:
            parse(words, monkeypatch)
        if command.startswith("nox "):
            check_nox(command, monkeypatch)
        for extras in re.findall(r"(?:pip install .*\[|install\.sh )([\w,]+)", command):
            assert {*extras.split(",")} <= project["optional-dependencies"].keys()


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in SHELL_PAGES if any(map(is_run, list_commands(x)))])
def test_commands_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    write_named_blocks(page, tmp_path)
    if page == "sac":
        (tmp_path / "config01.json").write_text(*extract_blocks(page, "json"), "utf-8")
    run_small_examples(*PREREQUISITES.get(page, ()))
    for command in filter(is_run, list_commands(page)):
        if command.startswith("cp -r runs/"):
            subprocess.run(shlex.split(command), check=True)
        for words in expand_python_calls(command):
            run_script(shrink_command(words))
