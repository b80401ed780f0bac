"""What to change. Each kind is a file, with a function from a `FindingContext` to its findings."""

import numpy as np
import pandas as pd

from memprof.analyses.dataframes import TEXT
from memprof.analyses.findings import (
    attention,
    gathered,
    held,
    kv_cache,
    leak,
    logits,
    no_grad,
    old_gradients,
    recast,
    upcast,
    view,
)
from memprof.analyses.findings.context import Finding, FindingContext
from memprof.errors import InputError
from memprof.inference import AllocationTable

# Memory goes to the first kind that explains it, so the more particular ones come first.
KINDS = {
    "kv_cache": kv_cache.find,
    "view": view.find,
    "gathered": gathered.find,
    "leak": leak.find,
    "no_grad": no_grad.find,
    "old_gradients": old_gradients.find,
    "recast": recast.find,
    "upcast": upcast.find,
    "attention": attention.find,
    "held": held.find,
    "logits": logits.find,
}
WITHOUT_TENSOR_IDS = ("kv_cache", "leak", "old_gradients")
_TEXTS = ("kind", "source", "holder", "message", "fix")


def find_all(table: AllocationTable, device: object) -> list[tuple[str, Finding]]:
    """Each with its kind."""
    context = FindingContext(table, device)
    unexplained = context.rows.bytes > 0
    found: list[tuple[str, Finding]] = []
    for kind in KINDS if table.run_index.has_flow else WITHOUT_TENSOR_IDS:
        for each in list(KINDS[kind](context, unexplained.copy())):
            if kind == "leak" or context.matters(each.bytes):
                found.append((kind, each))
                unexplained[each.rows] = False
    return found


def findings(table: AllocationTable, device: object = None) -> pd.DataFrame:
    if table.prediction is not None:
        raise InputError("Findings need a measurement. Ask the profile that was recorded.")
    dataframe = pd.DataFrame(
        [
            (
                kind,
                each.bytes,
                each.source,
                each.holder,
                each.message,
                f"{each.fix} {each.effect}".rstrip(),
            )
            for kind, each in find_all(table, device)
        ],
        columns=["kind", "bytes", "source", "holder", "message", "fix"],
    ).astype({"bytes": np.int64} | dict.fromkeys(_TEXTS, TEXT))
    return dataframe.sort_values("bytes", ascending=False, kind="stable", ignore_index=True)
