"""A drawing of lines, dots, text and pixels, written as SVG. Text stays text."""

import base64
import struct
import zlib
from html import escape

import numpy as np
from rich.cells import cell_len

FONT = 12

_ANCHORS = {"left": "start", "center": "middle", "right": "end"}
_DASHES = {"solid": "none", "dashed": "6 3", "dotted": "2 3"}
_CROSS = "m-3.5 -3.5l7 7m0 -7l-7 7"


def text_width(text: str) -> float:
    """An estimate of the text's width in the widest of the common sans-serif fonts."""
    narrow = sum(map(text.count, " .,:;'|()[]fijlrt"))
    wide = sum(character.isupper() or character in "mw=+<>@%" for character in text)
    return FONT * (0.63 * cell_len(text) - 0.28 * narrow + 0.2 * wide)


class Canvas:
    """Places are in pixels from the top left. A point that holds a NaN is left out."""

    def __init__(self, width: float, height: float) -> None:
        self._width, self._height = width, height
        self._elements: list[str] = []

    def text(self, x: float, y: float, text: str, side: str, color: str) -> None:
        """`y` is the middle of the line, and `x` its left end, its center or its right end."""
        if not text:
            return
        self._elements.append(
            f'<text x="{x:.1f}" y="{y + 0.35 * FONT:.1f}" text-anchor="{_ANCHORS[side]}" '
            f'style="fill: {color}">{escape(text)}</text>'
        )

    def line(self, points: np.ndarray, color: str, width: float, dash: str) -> None:
        drawn = ~np.isnan(points).any(axis=1)
        moves = np.where(np.append(False, drawn[:-1]), "L", "M")[drawn]
        steps = [f"{to}{x:.1f} {y:.1f}" for to, (x, y) in zip(moves, points[drawn], strict=True)]
        self._path(steps, color, width, f"stroke-dasharray: {_DASHES[dash]}")

    def marks(self, points: np.ndarray, color: str, cross: bool = False) -> None:
        shape, width = (_CROSS, 1.6) if cross else ("h0", 5)
        steps = [f"M{x:.1f} {y:.1f}{shape}" for x, y in points[~np.isnan(points).any(axis=1)]]
        self._path(steps, color, width, "stroke-linecap: round")

    def _path(self, steps: list[str], color: str, width: float, style: str) -> None:
        if steps:
            style = f"stroke: {color}; stroke-width: {width}; stroke-linejoin: round; {style}"
            self._elements.append(f'<path d="{"".join(steps)}" fill="none" style="{style}"/>')

    def image(self, pixels: np.ndarray, x: float, y: float, width: float, height: float) -> None:
        """Stretch rows of RGBA bytes over a box."""
        self._elements.append(
            f'<image x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" '
            'preserveAspectRatio="none" style="image-rendering: pixelated" '
            f'href="data:image/png;base64,{base64.b64encode(_png(pixels)).decode()}"/>'
        )

    def to_svg(self) -> str:
        """An `<svg>` element for a page."""
        width, height = f"{self._width:.0f}", f"{self._height:.0f}"
        return (
            f'<svg viewBox="0 0 {width} {height}" width="{width}" height="{height}" '
            f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="{FONT}">'
            f"{''.join(self._elements)}</svg>"
        )


def standalone(svg: str) -> str:
    """Turn a page's `<svg>` element into the text of an SVG file, with a white background."""
    attributes, _, content = svg.removeprefix("<svg").partition(">")
    background = '<rect width="100%" height="100%" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg"{attributes}>{background}{content}'


def _png(pixels: np.ndarray) -> bytes:
    height, width, _ = pixels.shape
    rows = b"".join(b"\0" + row.astype(np.uint8).tobytes() for row in pixels)  # 0: no filter.
    header = struct.pack(">2I5B", width, height, 8, 6, 0, 0, 0)  # 8 bits for each of R, G, B and A.
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
