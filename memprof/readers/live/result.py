"""Converts a finished profiler to a `Trace`."""

import gc
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from memprof.errors import EvidenceError, InputError
from memprof.readers.events import MemoryEvents, pair
from memprof.readers.live import graphs, holds, machine, ooms, profiler, storages, wrappers
from memprof.readers.live import live_scan as merge
from memprof.readers.live.model_names import ModelNames
from memprof.readers.live.models import FoundModels, ModuleKey, RootModule, Variables, key_of
from memprof.readers.live.naming import WindowNames
from memprof.readers.live.objects import LiveScan, OomDetails, StorageColumns, describe
from memprof.readers.live.parts import dense_parts
from memprof.readers.live.tensors import TensorReferences
from memprof.readers.live.torch_versions import references_from_cpp
from memprof.readers.live.walk import EventTreeWalk
from memprof.semantics.operators import LAYERS, QUANTIZE_PER_CHANNEL, WRAP_FOREIGN_MEMORY
from memprof.semantics.trace_patterns import PROFILER_STEP
from memprof.trace import (
    BEFORE,
    Affects,
    Evidence,
    Holds,
    Ints,
    Note,
    Ops,
    Origin,
    Roles,
    Spans,
    Totals,
    Trace,
    Uses,
    pick,
)
from memprof.trace.columns import distinct, mask_of
from memprof.trace.shapes import MAX_ITEM_SIZE

_NO_EVENTS = "No memory event was recorded: this shows only what was alive beforehand."
ON_META = (
    "Most operators ran on meta or fake tensors, which hold no memory, so their memory was not "
    "measured. Run on a real device."
)
_NO_ALLOCATOR_EVENTS = (
    "The allocator of {} gave no memory events, so its peak is unknown. This happens on MPS, with "
    "backend:cudaMallocAsync and with pluggable allocators. Use the default allocator, or record "
    "on the CPU, or run `memprof simulate`."
)
_MISSING_FLAG_NOTES = {
    "record_shapes": Note(
        "Recorded without record_shapes=True, so categories are inferred from lifetimes, and "
        "earlier tensors may be missing."
    ),
    "with_stack": Note(
        "Recorded without with_stack=True, so there are no modules or source lines, and parameters "
        "and optimizer state are inferred.",
        Affects.BREAKDOWN,
    ),
}
_MODEL_NOT_RUN = "No module of model= ran in this recording, so its names are not used."


def read(
    result: Any,
    model: object = None,
    strict: bool = True,
    find_variables: Callable[[], FoundModels] | None = None,
) -> Trace:
    """Converts a profiler. `find_variables` names the models of one that made no scans itself."""
    if model is not None and not isinstance(model, nn.Module):
        raise InputError(f"model= takes a torch.nn.Module, not {type(model).__name__}.")
    flags = profiler.flags_of(result)
    if flags:
        profiler.require_flags(flags, strict)
    raw = profiler.raw_result(result)
    walk = EventTreeWalk()
    walk.add(raw)
    live_scan: LiveScan | None = getattr(result, "_memprof_live_scan", None)
    has_memory = bool(walk.memory or walk.ooms)
    if flags is None and walk.ops:  # a raw result shows its options only by what it holds
        flags = {
            "record_shapes": bool((Ops.from_packed(walk.ops).shapes >= 0).any()),
            "profile_memory": has_memory,
            "with_stack": len(walk.stacks.table()) > 0,
        }
        profiler.require_flags(flags, strict)
    if flags is None or not (has_memory or (live_scan and walk.ops)):
        if walk.on_meta:
            raise EvidenceError(ON_META)
        raise profiler.no_memory_error(result, bool(walk.ops))

    notes = [note for flag, note in _MISSING_FLAG_NOTES.items() if not flags[flag]]
    notes += [Note(_NO_EVENTS)] * (not has_memory)
    failures = ooms.from_activities(raw) if walk.ooms else []
    reached = find_variables() if find_variables and not live_scan else None
    trace = assemble(walk, live_scan, model, failures, flags["record_shapes"], notes, reached)
    if unreported := _device_without_events(trace):
        raise EvidenceError(_NO_ALLOCATOR_EVENTS.format(unreported))
    # A window without allocations is valid only if the live-tensor scan found all that it uses.
    if not has_memory and (trace.allocations.origin == Origin.SEEN).any():
        raise profiler.no_memory_error(result, True)
    return trace


