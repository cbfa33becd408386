"""Image operations: tiling, enlargement and captions."""

import math

import numpy as np
from jaxtyping import Shaped, UInt8

type Frame = UInt8[np.ndarray, "H W 3"]

_MIN_FONT_SIZE = 6


def check_frame(frame: Frame) -> None:
    """Raise `ValueError` unless `frame` is a non-empty uint8 RGB image."""
    if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or not frame.size:
        raise ValueError(f"frame must be uint8 of shape (H, W, 3), got {frame.dtype} {frame.shape}")


def tile_images(
    images: Shaped[np.ndarray, "N H W *C"],
    *,
    columns: int | None = None,
    gap: int = 1,
    fill: float = 0,
) -> Shaped[np.ndarray, "_ _ *C"]:
    """Arrange images in a grid, in row-major order.

    Args:
        images: The images, with or without a channel axis.
        columns: Defaults to the number that maximises the images' size on a 3:2 display.
        gap: The number of pixels between adjacent images.
        fill: The value of the gaps and of the unused cells.
    """
    count, height, width, *channels = images.shape
    cell_height = height + gap
    cell_width = width + gap

    def compute_display_size(columns: int) -> int:
        """Return a value proportional to the smallest 3:2 display that contains the grid."""
        return max(2 * columns * cell_width, 3 * math.ceil(count / columns) * cell_height)

    columns = columns or min(range(1, count + 1), key=compute_display_size)
    rows = math.ceil(count / columns)
    grid_shape = (rows * cell_height - gap, columns * cell_width - gap, *channels)
    grid = np.full(grid_shape, fill, images.dtype)
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        top = row * cell_height
        left = column * cell_width
        grid[top : top + height, left : left + width] = image
    return grid


def enlarge_image(frame: Frame, factor: int) -> Frame:
    """Upscale by an integer factor, with nearest-neighbour interpolation."""
    return frame.repeat(factor, 1).repeat(factor, 0)


def render_caption(text: str, width: int) -> Frame:
    """Render centred white text on black, shrinking the font until the text fits in `width`.

    The height depends only on `width`. There is no anti-aliasing, which would fill a GIF's palette.
    """
    from PIL import Image, ImageDraw, ImageFont

    max_font_size = max(12, width // 40)
    height = max_font_size * 3 // 2
    # Pillow underestimates the width of aliased text, so detect overflow in margins instead.
    margin = height
    for font_size in range(max_font_size, _MIN_FONT_SIZE - 1, -1):
        image = Image.new("RGB", (width + 2 * margin, height))
        canvas = ImageDraw.Draw(image)
        canvas.fontmode = "1"
        centre = (image.width // 2, height // 2)
        canvas.text(centre, text, fill="white", font=ImageFont.load_default(font_size), anchor="mm")
        pixels = np.asarray(image)
        overflows = pixels[:, : margin + 1].any() or pixels[:, -margin - 1 :].any()
        if not overflows:
            break
    return pixels[:, margin:-margin]
