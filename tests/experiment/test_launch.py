"""`launch` checks the config class, and reports how the run ended."""

import pytest

from rlkit.experiment import flags, launch


def test_config_without_dataclass_decorator_raises():
    class Config(flags.RunFlags):
        tau: float = 0.03

    with pytest.raises(TypeError, match="Config needs the decorator @dataclass"):
        launch(print, Config, [])


def test_default_for_unknown_flag_raises():
    class Config(flags.RunFlags):
        def defaults(self):
            return {"step": 5}

    with pytest.raises(TypeError, match="names 'step', which is not a flag"):
        launch(print, Config, [])


@pytest.mark.parametrize(
    ("record_count", "expected"),
    [(0, "Finished at step 0, with no checkpoint in"), (1, "Finished at step 1, saved in")],
)
def test_summary_reports_whether_a_checkpoint_exists(record_count, expected, tmp_path, capsys):
    def train(config, run):
        with run:
            run.restore(0)
            for _ in range(record_count):
                run.record(1, state=0)

    launch(train, flags.RunFlags, ["--run-dir", str(tmp_path)])
    assert capsys.readouterr().out.splitlines()[-1].startswith(expected)