def assemble(
    walk: EventTreeWalk,
    live_scan: LiveScan | None,
    model: nn.Module | None = None,
    failures: Sequence[OomDetails] = (),
    has_tensors: bool = True,
    first_notes: Sequence[Note] = (),
    reached: FoundModels | None = None,
) -> Trace:
    """Joins the profiler's events with a capture window's `live_scan`, or with `model`.

    `failures` are the fields of the out-of-memory events, for when `live_scan` has none. Without
    a `live_scan`, names come from the models and variables that a search has `reached`.
    """
    known = (live_scan and live_scan.failures) or list(failures)
    trace = _tables(walk, known, live_scan, model, reached or FoundModels({}, Variables()))
    evidence = {Evidence.TIMES, Evidence.ADDRESSES, Evidence.OPERATORS, Evidence.LIVE_PROCESS}
    evidence |= {Evidence.TENSORS} if has_tensors else set()
    evidence |= {Evidence.LIVE_SCAN} if live_scan else set()
    evidence |= {Evidence.HOLDERS} if live_scan and live_scan.searches else set()
    caveat = None
    if _ran_on_meta(walk, trace):
        caveat = ON_META
    elif unreported := _device_without_events(trace):
        caveat = _NO_ALLOCATOR_EVENTS.format(unreported)
    notes = [Note(caveat)] if caveat else []
    notes += [*first_notes, *trace.notes, *(live_scan.notes if live_scan else ())]
    return replace(
        trace, evidence=frozenset(evidence), notes=tuple(notes), caveat=caveat or trace.caveat
    )


def _device_without_events(trace: Trace) -> str | None:
    """Returns an accelerator on which layers ran without any allocator event, or None."""
    allocations, uses = trace.allocations, trace.uses
    is_layer = trace.strings.where(trace.ops.name, LAYERS.match)
    computing = distinct(allocations.device[uses.allocation[is_layer[uses.op]]])
    unreported = np.setdiff1d(computing, allocations.device[allocations.origin == Origin.REPORTED])
    return next((name for name in trace.strings.decode(unreported) if name != "cpu"), None)


def _ran_on_meta(walk: EventTreeWalk, trace: Trace) -> bool:
    """Whether most of the model's operators ran on meta or fake tensors.

    A model that is only built on the meta device, or is offloaded, still runs on real tensors.
    So does a compiled one, after `torch.compile` has traced it on fake tensors.
    """
    if not walk.on_meta or walk.compiled:
        return False
    in_model = (trace.ops.call >= 0) | (len(trace.calls) == 0)
    on_meta = np.isin(trace.ops.start, list(walk.on_meta))
    # Forward-mode autograd works out shapes on meta tensors, inside operators with real results.
    allocations = trace.allocations
    on_meta &= ~mask_of(allocations.op[allocations.bytes > MAX_ITEM_SIZE], len(trace.ops))
    is_real = mask_of(trace.uses.op, len(trace.ops)) & ~on_meta
    return bool((on_meta & in_model).sum() > (is_real & in_model).sum())


