"""`lanewise layout`: a layout's picture, in the terminal or as SVG."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from lanewise.cli.common import fail
from lanewise.layout import Layout, LayoutError
from lanewise.layout.pictures import Picture, picture
from lanewise.layout.svg import to_svg


def _print(drawing: Picture, console: Console) -> None:
    margin = len(str(len(drawing.cells) - 1)) + 1
    width = drawing.characters + 1
    visible_columns = max((console.width - margin) // width, 1)
    drawing = drawing.cropped(len(drawing.cells), visible_columns)
    headings = "".join(f"{column:>{width}}" for column in range(len(drawing.cells[0])))
    lines = [Text(drawing.title, "bold"), Text(" " * margin + headings, "dim")]
    for number, row in enumerate(drawing.cells):
        for part in range(len(row[0].lines)):
            label = number if part == 0 else ""
            line = Text.assemble((f"{label:>{margin - 1}} ", "dim"))
            for cell in row:
                style = f"#000000 on {cell.colour}" if cell.colour else None
                line.append(f"{cell.lines[part]:>{width}}", style)
            lines.append(line)
    lines += [Text(note, "dim") for note in drawing.notes]
    console.print(*lines, sep="\n", soft_wrap=True)


def layout(
    text: Annotated[str, typer.Argument(metavar="LAYOUT", help='In quotes, as in "(4,8):(8,1)".')],
    bits: Annotated[
        int | None, typer.Option(min=1, max=128, help="The width of an element, to colour offsets by bank.")
    ] = None,
    svg: Annotated[Path | None, typer.Option(dir_okay=False, help="Also write the picture to this file.")] = None,
) -> None:
    """Draw a layout: its offsets, their banks, or the thread that holds each element."""
    try:
        drawing = picture(Layout.parse(text), bits)
        if svg is not None:
            svg.write_text(to_svg(drawing), encoding="utf-8")
    except (LayoutError, OSError) as error:
        fail(error)
    _print(drawing, Console())
