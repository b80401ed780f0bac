"""The recorded facts of a run, as immutable columns."""

from memprof.trace.columns import BEFORE, NEVER, NONE, Ints, Mask, Strings, Table, pick
from memprof.trace.model import Edit, Evidence, Trace
from memprof.trace.names import Category, Phase, TensorKey
from memprof.trace.tables import (
    Allocations,
    Blocks,
    Calls,
    Frames,
    Ooms,
    Ops,
    Origin,
    RecordScope,
    Roles,
    Spans,
    Totals,
    Uses,
    Witness,
)

__all__ = [
    "BEFORE",
    "NEVER",
    "NONE",
    "Allocations",
    "Blocks",
    "Calls",
    "Category",
    "Edit",
    "Evidence",
    "Frames",
    "Ints",
    "Mask",
    "Ooms",
    "Ops",
    "Origin",
    "Phase",
    "RecordScope",
    "Roles",
    "Spans",
    "Strings",
    "Table",
    "TensorKey",
    "Totals",
    "Trace",
    "Uses",
    "Witness",
    "pick",
]
