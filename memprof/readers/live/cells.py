"""Names the frames of a notebook after their cells, as in `In[3]:2`.

IPython runs a cell from a temporary file, without its leading blank lines and cell magics. `%time`
and `%timeit` compile code under one name for all cells. Lines are counted as the editor shows them.
"""

import ast
import linecache
import os
import sys
from collections.abc import Iterable
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

from memprof.readers.live.installed import is_timed
from memprof.trace import NONE


class CellLine(NamedTuple):
    cell: int
    line: int
    offset: int  # the lines of the cell above the code that IPython compiled


def ipython_shell() -> Any:
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def cell_file(file: str) -> str | None:
    """Returns IPython's own name for a cell's file, or None for any other file. The profiler cuts
    a folder of `sys.path` off, which the temporary folder is for a notebook that runs there."""
    if (shell := ipython_shell()) is None:
        return None
    paths = [file, *(os.path.join(os.path.abspath(str(folder)), file) for folder in sys.path)]
    return next(filter(shell.compile.format_code_name, paths), None)


def cell_lines(frames: Iterable[tuple[int, str, int, str]]) -> list[CellLine | None]:
    """Returns the place in a notebook of each frame, which is given as its parent's position, its
    file, its line and its function. Parents come first."""
    history = getattr(getattr(ipython_shell(), "history_manager", None), "input_hist_raw", [])
    locate = cache(lambda file: _locate(file, history))
    defining = cache(lambda function, line: _defining_cell(function, line, history))
    found: list[CellLine | None] = []
    innermost: dict[int, CellLine | None] = {NONE: None}
    for parent, file, line, function in frames:
        place, above = locate(file), innermost[parent]
        if is_timed(file):
            place = defining(function, line) or (above and _timed_in(above, history))
        found.append(place and CellLine(place[0], line + place[1], place[1]))
        innermost[len(found) - 1] = found[-1] or above
    return found


def cell_source(file: str) -> tuple[str, str] | None:
    """Returns the name of the cell that ran from `file`, and its code on the editor's lines."""
    history = getattr(getattr(ipython_shell(), "history_manager", None), "input_hist_raw", [])
    if (place := _locate(file, history)) is None:
        return None
    return f"In[{place[0]}]", "\n" * place[1] + "".join(linecache.getlines(cell_file(file) or file))


def _locate(file: str, history: list[str]) -> tuple[int, int] | None:
    """Returns the number of the cell that ran from `file`, and its offset."""
    if (path := cell_file(file)) is None:
        return None
    number = "".join(filter(str.isdecimal, ipython_shell().compile.format_code_name(path)[1]))
    if not number:
        return None
    source = "".join(linecache.getlines(path))
    padding = len(source) - len(source.lstrip("\n"))
    # Code that a magic such as %%capture runs gets the number of the next cell.
    for cell in (int(number), int(number) - 1):
        lines = history[cell].splitlines(keepends=True) if 0 < cell < len(history) else []
        for offset in range(_header_length(lines), -1, -1) if lines else ():
            code = ipython_shell().input_transformer_manager.transform_cell("".join(lines[offset:]))
            if code.strip() == source.strip():
                return cell, max(offset - padding, 0)
    return int(number), 0


def _header_length(lines: list[str]) -> int:
    return len(list(takewhile(lambda line: line.isspace() or line.startswith("%%"), lines)))


def _timed_in(caller: CellLine, history: list[str]) -> tuple[int, int]:
    """Returns the cell and the offset of timed code, given the frame that called the magic."""
    lines = history[caller.cell].splitlines(keepends=True) if caller.cell < len(history) else []
    header = _header_length(lines)
    if any(line.startswith("%%time") for line in lines[:header]):
        return caller.cell, header
    is_magic = "%time" in "".join(lines[caller.line - 1 : caller.line])
    return caller.cell, caller.line - 1 if is_magic else caller.offset


def _defining_cell(function: str, line: int, history: list[str]) -> tuple[int, int] | None:
    """Returns the latest `%%time` cell with a function of this name around `line`, and its
    offset."""
    for cell in reversed(range(len(history))):
        if not history[cell].lstrip().startswith("%%time") or function not in history[cell]:
            continue
        lines = history[cell].splitlines(keepends=True)
        offset = _header_length(lines)
        try:
            tree = ast.parse(
                ipython_shell().input_transformer_manager.transform_cell("".join(lines[offset:]))
            )
        except SyntaxError:  # so the cell never ran
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == function:
                first = min(each.lineno for each in (node, *node.decorator_list))
                if first <= line <= (node.end_lineno or line):
                    return cell, offset
    return None
