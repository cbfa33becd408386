import numpy as np
import pytest

from rlkit.errors import ConfigError
from rlkit.rendering.images import render_caption, tile_images
from rlkit.rendering.screens import Screens


class FakeWriter:
    """A fake `Video` or `Viewer`."""

    def __init__(self):
        self.ready = True
        self.frames = []

    def write(self, frame, cost=0):
        self.frames.append(frame)

    def get_corners(self):
        """Return the top corners of each frame, which belong to the first two tiles."""
        return [(frame[0, 0, 0], frame[0, -1, 0]) for frame in self.frames]


class FakeEnvs:
    """Environment i renders the value 10 * (i + 1) plus its step count."""

    def __init__(self, hook):
        self.hook = hook
        self.values = np.uint8([10, 20, 30, 40])
        self.rendered = []

    def step(self, *stepped_indices):
        def render(indices):
            assert set(indices) <= set(stepped_indices)
            self.rendered.append(list(indices))
            return np.tile(self.values[indices, None, None, None], (1, 210, 160, 3))

        self.values[list(stepped_indices)] += 1
        self.hook(np.array(stepped_indices, int), render)


def test_tiles_are_in_row_major_order():
    expected = [[0, 1, 9, 2, 3], [9, 9, 9, 9, 9], [4, 5, 9, 9, 9]]
    assert tile_images(np.arange(6).reshape(3, 1, 2), columns=2, fill=9).tolist() == expected


@pytest.mark.parametrize(("count", "rows", "columns"), [(1, 1, 1), (4, 2, 2), (32, 4, 8)])
def test_default_column_count_matches_wide_display(count, rows, columns):
    grid = tile_images(np.zeros((count, 210, 160, 3), np.uint8), gap=0)
    assert grid.shape == (rows * 210, columns * 160, 3)


def test_frame_is_written_when_a_shown_environment_steps():
    video = FakeWriter()
    envs = FakeEnvs(Screens(2, video=video))
    for stepped_indices in [(0, 2), (3, 1, 0), (2, 3), (), (1,)]:
        envs.step(*stepped_indices)
    assert video.get_corners() == [(11, 0), (12, 21), (12, 22)]
    assert envs.rendered == [[0], [1, 0], [1]]


def test_max_frames_stops_recording_but_not_viewer():
    video = FakeWriter()
    viewer = FakeWriter()
    screens = Screens(1, video=video, viewer=viewer, max_frames=2)
    envs = FakeEnvs(screens)
    for ready in [False, True, True, False]:
        viewer.ready = ready
        envs.step(0)
    assert video.get_corners() == [(11, 11), (12, 12)]
    assert viewer.get_corners() == [(12, 12), (13, 13)]
    assert (screens.frames, screens.filming, len(envs.rendered)) == (2, False, 3)


def test_stale_group_is_rendered_once_per_viewer_frame():
    viewer = FakeWriter()
    envs = FakeEnvs(Screens(2, viewer=viewer))
    for step_index in range(13):
        viewer.ready = step_index % 6 == 0
        envs.step(step_index % 2)
    assert viewer.get_corners() == [(11, 0), (14, 21), (17, 24)]
    assert envs.rendered == [[0], [1], [0], [1], [0]]


def test_caption_does_not_cover_tiles_or_change_frame_size():
    video = FakeWriter()
    for caption in ["step 5", "step 1,000,000"]:
        FakeEnvs(Screens(1, video=video, caption=caption)).step(0)
    frames = np.stack(video.frames)
    assert (frames[:, -210:] == 11).all()
    assert np.unique(frames[:, :-210]).tolist() == [0, 255]
    assert (frames[0] != frames[1]).any()


def test_long_caption_shrinks_to_fit():
    image = render_caption("SpaceInvaders, step 1,000,000,000", 160)
    assert image.any()
    assert not image[:, [0, -1]].any()


@pytest.mark.parametrize("options", [{"count": 0}, {"count": 1, "max_frames": -1}])
def test_invalid_count_or_max_frames_raises(options):
    with pytest.raises(ConfigError, match="or more"):
        Screens(**options)
