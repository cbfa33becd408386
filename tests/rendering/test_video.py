import os
import signal
import struct

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from rlkit.errors import ConfigError
from rlkit.rendering.video import Video

RNG = np.random.default_rng(0)
COLOURS = RNG.integers(256, size=(600, 3), dtype=np.uint8)


def write_video(path, frames, fps=15):
    with Video(path, fps) as video:
        for frame in frames:
            video.write(frame)
    return path


def read_gif(path):
    """Return the frames, and their delays in milliseconds."""
    with Image.open(path) as gif:
        assert gif.info["loop"] == 0
        pairs = [
            (frame.convert("RGB"), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)
        ]
    return np.array([frame for frame, _ in pairs]), np.array([delay for _, delay in pairs])


def read_mp4(path):
    with av.open(path) as container:
        return np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])


def make_sprite_frames(count, shape=(33, 47)):
    """Return frames in which a square crosses a noisy background, changing colour each frame."""
    frames = np.stack([COLOURS[np.random.default_rng(0).integers(8, size=shape)]] * count)
    for i, frame in enumerate(frames):
        frame[5:9, i % 40 : i % 40 + 4] = COLOURS[8 + i]
    return frames


def test_gif_is_exact_and_stores_differences_when_later_frames_add_colours(tmp_path):
    frames = make_sprite_frames(248, (100, 101))  # 256 colours in all.
    path = write_video(tmp_path / "a.gif", frames)
    np.testing.assert_array_equal(read_gif(path)[0], frames)
    assert path.stat().st_size < 5 * write_video(tmp_path / "one.gif", frames[:1]).stat().st_size


def test_gif_is_exact_with_at_most_256_colours_per_frame(tmp_path):
    first = make_sprite_frames(1)[0]
    full = COLOURS[300 + np.arange(33 * 47).reshape(33, 47) % 256]
    black = np.zeros_like(first)
    for frames in ([first, first[::-1], full, first, black, first], [black, black, first, black]):
        np.testing.assert_array_equal(read_gif(write_video(tmp_path / "a.gif", frames))[0], frames)


def test_gif_quantises_more_than_256_colours(tmp_path):
    smooth = np.stack([*np.mgrid[:250:5, :250:4], np.full((50, 63), 99)], -1).astype(np.uint8)
    frames = np.stack([smooth, smooth[::-1], smooth])
    error = np.abs(read_gif(write_video(tmp_path / "a.gif", frames))[0].astype(int) - frames)
    assert error.mean() < 6
    assert error.max() < 32


@pytest.mark.parametrize(
    ("fps", "expected_count"), [(15, 60), (7.5, 60), (30, 60), (50, 60), (60, 50)]
)
def test_gif_preserves_timing_with_browser_compatible_delays(tmp_path, fps, expected_count):
    frames = make_sprite_frames(60)
    decoded, delays = read_gif(write_video(tmp_path / "a.gif", frames, fps))
    assert len(decoded) == expected_count
    assert delays.min() >= 20
    assert delays.sum() == pytest.approx(60_000 / fps, abs=10)
    for frame, start in zip(decoded, delays.cumsum() - delays, strict=True):
        (index,) = np.flatnonzero((frames == frame).all((1, 2, 3)))
        assert start == pytest.approx(1000 * index / fps, abs=20)


@pytest.mark.parametrize(
    ("shape", "fps", "size"),
    [((33, 47), 15, (132, 188)), ((9, 301), 7.5, (18, 602)), ((9, 1081), 60, (10, 1082))],
)
def test_mp4_is_browser_compatible(tmp_path, shape, fps, size):
    frames = [np.full((*shape, 3), colour) for colour in COLOURS[:6]]
    path = write_video(tmp_path / "a: b.MP4", frames, fps)
    data = path.read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")  # Playback can start during the download.
    assert data[data.index(b"avcC") + 5] == 100  # The High profile, which is 8-bit 4:2:0.
    ticks_per_second, ticks = struct.unpack_from(">II", data, data.index(b"mvhd") + 16)
    assert ticks / ticks_per_second == pytest.approx(6 / fps, abs=1e-3)
    decoded = read_mp4(path)
    assert decoded.shape == (6, *size, 3)
    assert np.abs(decoded.astype(int) - COLOURS[:6, None, None]).max() <= 6


def test_mp4_preserves_colour_of_single_pixels(tmp_path):
    checkerboard = np.uint8([[200, 30, 30], [30, 30, 200]])[np.indices((21, 15)).sum(0) % 2]
    (decoded,) = read_mp4(write_video(tmp_path / "a.mp4", [checkerboard]))
    assert np.abs(decoded[2::4, 2::4].astype(int) - checkerboard).mean() < 8


def test_invalid_arguments_raise_before_any_frame(tmp_path):
    (tmp_path / "directory.gif").mkdir()
    (tmp_path / "file").touch()
    for name, fps, message in [
        ("a.avi", 15, r"must end in \.mp4 or \.gif"),
        ("missing/a.gif", 15, "directory does not exist"),
        ("file/a.gif", 15, "not a directory"),
        ("directory.gif", 15, "is a directory"),
        ("a.gif", 0, "fps must be"),
        ("a.gif", float("nan"), "fps must be"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Video(tmp_path / name, fps)
    assert {path.name for path in tmp_path.iterdir()} == {"directory.gif", "file"}


@pytest.mark.parametrize(
    ("name", "read"), [("a.mp4", read_mp4), ("a.gif", lambda path: read_gif(path)[0])]
)
def test_only_finished_video_replaces_existing_file(tmp_path, name, read):
    path = tmp_path / name
    frames = make_sprite_frames(3)
    path.write_text("old")
    write_video(path, [])
    for invalid_frame, message in [
        (frames[0, 1:], "has frames of"),
        (frames[0] / 255, "must be uint8"),
    ]:
        with pytest.raises(ValueError, match=message):
            write_video(path, [*frames, invalid_frame])
    assert [*tmp_path.iterdir()] == [path]

    def generate_until_interrupt():
        yield from frames
        assert path.read_text() == "old"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_video(path, generate_until_interrupt())
    assert len(read(path)) == 3
    assert [*tmp_path.iterdir()] == [path]


def test_ctrl_c_during_encoding_loses_no_frame(tmp_path):
    class InterruptingArray(np.ndarray):
        def repeat(self, *args):
            os.kill(os.getpid(), signal.SIGINT)
            return np.asarray(self).repeat(*args)

    frames = make_sprite_frames(3)
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_video(tmp_path / "a.mp4", [*frames[:2], frames[2].view(InterruptingArray)])
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert len(read_mp4(tmp_path / "a.mp4")) == 3
