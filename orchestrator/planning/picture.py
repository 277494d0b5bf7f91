"""A picture of a plan, on each of its problem's masks."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from orchestrator.ops.base import AXES, Problem
from orchestrator.planning.planners import Plan
from orchestrator.planning.projections import Projection

_SIDE = 512
_MARGIN = 12
_LINE = 20
_BACKGROUND, _UNPLANNED = (240, 242, 245), (150, 155, 165)


def plan_png(problem: Problem, plan: Plan) -> bytes:
    """Each box or tile has a colour, which is pale where it covers blocks that the mask drops."""
    panels = {}
    for role, projection in plan.projections.items():
        rows, columns = (problem.sizes[axis] for axis in AXES[role])
        longest = max(problem.sizes[axis] for role in plan.projections for axis in AXES[role])
        size = [max(_SIDE // 8, round(_SIDE * side / longest)) for side in (rows, columns)]
        panels[f"{role} {rows} x {columns}"] = _panel(projection, *size)
    panels |= {caption: _panel(part, _SIDE, _SIDE) for caption, part in plan.parts.items()}
    unit = "boxes" if "boxes" in plan.stats else "tiles"
    count, padding = plan.stats[unit], plan.stats["padding"]
    title = f"{plan.name}: {unit} {count:,.0f}, padding {padding:.0%} (pale)"
    if merged := plan.stats.get("merged_rows"):
        title += f", {merged:,.0f} rows merged"
    if problem.layouts > 1:
        title += f", layout 0 of {problem.layouts} shown"
    widths = [max(panel.width, 150) + _MARGIN for panel in panels.values()]
    top = _MARGIN + 2 * _LINE
    height = top + max(panel.height for panel in panels.values()) + _MARGIN
    image = Image.new("RGB", (max(sum(widths), _SIDE) + _MARGIN, height), "white")
    draw, font, left = ImageDraw.Draw(image), ImageFont.load_default(14), _MARGIN
    draw.text((_MARGIN, _MARGIN), title, "black", font)
    for (caption, panel), width in zip(panels.items(), widths, strict=True):
        draw.text((left, _MARGIN + _LINE), caption, "gray", font)
        image.paste(panel, (left, top))
        left += width
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=3)
    return content.getvalue()


def _panel(projection: Projection, height: int, width: int) -> Image.Image:
    hues = (projection.labels * 0.618034 % 1 * 255).astype(np.uint8)
    shades = (np.where(projection.kept, *pair).astype(np.uint8) for pair in ((190, 55), (190, 250)))
    bands = [Image.fromarray(np.ascontiguousarray(band)) for band in (hues, *shades)]
    colours = np.array(Image.merge("HSV", bands).convert("RGB"))
    colours[projection.labels < 0] = _BACKGROUND
    colours[(projection.labels < 0) & projection.kept] = _UNPLANNED
    rows, columns = projection.labels.shape
    cells = np.ix_(np.arange(height) * rows // height, np.arange(width) * columns // width)
    pixels, labels = colours[cells], projection.labels[cells]
    if min(height / rows, width / columns) >= 4:
        pixels[1:][labels[1:] != labels[:-1]] = 60
        pixels[:, 1:][labels[:, 1:] != labels[:, :-1]] = 60
    return Image.fromarray(pixels)
