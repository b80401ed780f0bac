"""Turns on the cache in which autocast keeps its casts of the weights."""

import ast
from functools import partial

import numpy as np

from memprof.analyses.findings.context import Finding
from memprof.analyses.findings.script_edits import ScriptEdit
from memprof.graph.phases import OPTIMIZER
from memprof.predict.changes import cached_casts as cached
from memprof.predict.patch.keywords import calls_of, only
from memprof.predict.patch.script import Placed, Script
from memprof.predict.patch.source import CannotEdit, SourceFile


def cache_casts(script: Script, finding: Finding, edit: ScriptEdit) -> Placed:
    file, call = _autocast_call(script, finding, edit)
    assert finding.release
    device = script.context.strings.find(script.context.peak.device)
    return Placed(
        file.set_keyword(call, "cache_enabled", "True"),
        f"{file.place(call)}: `cache_enabled=True` (gradients are then summed in autocast's "
        "dtype, so rounding differs)",
        partial(cached.cache_casts, fix=finding.release, device=device),
    )


def _autocast_call(
    script: Script, finding: Finding, edit: ScriptEdit
) -> tuple[SourceFile, ast.Call]:
    """The cache lasts for one block. So that block must hold all the casts of a forward pass, and
    no update of the weights."""
    context, calls = script.context, calls_of(script, "autocast")
    running = list(script.enclosing(edit.frame))
    blocks = [
        (at, file, call)
        for at, (_, statement, _) in enumerate(running)
        for file, call in calls
        if isinstance(statement, ast.With) and call in [e.context_expr for e in statement.items]
    ]
    file, call = only([(file, call) for _, file, call in blocks], "autocast")
    (_, block, _), *outer = running[blocks[0][0] :]
    place, ops = file.place(call), script.ops_in(file, [block])
    if not any(each.arg == "cache_enabled" for each in call.keywords):
        raise CannotEdit(f"the cache is already on at {place}, so that block must be moved")
    changes_weights = context.run.usage.written_by(ops) & context.is_weight
    if changes_weights.any() or (ops & (context.run.phases.of_op == OPTIMIZER)).any():
        raise CannotEdit(f"the weights change inside the block at {place}")
    if script.words & {"make_graphed_callables", "CUDAGraph"}:
        raise CannotEdit("CUDA graphs need the cache to be off")
    if (ops & context.reads_weight & ~context.run.autograd.makes_node & ~script.in_backward).any():
        raise CannotEdit(f"the block at {place} also uses weights without gradients")
    loop = next(((f, e) for f, e, _ in outer if isinstance(e, ast.For | ast.While)), None)
    is_per_cast = loop and not (script.ops_in(loop[0], [loop[1]]) & script.in_backward).any()
    parents = context.first_frame[context.trace.frames.parent]
    entries = {
        int(parents[entered])
        for each in np.unique(context.rows.frame[finding.rows]).tolist()
        for _, statement, entered in script.enclosing(each)
        if statement is block
    }
    if is_per_cast or len(entries) > 1 or not ops[context.rows.maker[finding.rows]].all():
        raise CannotEdit(f"the block at {place} does not hold the whole forward pass")
    return file, call
