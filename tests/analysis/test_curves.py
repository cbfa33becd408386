import pytest
from run_fixtures import write_run

import rlkit
from rlkit import Tally
from rlkit.analysis.curves import read_curve
from rlkit.errors import ConfigError, RunFolderError

LINES = [(10, 1.0, 2), (20, None, 0), (30, 4, 3)]


@pytest.fixture
def run_directory(tmp_path):
    return write_run(tmp_path / "run", LINES)


def get_points(curve):
    return list(zip(curve.x["steps"], curve.value, curve.weight, strict=True))


def test_run_is_read_while_it_trains(tmp_path):
    protocol = rlkit.envs.resolve("space_invaders", frame_skip=3)
    with rlkit.Run(tmp_path, {}, steps=100, protocol=protocol) as run:
        for scores in ([1, 2], [], [7]):
            run.record(Tally(10, scores))
        curve = read_curve(tmp_path, x=["frames"])
    assert get_points(curve) == [(10, 1.5, 2), (30, 7, 1)]
    assert (curve.task, curve.x["frames"].tolist()) == ("SpaceInvaders", [30, 90])


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b" \n\t\n"),
        bytes.rstrip,
    ],
    ids=["bom", "crlf", "blank lines", "no last newline"],
)
def test_byte_order_mark_and_whitespace_are_ignored(run_directory, change):
    for path in run_directory.iterdir():
        path.write_bytes(change(path.read_bytes()))
    curve = read_curve(run_directory)
    assert (get_points(curve), curve.task, curve.torn) == ([LINES[0], LINES[2]], "Pong", False)


@pytest.mark.parametrize("tail", [b'{"step": 40, "score": 1', b'{"step\r\n\r\n', b"\0\0", b"\xc3"])
def test_truncated_last_line_is_ignored(run_directory, tail):
    with (run_directory / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    curve = read_curve(run_directory)
    assert (get_points(curve), curve.torn) == ([LINES[0], LINES[2]], True)


@pytest.mark.parametrize(
    ("game", "skip", "frames"), [("Pong", 4, 200), ("Pong", [2, 4], 150), ("CartPole-v1", 4, 50)]
)
def test_positions_on_each_axis(tmp_path, game, skip, frames):
    line = {"step": 10, "seconds": 2.5, "emulator_steps": 50, "games": 1, "score": 0}
    run_directory = write_run(tmp_path / "run", [line], game, atari={"frame_skip": skip})
    x = read_curve(run_directory, x=["seconds", "emulator_steps", "frames"]).x
    assert x == {"steps": [10], "seconds": [2.5], "emulator_steps": [50], "frames": [frames]}


def test_weights_depend_on_the_metric(tmp_path):
    lines = [
        {"step": 10, "seconds": 1, "steps_per_second": 10, "loss": 3, "eval_score": None},
        {"step": 40, "seconds": 7, "steps_per_second": 5, "loss": 2, "games": 9}
        | {"eval_score": 6, "eval_games": 4},
    ]
    run_directory = write_run(tmp_path / "run", lines)
    assert get_points(read_curve(run_directory, "eval_score")) == [(40, 6, 4)]
    assert get_points(read_curve(run_directory, "loss")) == [(10, 3, 10), (40, 2, 30)]
    assert get_points(read_curve(run_directory, "steps_per_second")) == [(10, 10, 1), (40, 5, 6)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "has no metrics.jsonl"),
        ("", "is empty"),
        ('{"step": 1', "is empty"),
        ("step,score", "line 1 is not a JSON object"),
        ('\n{"step\n{"step": 2}', "line 2 is not a JSON object"),
        ('{"step": 1}\n[2]\n{"step": 3}', "line 2 is not a JSON object"),
        ('{"step": 1}\n{"step": 2,}', "line 2 is not a JSON object"),
        ('{"step": 1}\n{"score": 2}', "line 2 has no step"),
        ('{"step": 5}\n{"step": 2}', "line 2 decreases step"),
        ('{"step": 1, "games": 1, "score": NaN}', "line 1 has score nan"),
        ('{"step": 1, "games": 1, "score": "3"}', "line 1 has score '3'"),
        ('{"step": 1}\n{"step": 2, "score": 3}', "line 2 has score but no games"),
        ('{"step": 1200, "games": 0}', "no completed episode by step 1,200"),
    ],
)
def test_invalid_metrics_file_error_names_cause_and_line(run_directory, text, message):
    (run_directory / "metrics.jsonl").unlink()
    if text is not None:
        (run_directory / "metrics.jsonl").write_text(text)
    with pytest.raises(RunFolderError, match=message) as error:
        read_curve(run_directory)
    assert str(run_directory) in str(error.value)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("}", "", "config.json is corrupt"),
        ('"format_version": 1', '"format_version": 9', "format version 9"),
        ('"flags": {}', '"flags": 3', "flags are not"),
        ('"env": "Pong"', '"env": 3', "flags or protocol"),
        ('"frame_skip": 4', '"frame_skip": "4"', "corrupt: frame_skip"),
    ],
)
def test_invalid_config_error_names_the_cause(run_directory, old, new, message):
    path = run_directory / "config.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(RunFolderError, match=message):
        read_curve(run_directory, x=["frames"])


def test_missing_metric_or_axis_raises(run_directory, tmp_path):
    with pytest.raises(ConfigError, match="no metric 'scor'; it has games, score, seconds, step"):
        read_curve(run_directory, "scor")
    with pytest.raises(ConfigError, match="unknown axis 'hours'"):
        read_curve(run_directory, x=["hours"])
    with pytest.raises(ConfigError, match="frame skip is unknown"):
        read_curve(write_run(tmp_path / "bare", LINES, None), x=["frames"])
