"""Estimates how long each tensor would live if autograd had not saved it."""

from collections.abc import Iterable

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.analyses.findings.recast import cached_casts
from memprof.graph.phases import FORWARD
from memprof.inference import AllocationTable
from memprof.predict.step.attention import attention_intermediates
from memprof.predict.step.variables import VariableTracker
from memprof.trace import BEFORE, NEVER, NONE, Ints, pick
from memprof.trace.columns import scatter_max


def last_readers(table: AllocationTable) -> Ints:
    """Returns for each row the last operator outside backward that created or read it."""
    rows, uses = table.rows, table.trace.uses
    uses = uses.take(table.run_index.autograd.node[uses.op] < 0)
    return np.maximum(scatter_max(uses.allocation, uses.op, len(rows)), rows.maker)


def release_times(
    table: AllocationTable, variables: VariableTracker, contexts: Iterable[FindingContext]
) -> tuple[Ints, Ints]:
    """Returns for each row the end of its last use outside backward, and the time when the program
    dropped its last reference. `contexts` has one for each device with weights."""
    rows, reader, in_variable = table.rows, last_readers(table), variables.until.copy()
    used = np.maximum(pick(table.trace.ops.end, reader, BEFORE), rows.start) + 1
    # If a backward node freed a tensor, no variable can have held it by then.
    in_variable[(rows.freeing_node >= 0) & (in_variable >= rows.end)] = BEFORE
    inner, replaced_at = attention_intermediates(table)
    used[inner] = replaced_at
    until = np.maximum.reduce([used, in_variable, _held_as_argument_until(table, reader)])
    for casts, cached_until in map(_in_autocast_cache, contexts):
        until[casts] = np.maximum(until[casts], cached_until)
    return np.minimum(used, rows.end), np.minimum(until, rows.end)


def _held_as_argument_until(table: AllocationTable, reader: Ints) -> Ints:
    """Returns for each row the end of the outermost module call that received it, since a call
    holds its arguments until it returns."""
    calls, start = table.trace.calls, table.rows.start
    given_to, around = np.full(len(start), NONE), pick(table.trace.ops.call, reader)
    while (is_later := pick(calls.start, around, BEFORE) > start).any():
        given_to = np.where(is_later, around, given_to)
        around = np.where(is_later, pick(calls.parent, around), around)
    return pick(calls.end, given_to, BEFORE) + 1


def _in_autocast_cache(context: FindingContext) -> tuple[Ints, Ints]:
    """Returns autocast's cached casts of one device's weights, and when the cache drops each. The
    autocast block is assumed to end with the forward pass, and before the next model call that
    casts the same weight."""
    rows, trace, phases = context.table.rows, context.trace, context.run.phases
    casts, weights = cached_casts(context)
    is_forward = phases.of_op[rows.maker[casts]] == FORWARD
    casts, weights = casts[is_forward], weights[is_forward]
    maker, outermost = rows.maker[casts], trace.calls.outermost()
    begun = pick(trace.calls.start, pick(outermost, trace.ops.call[maker]), BEFORE)
    begun = np.where(begun > BEFORE, begun, rows.start[casts])
    order, again = np.lexsort((begun, weights)), np.full(len(casts), NEVER)
    is_followed = weights[order[1:]] == weights[order[:-1]]
    again[order[:-1][is_followed]] = begun[order[1:][is_followed]]
    return casts, np.minimum(phases.spans.end[phases.span_of_op[maker]], again)
