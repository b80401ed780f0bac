"""What a user can do to a profile. Edits are saved beside the facts, and replayed on loading."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from memprof.analyses.windows import window
from memprof.inference import AllocationTable
from memprof.predict import Change, predict
from memprof.trace import Edit


def apply_edits(table: AllocationTable, edits: Sequence[Edit]) -> AllocationTable:
    """A prediction needs the whole run with memprof's own labels, so it goes first."""
    changes = [Change.of(**arguments) for kind, arguments in edits if kind == "what_if"]
    if changes:
        table = predict(table, Change.combine(changes))
    for kind, arguments in edits:
        if kind != "what_if":
            edit: Any = {"relabel": relabel, "window": window}[kind]
            table = edit(table, **arguments)
    return replace(table, is_edited=True) if edits else table


def relabel(table: AllocationTable, ids: list[int], label: str) -> AllocationTable:
    rows, code = table.rows, table.strings.code
    chosen = np.isin(rows.id, ids)
    rows = rows.replace(
        category=np.where(chosen, code(label), rows.category),
        reason=np.where(chosen, code("labelled by the user"), rows.reason),
    )
    return replace(table, rows=rows)
