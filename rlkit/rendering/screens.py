"""A render hook for `rlkit.envs.make` that sends frames to a video or a window."""

import time
from collections.abc import Callable

import numpy as np
from jaxtyping import Int, UInt8

from rlkit.errors import ConfigError
from rlkit.rendering.images import Frame, render_caption, tile_images
from rlkit.rendering.video import Video
from rlkit.rendering.viewer import Viewer

type Render = Callable[[Int[np.ndarray, " N"]], UInt8[np.ndarray, "N H W 3"]]


class Screens:
    """A `watch` hook that tiles the first `count` environments whenever one of them steps.

    Args:
        count: The number of environments to show. One that has not started is black.
        video: Receives every frame.
        viewer: Receives a frame whenever it is ready. Frames that nothing uses are not rendered.
        caption: A line of text to show above the tiles.
        max_frames: The maximum number of frames to record. It does not limit `viewer`.

    Attributes:
        frames: The number of frames recorded so far.

    Examples:
        >>> import rlkit
        >>> from rlkit.experiment import Screens, Video
        >>> with Video("catch.gif", fps=10) as video:
        ...     screens = Screens(2, video=video, max_frames=3)
        ...     with rlkit.envs.make("PixelCatch-v0", 2, watch=screens) as envs:
        ...         obs = envs.reset()
        ...         while screens.filming:
        ...             step = envs.step([0, 2])
        >>> video.frames
        3
    """

    def __init__(
        self,
        count: int,
        *,
        video: Video | None = None,
        viewer: Viewer | None = None,
        caption: str = "",
        max_frames: int | None = None,
    ) -> None:
        if count < 1:
            raise ConfigError(f"count must be 1 or more, got {count}")
        if max_frames is not None and max_frames < 0:
            raise ConfigError(f"max_frames must be 0 or more, got {max_frames}")
        self.count = count
        self.video = video
        self.viewer = viewer
        self.caption = caption
        self.max_frames = max_frames
        self.frames = 0
        self._tiles: np.ndarray | None = None
        self._caption_image: Frame | None = None
        self._is_stale = np.zeros(count, bool)  # Not rendered for the viewer's last frame.
        self._render_seconds = 0.0  # The time spent so far on the viewer's next frame.

    @property
    def filming(self) -> bool:
        """Whether there is a video that has not yet reached `max_frames`."""
        return self.video is not None and (self.max_frames is None or self.frames < self.max_frames)

    def __call__(self, moved: Int[np.ndarray, " N"], render: Render) -> None:
        """Update the tiles of the environments at the indices `moved`. See `rlkit.envs.Watch`."""
        video = self.video if self.filming else None
        viewer = self.viewer if self.viewer and self.viewer.ready else None
        indices = moved[moved < self.count]
        if not (video or viewer):
            # Groups step alternately, and the viewer may never be ready when one of them steps.
            # So a tile that missed the last frame is rendered once, for the next frame.
            indices = indices[self._is_stale[indices]]
        if not len(indices):
            return

        start_time = time.perf_counter()
        tiles = self._update_tiles(indices, render)
        if viewer:
            self._is_stale[:] = True
        self._is_stale[indices] = False
        frame = self._compose_frame(tiles) if video or viewer else None
        if video:  # The earlier frames were rendered for the video, not for the viewer.
            self._render_seconds = 0.0
        self._render_seconds += time.perf_counter() - start_time
        if frame is None:
            return

        if video:
            video.write(frame)
            self.frames += 1
        if viewer:
            viewer.write(frame, cost=self._render_seconds)
            self._render_seconds = 0.0

    def _update_tiles(self, indices: np.ndarray, render: Render) -> np.ndarray:
        images = render(indices)
        if self._tiles is None:
            self._tiles = np.zeros((self.count, *images.shape[1:]), np.uint8)
        self._tiles[indices] = images
        return self._tiles

    def _compose_frame(self, tiles: np.ndarray) -> Frame:
        frame = tile_images(tiles, gap=2, fill=64)
        if not self.caption:
            return frame
        if self._caption_image is None:
            self._caption_image = render_caption(self.caption, frame.shape[1])
        return np.concatenate([self._caption_image, frame])
