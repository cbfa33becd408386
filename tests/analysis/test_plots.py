import errno
import runpy
import sys

import matplotlib
import pytest
from run_fixtures import write_run

from rlkit.analysis import plots
from rlkit.analysis.comparison import compare
from rlkit.errors import ConfigError


def get_line_points(axes):
    return [line.get_xydata().tolist() for line in axes.lines]


def test_longer_seed_continues_as_a_thin_line_without_a_band(tmp_path):
    short = write_run(tmp_path / "short", [(10, 0), (20, 2)])
    long = write_run(tmp_path / "long", [(10, 2), (30, 10)])
    figure = plots.draw(compare([short, long]))
    (axes,) = figure.axes
    assert figure.legends[0].get_title().get_text() == "Bands: range of seeds"
    assert get_line_points(axes) == [[[10, 1], [20, 4]], [[20, 6], [30, 10]]]
    assert axes.lines[1].get_linewidth() < axes.lines[0].get_linewidth()
    corners = set(map(tuple, axes.collections[0].get_paths()[0].vertices.tolist()))
    assert corners == {(10, 0), (10, 2), (20, 2), (20, 6)}


def test_single_points_have_markers(tmp_path):
    runs = [write_run(tmp_path / str(step), [(step, 1)]) for step in (10, 20)]
    for run_directories, expected in [(runs[:1], [[[10, 1]]]), (runs, [[], [[10, 1]], [[20, 1]]])]:
        (axes,) = plots.draw(compare(run_directories)).axes
        assert get_line_points(axes) == expected
        assert axes.lines[-1].get_marker()


def test_config_keeps_its_colour_across_panels(tmp_path):
    runs = [
        write_run(tmp_path / f"{game}{lag}", [(10, 1), (20, 2)], game, lag=lag)
        for game, lag in [("Pong", 0), ("Pong", 1), ("Qbert", 1)]
    ]
    figure = plots.draw(compare(runs))
    colours = [(axes.get_title(), [x.get_color() for x in axes.lines]) for axes in figure.axes]
    assert colours == [("Pong", ["C0", "C1"]), ("Qbert", ["C1"]), ("IQM of 2 games", ["C1"])]
    assert [text.get_text() for text in figure.legends[0].texts] == ["lag=0", "lag=1"]


def test_label_is_rendered_literally(tmp_path):
    run = write_run(tmp_path / "run", [(10, 1)])
    label = r"_a $\nonsense$ \$5"
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.save(plots.draw(compare(run, labels=[label])), tmp_path / "out.SVG")
    assert f">{label}</text>" in (tmp_path / "out.SVG").read_text()


def test_failed_save_leaves_the_old_file(tmp_path):
    class FullDisk:
        def savefig(self, file, **_):
            file.write(b"partial")
            raise OSError(errno.ENOSPC, "No space left")

    (tmp_path / "out.png").write_text("old")
    with pytest.raises(ConfigError, match=r"out\.png: No space left"):
        plots.save(FullDisk(), tmp_path / "out.png")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_drawing_needs_matplotlib(tmp_path, monkeypatch):
    for name in {"matplotlib", *(name for name in sys.modules if name.startswith("matplotlib."))}:
        monkeypatch.setitem(sys.modules, name, None)
    draw = runpy.run_path(plots.__file__)["draw"]
    comparison = compare(write_run(tmp_path / "run", [(10, 1)]))
    with pytest.raises(ImportError, match="matplotlib"):
        draw(comparison)
