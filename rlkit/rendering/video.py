"""Video files, encoded frame by frame in constant memory."""

import base64
import math
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from rlkit.errors import ConfigError
from rlkit.rendering.encoders import GifEncoder, Mp4Encoder
from rlkit.rendering.images import Frame, check_frame
from rlkit.rendering.output_paths import check_output_path

_ENCODERS: dict[str, type[Mp4Encoder | GifEncoder]] = {".mp4": Mp4Encoder, ".gif": GifEncoder}


class Video:
    """A writer of an MP4 or GIF file. Use it in a ``with`` block, and `write` from any thread.

    Frames are encoded to a hidden file in the same directory, which replaces `path` when the block
    exits normally or by Ctrl-C. After an error, or with no frames, `path` is unchanged. A closed
    `Video` is displayed inline as the result of a notebook cell.

    Args:
        path: The output file. Its suffix, ``.mp4`` or ``.gif``, selects the format.
        fps: Frames per second.

    Attributes:
        frames: The number of frames written so far.

    Raises:
        ConfigError: If `fps` is not positive, or `path` has another suffix or is not writable.

    Examples:
        >>> import numpy as np
        >>> from rlkit.experiment import Video
        >>> with Video("fade.gif", fps=10) as video:
        ...     for brightness in (0, 128, 255):
        ...         video.write(np.full((8, 8, 3), brightness, np.uint8))
        >>> video.frames, video.path.exists()
        (3, True)
    """

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        if not 0 < fps < math.inf:
            raise ConfigError(f"fps must be positive and finite, got {fps}")
        self.path = check_output_path(path, _ENCODERS)
        self.fps = fps
        self.frames = 0
        self._encoder_class = _ENCODERS[self.path.suffix.lower()]
        self._resolved_path = self.path.resolve()
        self._partial_path = self._resolved_path.with_name(f".{secrets.token_hex(4)}.partial")
        self._encoder: Mp4Encoder | GifEncoder | None = None
        self._frame_shape: tuple[int, ...] = ()
        self._is_saved = False
        # Ctrl-C interrupts only the main thread, so it cannot leave a frame partly encoded.
        self._executor = ThreadPoolExecutor(1, "rlkit-video")

    def write(self, frame: Frame) -> None:
        """Append a frame.

        Args:
            frame: A uint8 RGB image, `[height, width, 3]`, of the same size as the first.

        Raises:
            ValueError: If `frame` has another dtype or shape.
        """
        check_frame(frame)
        self._executor.submit(self._encode_frame, frame).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: object, error: BaseException | None, traceback: object) -> None:
        with self._executor:
            future = self._executor.submit(self._close, save=not isinstance(error, Exception))
        future.result()

    def _repr_html_(self) -> str | None:
        """Embed the file's contents, since a notebook's browser may have no access to the file."""
        if not self._is_saved:
            return None
        data = base64.b64encode(self._resolved_path.read_bytes()).decode()
        style = 'style="min-width: 240px; image-rendering: pixelated"'
        if self._encoder_class is GifEncoder:
            return f'<img src="data:image/gif;base64,{data}" alt="Recorded video" {style}>'
        return f'<video src="data:video/mp4;base64,{data}" controls loop {style}></video>'

    def _encode_frame(self, frame: Frame) -> None:
        if self._encoder is None:
            self._frame_shape = frame.shape
            height, width, _ = frame.shape
            self._encoder = self._encoder_class(self._partial_path, self.fps, height, width)
        if frame.shape != self._frame_shape:
            raise ValueError(
                f"{self.path} has frames of shape {self._frame_shape}, got {frame.shape}"
            )
        self._encoder.write(frame, self.frames)
        self.frames += 1

    def _close(self, save: bool) -> None:
        try:
            if self._encoder and self.frames and save:
                self._encoder.finish()
                self._partial_path.replace(self._resolved_path)
                self._is_saved = True
            elif self._encoder:
                self._encoder.container.close()
        finally:
            self._partial_path.unlink(missing_ok=True)