def _tables(
    walk: EventTreeWalk,
    known: list[OomDetails],
    live_scan: LiveScan | None,
    model: nn.Module | None,
    reached: FoundModels,
) -> Trace:
    strings = walk.strings
    ops, op_row = _ops(walk)
    events = MemoryEvents.from_packed(walk.memory)
    events = events.replace(op=pick(op_row, events.op)).in_order()
    origins = walk.stacks.origins(walk.origins)
    op_origin = origins.at(ops.start, ops.thread)
    event_origin = origins.at(events.time, events.thread)
    ops = ops.replace(frame=origins.frames(op_origin, ops.frame))
    events = events.replace(frame=origins.frames(event_origin, events.frame))
    failures = ooms.read(walk.ooms, known, strings)
    failing = pick(op_row, failures.op)
    failures = failures.replace(
        op=failing, frame=origins.frames(pick(op_origin, failing), failures.frame)
    )
    scopes = Spans.from_rows(sorted(walk.scopes, key=lambda scope: scope[1]))
    references = walk.tensors.references()
    references = references.replace(op=pick(op_row, references.op))
    marks = np.array([*walk.frees.values(), *walk.marks.values()], np.int64)
    marks = np.append(marks, np.array(list(walk.searches.values()), np.int64))
    times = [events.time, ops.start, ops.end, scopes.start, scopes.end, references.time]
    moments = np.concatenate([*times, failures.time, marks])
    start, end = int(moments.min()) - 1, int(moments.max()) + 1

    allocations, _ = pair(events)
    if live_scan:
        allocations = merge.add_opening(allocations, live_scan, walk.frees, (start, end), strings)
    wraps = pick(ops.name, references.op) == strings.find(WRAP_FOREIGN_MEMORY)
    allocations, found = storages.resolve(allocations, references, wraps, strings.find("cpu"))
    if live_scan:
        allocations = holds.with_external_frees(
            allocations, live_scan, walk, references, found, end
        )

    given = StorageColumns([])
    chosen: dict[ModuleKey, RootModule] = {}
    if model is not None:
        chosen[key_of(model)], records = describe(model)
        given = StorageColumns(records)
        allocations = merge.add_model(allocations, given, end, strings)
    names = (live_scan and live_scan.names) or ModelNames()
    window = _window_names(walk, live_scan, reached, chosen, references)
    main = next(iter(chosen), None)
    window.choose_prefixes(names, main)
    prefix, notes = window.prefixes, []
    if main and walk.calls and window.called.isdisjoint(chosen[main].members):
        notes.append(Note(_MODEL_NOT_RUN, Affects.BREAKDOWN))
    if not live_scan and not main and len(names.models(window.prefixes_that_ran())) < 2:
        names, prefix = ModelNames(), {}  # a single model is named by its classes, as in a file
        window.prefixes = prefix
    ops = ops.replace(hierarchy=origins.modules(op_origin, window.names_by_id(), strings))

    roles = merge.roles(allocations, given, end, prefix, strings)
    if live_scan:
        roles = roles.concat(
            merge.roles(allocations, live_scan.opening_columns, BEFORE, prefix, strings),
            merge.roles(allocations, StorageColumns(live_scan.closing), end, prefix, strings),
        )
        if not live_scan.stepped:
            scopes = scopes.take(~strings.where(scopes.name, PROFILER_STEP.match))
    roles = roles.concat(_traced_roles(walk, references, found))
    roles = roles.concat(window.weight_roles(roles, allocations, references, found))
    is_tensor = mask_of(np.append(found, roles.allocation), len(allocations))
    trace = Trace(
        source="profiler",
        evidence=frozenset(),
        start=start,
        end=end,
        strings=strings,
        allocations=allocations.replace(
            tensor=storages.tensor_ids(allocations, references, found, is_tensor)
        ),
        ops=ops,
        uses=_uses(references, found),
        roles=roles,
        holds=holds.holds(allocations, live_scan, walk, end) if live_scan else Holds.of(),
        calls=window.calls(),
        frames=walk.stacks.table(),
        scopes=scopes,
        totals=_opening_totals(live_scan, start, walk).concat(events.totals()),
        ooms=failures,
        capacity=machine.capacities(),
        is_expandable=machine.allocator_settings().is_expandable,
        rank=live_scan.rank if live_scan else machine.rank(),
        notes=tuple(notes),
    )
    if not (live_scan and live_scan.names):
        trace = names.finish(trace, prefix[main] if main else None)
    on_wrappers = mask_of(op_row[list(walk.tensors.on_wrappers)], len(ops))
    if not wrappers.destroyed_tables:  # a quantized tensor has a storage, and keeps its scales
        on_wrappers |= ops.name == strings.find(QUANTIZE_PER_CHANNEL)
    if not on_wrappers.any():
        return trace
    # The final holder search shows what was held at the end. The program may have freed it since.
    held = allocations.address[trace.holds.allocation[trace.holds.time == end]].tolist()
    return wrappers.with_estimated_ends(trace, on_wrappers, held + _reachable_addresses())


