"""The form of both tables of `lanewise bench model`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from rich.table import Table

from lanewise.bench.harness import Row


def model_table(
    title: str,
    note: str,
    columns: Sequence[tuple[str, str, str]],
    results: Sequence[Row],
    case_of: Callable[[Row], str],
) -> Table:
    """A column is its heading, its key and its format. Each case has a section, with a line for each contender."""
    table = Table("Model", "", title=title, caption=note)
    for heading, _, _ in columns:
        table.add_column(heading, justify="right")
    for case, rows in itertools.groupby(results, case_of):
        table.add_section()
        for index, row in enumerate(rows):
            figures = ["" if row[key] is None else format(row[key], spec) for _, key, spec in columns]
            table.add_row("" if index else case, row["contender"], *figures)
    return table
