"""Pictures as SVG."""

from __future__ import annotations

import html
import textwrap

from lanewise.layout.core import Layout
from lanewise.layout.errors import LayoutError
from lanewise.layout.pictures import Picture, picture
from lanewise.layout.swizzles import Swizzled

FONTS = "Menlo, Consolas, 'DejaVu Sans Mono', monospace"

# Sizes in pixels.
FONT_SIZE = 11
CHARACTER = 7
LINE = 13
PADDING = 8
MARGIN = 12

INK = "#1a1a1a"
FAINT = "#666666"


def to_svg(drawing: Picture) -> str:
    rows = len(drawing.cells)
    columns = len(drawing.cells[0])
    width = CHARACTER * max(drawing.characters, 2) + PADDING
    height = LINE * len(drawing.cells[0][0].lines) + PADDING
    left = MARGIN + CHARACTER * len(str(rows - 1)) + PADDING
    room = max((left + columns * width - MARGIN) // CHARACTER, 64)
    title = textwrap.wrap(drawing.title, room)
    notes = [line for note in drawing.notes for line in textwrap.wrap(note, room)]
    top = MARGIN + LINE * (len(title) + 1) + 2 * PADDING
    bottom = top + rows * height + PADDING

    parts = [_text(MARGIN, MARGIN + LINE * i, line, ' font-weight="bold"') for i, line in enumerate(title)]
    parts += [_text(MARGIN, bottom + LINE * i, line, f' fill="{FAINT}"') for i, line in enumerate(notes)]
    parts.append(f'<g text-anchor="middle" fill="{FAINT}">')
    parts += [_text(left + j * width + width // 2, top - LINE - 2, str(j)) for j in range(columns)]
    parts += [_text((MARGIN + left) // 2 - 2, top + i * height + (height - LINE) // 2, str(i)) for i in range(rows)]
    parts.append('</g><g text-anchor="middle">')
    for i, row in enumerate(drawing.cells):
        for j, cell in enumerate(row):
            x = left + j * width
            y = top + i * height
            box = f'<rect x="{x}" y="{y}" width="{width - 1}" height="{height - 1}" fill="{cell.colour or "#f2f2f2"}"/>'
            lines = (_text(x + width // 2, y + PADDING // 2 + LINE * k, line) for k, line in enumerate(cell.lines))
            parts.append(box + "".join(lines))

    whole_width = max(left + columns * width, MARGIN + CHARACTER * max(map(len, title + notes))) + MARGIN
    whole_height = bottom + LINE * len(notes) + MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{whole_width}" height="{whole_height}" '
        f'viewBox="0 0 {whole_width} {whole_height}" font-family="{FONTS}" font-size="{FONT_SIZE}" fill="{INK}">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</g></svg>\n"])


def _text(x: int, top: int, text: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{top + FONT_SIZE - 1}"{attributes}>{html.escape(text)}</text>'


def for_notebook(layout: Layout | Swizzled) -> str | None:
    """None, which makes Jupyter print the text, if there is no picture."""
    try:
        return to_svg(picture(layout))
    except LayoutError:
        return None
