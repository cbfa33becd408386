"""The MP4 and GIF encoders of `Video`. PyAV and Pillow are imported on first use."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from jaxtyping import UInt8, UInt32

from rlkit.rendering.images import Frame, enlarge_image

type Palette = UInt8[np.ndarray, "256 4"]

_PALETTE_SIZE = 256
_GIF_TICKS_PER_SECOND = 100
_GIF_MAX_FPS = 50  # Browsers treat a delay of 1 tick as 10.
_GIF_PALETTE_OFFSET = 13  # In bytes: after the signature and the logical screen descriptor.


class Mp4Encoder:
    """H.264 with 4:2:0 chroma subsampling, the only pixel format that all browsers support.

    That format requires even dimensions and stores one chroma value per 2x2 block, and video
    players blur when they upscale. Small frames are therefore enlarged here, by an even factor.
    """

    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        import av
        from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

        self._scale = _choose_mp4_scale(max(height, width))
        height *= self._scale
        width *= self._scale
        self._padding = ((0, height % 2), (0, width % 2), (0, 0))
        self.container = av.open(path, "w", "mp4", container_options={"movflags": "faststart"})
        self._stream = self.container.add_stream(
            "libx264",
            Fraction(fps).limit_denominator(1001),
            {"crf": "18", "preset": "veryfast", "tune": "animation"},
        )
        codec = self._stream.codec_context
        codec.height = height + height % 2
        codec.width = width + width % 2
        codec.pix_fmt = "yuv420p"
        # Without these tags, video players infer the colour space from the resolution.
        codec.colorspace = Colorspace.ITU709
        codec.color_range = ColorRange.MPEG
        codec.color_primaries = ColorPrimaries.BT709
        codec.color_trc = ColorTrc.IEC61966_2_1
        self._reformatter = av.video.reformatter.VideoReformatter()

    def write(self, frame: Frame, index: int) -> None:
        """Encode the frame at position `index` of the video."""
        import av

        pixels = np.pad(enlarge_image(frame, self._scale), self._padding, "edge")
        video_frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(pixels, "rgb24"),
            format="yuv420p",
            dst_colorspace=self._stream.codec_context.colorspace,
            dst_color_range=self._stream.codec_context.color_range,
            interpolation="AREA",
        )
        video_frame.pts = index
        self.container.mux(self._stream.encode(video_frame))

    def finish(self) -> None:
        """Flush the encoder and close the file."""
        with self.container:
            self.container.mux(self._stream.encode())


class GifEncoder:
    """A looping GIF that stores only the differences between frames.

    FFmpeg stores differences only while the palette equals the first frame's, but later frames can
    have new colours. So FFmpeg always receives the first palette, new colours take its unused
    indices, and `finish` writes the complete palette into the header. Once the video has more than
    256 colours, each further frame is stored in full, with a local palette.
    """

    def __init__(self, path: Path, fps: float, height: int, width: int) -> None:
        import av

        self._path = path
        self._input_fps = fps
        self._output_fps = min(fps, _GIF_MAX_FPS)
        final_delay = round(_GIF_TICKS_PER_SECOND / self._output_fps)
        options = {"loop": "0", "final_delay": str(final_delay)}
        self.container = av.open(path, "w", "gif", container_options=options)
        self._stream = self.container.add_stream("gif", _GIF_TICKS_PER_SECOND)
        codec = self._stream.codec_context
        codec.height = height
        codec.width = width
        codec.pix_fmt = "pal8"
        self._global_colours = np.zeros(0, np.uint32)
        self._first_palette: Palette | None = None
        self._has_overflowed = False
        self._encoded_count = 0

    def write(self, frame: Frame, index: int) -> None:
        """Encode the frame at position `index`, or drop it to stay within the output frame rate."""
        import av

        if index * self._output_fps < self._encoded_count * self._input_fps:
            return
        video_frame = av.VideoFrame.from_ndarray(self._quantise_frame(frame), "pal8")
        video_frame.pts = round(_GIF_TICKS_PER_SECOND * self._encoded_count / self._output_fps)
        self._encoded_count += 1
        self.container.mux(self._stream.encode(video_frame))

    def finish(self) -> None:
        """Flush the encoder, close the file, and complete its global palette."""
        with self.container:
            self.container.mux(self._stream.encode())
        rgb_palette = _make_palette(self._global_colours)[:, 1:]
        with self._path.open("r+b") as file:
            file.seek(_GIF_PALETTE_OFFSET)
            file.write(rgb_palette.tobytes())

    def _quantise_frame(self, frame: Frame) -> tuple[UInt8[np.ndarray, "H W"], Palette]:
        """Return each pixel's palette index, and the palette to pass to FFmpeg."""
        from PIL import Image

        colours, indices = _index_colours(frame)
        if len(colours) > _PALETTE_SIZE:
            reduced = Image.fromarray(frame).quantize(_PALETTE_SIZE, Image.Quantize.FASTOCTREE)
            colours, indices = _index_colours(np.asarray(reduced.convert("RGB")))
        new_colours = np.setdiff1d(colours, self._global_colours)
        all_colours = np.concatenate([self._global_colours, new_colours])
        self._has_overflowed |= len(all_colours) > _PALETTE_SIZE
        if self._has_overflowed:
            # FFmpeg would interpret a palette equal to the first as the global one. A different
            # alpha, which a GIF does not store, prevents that.
            return indices.astype(np.uint8), _make_palette(colours, alpha=254)
        self._global_colours = all_colours
        if self._first_palette is None:
            self._first_palette = _make_palette(all_colours)
        global_indices = (colours[:, None] == all_colours).argmax(axis=1).astype(np.uint8)
        return global_indices[indices], self._first_palette


def _choose_mp4_scale(longest_side: int) -> int:
    if longest_side <= 270:
        return 4
    return 2 if longest_side <= 1080 else 1


def _index_colours(frame: Frame) -> tuple[UInt32[np.ndarray, " N"], UInt32[np.ndarray, "H W"]]:
    """Return the distinct colours as 0xRRGGBB, and each pixel's index into them."""
    red, green, blue = frame.reshape(-1, 3).T.astype(np.uint32)
    pixels = red << 16 | green << 8 | blue
    # Frames consist mostly of long runs of one colour, so sort the runs instead of the pixels.
    run_starts = np.flatnonzero(np.r_[True, pixels[1:] != pixels[:-1]])
    run_lengths = np.diff(run_starts, append=len(pixels))
    colours, run_indices = np.unique(pixels[run_starts], return_inverse=True)
    return colours, run_indices.astype(np.uint32).repeat(run_lengths).reshape(frame.shape[:2])


def _make_palette(colours: UInt32[np.ndarray, " N"], alpha: int = 255) -> Palette:
    """Convert 0xRRGGBB colours to 256 rows of (alpha, red, green, blue), padded with black."""
    argb = np.pad(colours, (0, _PALETTE_SIZE - len(colours))) | np.uint32(alpha << 24)
    return argb.astype(">u4").view(np.uint8).reshape(_PALETTE_SIZE, 4)