def _ops(walk: EventTreeWalk) -> tuple[Ops, Ints]:
    """Returns the operators of all threads by start time, and the new row for each row of the
    walk."""
    ops = Ops.from_packed(walk.ops)
    order = np.argsort(ops.start, kind="stable")
    row = np.argsort(order)
    return ops.replace(parent=pick(row, ops.parent)).take(order), row


def _uses(references: TensorReferences, found: Ints) -> Uses:
    rows = np.flatnonzero((references.op >= 0) & (found >= 0))
    rows = rows[np.argsort(references.op[rows], kind="stable")]
    used = references.take(rows)
    return Uses(used.op, found[rows], used.name, used.position, used.writes, used.shape, used.dtype)


def _traced_roles(walk: EventTreeWalk, references: TensorReferences, found: Ints) -> Roles:
    row, role, witness, call, owner = np.array(walk.tensors.roles, np.int64).reshape(-1, 5).T
    stated = references.take(row)
    roles = Roles(
        found[row], role, witness, stated.time, stated.name, call, pick(found, owner),
        stated.shape, stated.dtype,
    )  # fmt: skip
    return roles.take(roles.allocation >= 0)


def _window_names(
    walk: EventTreeWalk,
    live_scan: LiveScan | None,
    reached: FoundModels,
    chosen: dict[ModuleKey, RootModule],
    references: TensorReferences,
) -> WindowNames:
    """`chosen` has the root of `model=`, if any. It replaces every root that contains it."""
    if live_scan:
        roots, variables, freed = live_scan.models, live_scan.variables, live_scan.freed_models
    else:
        # A model that was built since the recording may have the id() of one that ran. The
        # addresses of its weights are new, because the profiler keeps those from being reused.
        used, variables = set(distinct(references.impl).tolist()), reached.variables
        roots = {
            key: root
            for key, root in reached.roots.items()
            if not root.weights or not used.isdisjoint(root.weights)
        }
        freed = {key for key, root in roots.items() if not root.weights}
    roots = {key: root for key, root in roots.items() if root.members.keys().isdisjoint(chosen)}
    return WindowNames(walk, chosen | roots, variables, freed - chosen.keys())


def _opening_totals(live_scan: LiveScan | None, start: int, walk: EventTreeWalk) -> Totals:
    totals = live_scan.totals.items() if live_scan else ()
    return Totals.from_rows([(walk.strings.code(device), start, *pair) for device, pair in totals])


def _reachable_addresses() -> list[int]:
    """Returns the addresses of Python's live tensors, their gradients and their saved tensors."""
    with torch._C.DisableTorchFunction():
        tensors, gradients = _referred_to(), []
        for tensor in filter(graphs.is_leaf, tensors):
            with suppress(RuntimeError, AttributeError):  # not initialized
                gradients.append(tensor.grad)
        saved = list(graphs.saved_in_graphs(tensors))
        return [part.location[1] for part in dense_parts([tensors, gradients, saved])]


def _referred_to() -> list[Tensor]:
    """Returns the tensors that Python code refers to.

    While C++ holds a tensor, it keeps one reference to the Python object, which does not count.
    """
    tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor)]
    tensors.append(Tensor())  # nothing else refers to it
    *counts, unreferred = map(sys.getrefcount, tensors)
    return [
        tensor
        for tensor, count in zip(tensors, counts, strict=False)
        if count - unreferred > references_from_cpp(tensor)
    ]
