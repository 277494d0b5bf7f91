"""A picture of a mask's blocks."""

import io

import numpy as np
from PIL import Image

from orchestrator.masks.entries import EntryMask
from orchestrator.masks.mask import Mask

_SIDE = 512
# With a palette the picture takes a tenth of the time that it takes in RGB.
_PALETTE = np.linspace((0xF0, 0xF2, 0xF5), (0x1F, 0x4E, 0x8C), 256).round().astype(np.uint8)


def mask_png(mask: Mask) -> bytes:
    """Kept blocks are dark. A pixel that stands for many blocks, or layouts, shows their share."""
    shares = _of_entries(mask) if isinstance(mask, EntryMask) else _of_blocks(mask)
    image, (rows, columns) = Image.fromarray((shares * 255).astype(np.uint8)), shares.shape
    height, width = (side + -side % step for side, step in zip(mask.shape, mask.block, strict=True))
    size = [max(1, round(_SIDE * side / max(width, height))) for side in (width, height)]
    grows = size[0] >= columns and size[1] >= rows  # The two then agree, and this one is faster.
    how = Image.Resampling.NEAREST if grows else Image.Resampling.BOX
    image = image.resize((size[0], size[1]), how)
    content = io.BytesIO()
    image.putpalette(_PALETTE.tobytes())
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()


def _of_blocks(mask: Mask) -> np.ndarray:
    shares: np.ndarray = mask.blocks.mean(axis=0, dtype=np.float32)
    return shares


def _of_entries(mask: EntryMask) -> np.ndarray:
    """Shares would all be near 0, so the fullest pixel is dark, on a logarithmic scale."""
    rows, columns = (min(side, _SIDE) for side in mask.shape)
    down = mask.entry_rows().astype(np.int64) * rows // mask.shape[0]
    pixels = down * columns + mask.columns.astype(np.int64) * columns // mask.shape[1]
    counts = np.log1p(np.bincount(pixels, minlength=rows * columns).reshape(rows, columns))
    shares: np.ndarray = counts / (counts.max() or 1)
    return shares
