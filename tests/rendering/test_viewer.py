import os
import signal
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from rlkit.errors import ConfigError
from rlkit.rendering import viewer as viewer_module
from rlkit.rendering.viewer import Viewer

FRAME = np.random.default_rng(0).integers(256, size=(21, 15, 3), dtype=np.uint8)


@pytest.fixture(autouse=True)
def _use_dummy_video_driver(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, thread_time=lambda: 0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(viewer_module, "time", clock)
    return clock


def wait_until(condition):
    while not (result := condition()):  # The suite's timeout ends this.
        time.sleep(0.01)
    return result


def test_frame_from_another_thread_is_enlarged_exactly_without_output(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SDL_VIDEO_DUMMY_SAVE_FRAMES", "1")
    monkeypatch.chdir(tmp_path)

    def read_saved_frame():
        for path in tmp_path.glob("*.bmp"):
            try:
                with Image.open(path) as image:
                    if np.any(image.convert("RGB")):
                        return [np.asarray(image.convert("RGB"))]
            except OSError:  # SDL is still writing it.
                pass

    with Viewer("test") as viewer:
        threading.Thread(target=viewer.write, args=[FRAME.transpose(1, 0, 2)]).start()
        (actual,) = wait_until(read_saved_frame)
    expected = np.kron(FRAME.transpose(1, 0, 2), np.ones((4, 4, 1), np.uint8))
    np.testing.assert_array_equal(actual, expected)
    assert viewer._window.process.returncode == 0
    assert capfd.readouterr() == ("", "")


def test_fps_limits_caller_without_drift_or_bursts(clock):
    class LateCondition(threading.Condition):
        def wait_for(self, predicate, timeout=None):
            if timeout is None:
                return super().wait_for(predicate)
            clock.now += timeout and timeout + 0.01

    viewer = Viewer("test", fps=10)
    times = []
    viewer._window.condition = LateCondition()
    with viewer:
        for work_seconds in [0, 0.02, 0.05, 0, 5, 0]:
            clock.now += work_seconds
            viewer.write(FRAME)
            times.append(clock.now - 100)
    assert times == pytest.approx([0, 0.11, 0.21, 0.31, 5.31, 5.42])


def test_without_fps_costly_frames_are_dropped_and_write_never_blocks(clock):
    large_frame = np.zeros((500, 500, 3), np.uint8)  # More than a pipe holds.
    with Viewer("test") as viewer:
        viewer._window.process.send_signal(signal.SIGSTOP)
        for cost, expected_count in [(0, 300), (0.01, 20)]:  # 30 a second, or 2% of the time.
            accepted_count = 0
            for _ in range(10_000):
                clock.now += 0.001
                accepted_count += viewer.ready
                viewer.write(large_frame, cost=cost)
            assert accepted_count == pytest.approx(expected_count, rel=0.1)
        viewer._window.process.send_signal(signal.SIGCONT)


def test_closing_window_unblocks_caller():
    with Viewer("test", fps=1e-4) as viewer:
        viewer._window.process.terminate()  # SDL converts SIGTERM to a quit event.
        assert viewer._window.process.wait() == 0
        for _ in range(3):
            viewer.write(FRAME)
        assert not viewer.ready


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_no_display_is_an_error(monkeypatch, capfd):
    for name in ("SDL_VIDEODRIVER", "DISPLAY", "WAYLAND_DISPLAY", "XDG_RUNTIME_DIR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ConfigError, match="there is no display"), Viewer("test"):
        pass
    assert capfd.readouterr() == ("", "")


def test_fps_must_be_positive():
    with pytest.raises(ConfigError, match="fps must be"):
        Viewer("test", 0)


def test_window_ignores_ctrl_c_and_exits_with_parent(tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text("""
import signal, sys, numpy as np, rlkit.rendering.screens
from rlkit.rendering.viewer import Viewer
print("started", *{"av", "pygame"} & sys.modules.keys(), flush=True)  # Neither has loaded.
signal.signal(signal.SIGINT, lambda *_: None)
with Viewer("test", fps=100) as viewer:
    print("open", flush=True)
    input()
    for _ in range(10):
        viewer.write(np.zeros((9, 9, 3), np.uint8))
    print(viewer.ready, flush=True)
    input()
""")
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, script]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == ["started\n", "open\n"]
        os.killpg(parent.pid, signal.SIGINT)
        print(file=parent.stdin, flush=True)
        assert parent.stdout.readline() == "True\n"
        parent.kill()
        # The window shares this stderr, so it ends only when that process has exited too.
        assert (parent.stdout.read(), parent.stderr.read()) == ("", "")


def test_garbage_collected_viewer_stops_its_process_and_thread():
    viewer = Viewer("test").__enter__()
    process = viewer._window.process
    del viewer
    assert process.returncode is not None
    assert "rlkit-viewer" not in [thread.name for thread in threading.enumerate()]
