"""The layout of a preview's rows in one picture, and its PNG file."""

import io
import os
from pathlib import Path

from PIL import Image, ImageDraw, PngImagePlugin

from ...errors import CacheError
from .rows import Row

CELL = 128
GAP = 4
LEFT, TOP = 64, 20
_SIGNATURE = "Software", "cachedata preview"


def draw_grid(rows: list[Row]) -> Image.Image:
    columns = list(zip(*([row.cached, *row.draws] for row in rows), strict=True))
    widths = [max(1, *map(len, column)) * (CELL + GAP) + 2 * GAP for column in columns]
    grid = Image.new("RGB", (LEFT + sum(widths), TOP + len(rows) * (CELL + GAP)), "white")
    pen, left = ImageDraw.Draw(grid), LEFT
    for number, row in enumerate(rows):
        pen.text((GAP, TOP + number * (CELL + GAP) + CELL // 2), f"#{row.index}", "black")
    for draw, (column, width) in enumerate(zip(columns, widths, strict=True)):
        pen.text((left, GAP), f"draw {draw}" if draw else "cached" if any(column) else "not cached", "black")
        for number, pictures in enumerate(column):
            for slot, picture in enumerate(pictures):
                grid.paste(_fitted(picture), (left + slot * (CELL + GAP), TOP + number * (CELL + GAP)))
        left += width
    return grid


def _fitted(picture: Image.Image) -> Image.Image:
    scale = CELL / max(picture.size)
    size = max(1, round(picture.width * scale)), max(1, round(picture.height * scale))
    return picture.resize(size, Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR)


def check_target(path: Path) -> None:
    """Raise CacheError unless the file is new, or an earlier preview."""
    if path.suffix.lower() != ".png":
        raise CacheError(f"A preview is a PNG file. Name it {path.stem or 'grid'}.png, and not {path.name}.")
    if not path.parent.is_dir():
        raise CacheError(f"There is no folder {path.parent}. Make it, or pass another file to -o.")
    if os.path.lexists(path) and not _is_preview(path):
        fix = "Remove it, or pass another file to -o."
        raise CacheError(f"{path} exists, and is not an earlier preview. {fix}")


def _is_preview(path: Path) -> bool:
    try:
        with Image.open(path) as picture:
            return _SIGNATURE in picture.info.items()
    except OSError:
        return False


def save(grid: Image.Image, path: Path) -> None:
    notes, data = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text(*_SIGNATURE)
    grid.save(data, "PNG", pnginfo=notes)
    check_target(path)
    path.write_bytes(data.getvalue())
