"""A picture of a mask's blocks."""

import io

import numpy as np
from PIL import Image

from orchestrator.masks.mask import Mask

_SIDE = 512
# With a palette the picture takes a tenth of the time that it takes in RGB.
_PALETTE = np.linspace((0xF0, 0xF2, 0xF5), (0x1F, 0x4E, 0x8C), 256).round().astype(np.uint8)


def mask_png(mask: Mask) -> bytes:
    """Kept blocks are dark. A pixel that stands for many blocks, or layouts, shows their share."""
    layouts, rows, columns = mask.blocks.shape
    shades = mask.blocks.sum(axis=0, dtype=np.float32) * (255 / layouts)
    image = Image.fromarray(shades.astype(np.uint8))
    height, width = rows * mask.block[0], columns * mask.block[1]
    size = [max(1, round(_SIDE * side / max(width, height))) for side in (width, height)]
    grows = size[0] >= columns and size[1] >= rows  # The two then agree, and this one is faster.
    how = Image.Resampling.NEAREST if grows else Image.Resampling.BOX
    image = image.resize((size[0], size[1]), how)
    content = io.BytesIO()
    image.putpalette(_PALETTE.tobytes())
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()
