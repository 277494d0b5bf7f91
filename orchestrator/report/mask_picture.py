"""A picture of a mask's blocks."""

import io

import numpy as np
from PIL import Image, ImageOps

from orchestrator.masks.mask import Mask

_SIDE = 512


def mask_png(mask: Mask) -> bytes:
    """Kept blocks are dark. A pixel that stands for many blocks, or heads, shows their share."""
    heads, rows, columns = mask.blocks.shape
    shades = mask.blocks.sum(axis=0, dtype=np.float32) * (255 / heads)
    image = Image.fromarray(shades.astype(np.uint8))
    height, width = rows * mask.block[0], columns * mask.block[1]
    size = [max(1, round(_SIDE * side / max(width, height))) for side in (width, height)]
    image = image.resize((size[0], size[1]), Image.Resampling.BOX)
    content = io.BytesIO()
    ImageOps.colorize(image, "#f0f2f5", "#1f4e8c").save(content, "PNG")
    return content.getvalue()
