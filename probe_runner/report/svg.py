"""Turns a matplotlib figure into SVG that holds text as text, not as outlines of letters.

matplotlib offers that only through its global rcParams, which belong to the user's script when the
Python API is used. Its own fonts would also warn about every CJK character, and measuring text
with them takes most of a chart's time.
"""

import io
from typing import Any

from matplotlib.backends.backend_svg import RendererSVG
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.text import Text
from rich.cells import cell_len

DPI = 72  # One unit of the figure is then one unit of the SVG.

_ANCHORS = {"left": "start", "center": "middle", "right": "end"}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))


def text_width(text: str, size: float) -> float:
    """An estimate of the text's width in the widest of the common sans-serif fonts."""
    narrow = sum(map(text.count, " .,:;'|()[]fijlrt"))
    wide = sum(character.isupper() or character in "mw=+<>@%" for character in text)
    return size * (0.63 * cell_len(text) - 0.28 * narrow + 0.2 * wide)


def to_svg(figure: Figure) -> str:
    """An `<svg>` element for a page."""
    for text in figure.findobj(Text):
        text.set(parse_math=False, usetex=False)
    width, height = figure.bbox.size
    output = io.StringIO()
    renderer = _Renderer(width, height, output, metadata=_NO_METADATA)
    figure.draw(renderer)
    renderer.finalize()
    content = output.getvalue().partition("<svg")[2].partition(">")[2]
    size = f'viewBox="0 0 {width:.0f} {height:.0f}" width="{width:.0f}" height="{height:.0f}"'
    return f'<svg {size} font-family="system-ui, Helvetica, Arial, sans-serif">{content}'


def standalone(svg: str) -> str:
    """Turn a page's `<svg>` element into the text of an SVG file, with a white background."""
    spaces = 'xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink"'
    attributes, _, content = svg.removeprefix("<svg").partition(">")
    return f'<svg {spaces}{attributes}><rect width="100%" height="100%" fill="white"/>{content}'


class _Renderer(RendererSVG):
    def get_text_width_height_descent(
        self, s: str, prop: Any, ismath: Any
    ) -> tuple[float, float, float]:
        size = prop.get_size_in_points()
        return text_width(s, size), size, 0.22 * size

    def draw_text(
        self,
        gc: Any,
        x: float,
        y: float,
        s: str,
        prop: Any,
        angle: float,
        ismath: Any = False,
        mtext: Any = None,
    ) -> None:
        # The width is only an estimate, so the text is anchored at the side that it is aligned to.
        side, size = mtext.get_horizontalalignment(), prop.get_size_in_points()
        x += text_width(s, size) * {"left": 0, "center": 0.5, "right": 1}[side]
        attributes = {
            "x": f"{x:.1f}",
            "y": f"{y:.1f}",
            "text-anchor": _ANCHORS[side],
            "style": f"font-size: {size:g}px; fill: {to_hex(gc.get_rgb())}",
        }
        self.writer.element("text", s, attrib=attributes)

    def open_group(self, s: str, gid: str | None = None) -> None:
        """Groups are left out: their ids would repeat from chart to chart in one page."""

    def close_group(self, s: str) -> None:
        pass
