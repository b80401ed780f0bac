"""The small tables and phrases that several views share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pandas as pd

from memprof.units import format_size
from memprof.views.document import Paragraph, Part, Table, shortened

_SIZE_COLUMNS = ("bytes", "before", "after", "change", "bytes_per_step")
_SIGNED_COLUMNS = ("change", "excess_bytes")
NAME_WIDTH = 58


def note_parts(sentences: Sequence[str]) -> list[Part]:
    return [Paragraph("Note:", sentence) for sentence in sentences]


def shares(title: str, sizes: pd.Series[int], whole: int, partial: Sequence[str] = ()) -> Table:
    """Returns a table of sizes and their percentages of `whole`. `partial` names lower bounds."""
    rows = [
        (
            shortened(str(name).replace("_*", ""), NAME_WIDTH),
            "at least " * (name in partial) + format_size(size),
            f"{size / max(whole, 1):.0%}",
        )
        for name, size in sizes.items()
    ]
    return Table((title, "size", "share"), rows, "lrr")


def dataframe_table(table: pd.DataFrame) -> Table:
    names = [str(name) for name in table.columns]
    is_size = [name in _SIZE_COLUMNS or name.endswith("_bytes") for name in names]

    def cell(value: Any, name: str, sized: bool) -> str:
        if pd.isna(value):
            return ""
        return format_size(value, signed=name in _SIGNED_COLUMNS) if sized else str(value)

    rows = [list(map(cell, row, names, is_size)) for row in table.itertuples(index=False)]
    header = [name.removesuffix("_bytes").replace("_", " ") for name in names]
    return Table(header, rows, "".join("r" if sized else "l" for sized in is_size))


def describe_location(op: str | None, module: str | None, source: str | None) -> str:
    return " ".join(filter(None, [op, module and f"in {module}", source and f"at {source}"]))
