"""A few kinds of block, written as terminal text or as HTML. Users' names stay text in both."""

import html
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

# Control codes, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_TABLE = "display:inline-table;vertical-align:top;margin:4px 24px 8px 0;table-layout:auto"
_CELL = "padding:1px 12px 1px 0;border:0;background:none;text-align:"


@dataclass(frozen=True)
class Paragraph:
    lead: str  # shown in bold
    text: str = ""
    is_code: bool = False


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    align: str  # "l" or "r" for each column


Block = Paragraph | Table


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shortened(text: str, width: int) -> str:
    """Names differ at their ends, so the front goes."""
    return text if len(text) <= width else "…" + text[1 - width :]


def write(blocks: Sequence[Block], console: Console) -> None:
    previous = None
    for block in blocks:
        if isinstance(previous, Table) or (
            previous and isinstance(block, Table) and any(block.header)
        ):
            console.print()
        if isinstance(block, Paragraph):
            gap = "   " if block.is_code else " " if block.lead and block.text else ""
            line = Text.assemble((printable(block.lead), "bold"), gap, printable(block.text))
            console.print(line, soft_wrap=True)
        else:
            console.print(_rich_table(block))
        previous = block


def as_text(blocks: Sequence[Block]) -> str:
    sink = io.StringIO()
    write(blocks, Console(file=sink, width=120, color_system=None, force_jupyter=False))
    return "\n".join(line.rstrip() for line in sink.getvalue().splitlines())


def as_html(blocks: Sequence[Block]) -> str:
    parts = [_html_table(b) if isinstance(b, Table) else _html_paragraph(b) for b in blocks]
    # These classes keep MathJax away from dollar signs in names.
    return f'<div class="memprof tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _rich_table(table: Table) -> RichTable:
    drawn = RichTable(box=None, show_header=any(table.header), pad_edge=False)
    for title, side in zip(table.header, table.align, strict=True):
        justify: Literal["left", "right"] = "right" if side == "r" else "left"
        drawn.add_column(
            Text(printable(title)), justify=justify, overflow="fold", no_wrap=side == "r"
        )
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    return drawn


def _escaped(text: str) -> str:
    # JupyterLab looks for maths in text nodes, and a pair of dollars must not share one.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def _html_paragraph(block: Paragraph) -> str:
    if block.is_code:
        return f'<code style="display:block;margin-left:20px">{_escaped(block.text)}</code>'
    return f'<p style="margin:6px 0"><b>{_escaped(block.lead)}</b> {_escaped(block.text)}</p>'


def _html_table(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        styles = (
            f"{_CELL}{'right;white-space:nowrap' if s == 'r' else 'left'}" for s in table.align
        )
        pairs = zip(styles, cells, strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="{s}">{_escaped(c)}</{tag}>' for s, c in pairs)
            + "</tr>"
        )

    head = line("th", table.header) if any(table.header) else ""
    body = "".join(line("td", row) for row in table.rows)
    return f'<table style="{_TABLE}">{head}{body}</table>'
