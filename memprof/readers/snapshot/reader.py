"""Building a `Trace` from a snapshot's history and final segments."""

import base64
import binascii
import re
from collections import defaultdict
from typing import Any

import numpy as np

from memprof.allocator.caching import SMALL_SEGMENT
from memprof.errors import EvidenceError, FileError
from memprof.readers.events import MemoryEvents, check_range, pair
from memprof.readers.limits import EVENT_BYTES, MemoryBudget
from memprof.readers.snapshot.columns import (
    ALLOC,
    FREE,
    OOM,
    RELEASE,
    RESERVE,
    Entries,
    FinalBlocks,
    read_history,
    read_segments,
)
from memprof.readers.snapshot.devices import HOST, histories_by_device, segments_by_device
from memprof.readers.snapshot.stacks import SnapshotStacks, as_text
from memprof.readers.snapshot.unpickle import load_plain
from memprof.trace import (
    BEFORE,
    NEVER,
    NONE,
    Affects,
    Allocations,
    Blocks,
    Evidence,
    Ints,
    Note,
    Ooms,
    Ops,
    Origin,
    RecordScope,
    Spans,
    Strings,
    Totals,
    Trace,
    pick,
)
from memprof.trace.columns import distinct, group_ids, strictly_increasing
from memprof.trace.nesting import latest

_SNAPSHOT_IN_HTML = re.compile(rb'"base64":\s*"([^"]*)"')

_REQUESTED = "Sizes are requested bytes. The allocator's blocks are rounded up and can be larger."
_PINNED = "The device `cpu` is pinned memory. A snapshot has none of the host's other memory."
_NO_CLOCK = "This snapshot has no timestamps: times count its entries."
_NO_HISTORY = (
    "This snapshot has no history, only the blocks alive when it was taken. For a timeline, call "
    "torch.cuda.memory._record_memory_history() before the run."
)
_ONE_SIDED = (
    "This snapshot's history lacks allocations or frees, so it shows only the blocks alive at its "
    "end, and no peak. Remove both from skip_actions."
)


def read(content: bytes, budget: MemoryBudget) -> Trace:
    data = load_plain(content, budget)
    data = {"segments": data} if isinstance(data, list) else data
    if not isinstance(data, dict) or not {"segments", "device_traces"} & data.keys():
        raise FileError(
            "it is a pickle, but not an allocator snapshot. "
            "Write one with torch.cuda.memory._dump_snapshot."
        )
    try:
        _charge_entries(data, len(content), budget)
        return _tables(data, budget)
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RecursionError) as error:
        raise FileError(
            f"this pickle does not have the layout of an allocator snapshot ({error!r:.120}). "
            "Write one with torch.cuda.memory._dump_snapshot."
        ) from error


def _charge_entries(data: dict[str, Any], size: int, budget: MemoryBudget) -> None:
    """Charges for every entry, since a pickle can repeat an entry or a list for a few bytes
    each."""
    segments = [*(data.get("segments") or ()), *(data.get("host_segments") or ())]
    lists = [*(data.get("device_traces") or ()), data.get("host_traces") or ()]
    lists += [each["blocks"] for each in segments]
    entries = len(lists) + sum(map(len, lists)) + len(data.get("external_annotations") or ())
    budget.charge(entries * EVENT_BYTES, f"its {entries:,} entries")
    if entries > size:
        raise ValueError("it has more entries than bytes")


def _tables(data: dict[str, Any], budget: MemoryBudget) -> Trace:
    strings = Strings()
    stacks = SnapshotStacks(strings, budget)
    histories, segments = histories_by_device(data), segments_by_device(data)
    entries = Entries.of().concat(
        *(read_history(each, strings.code(device), stacks) for device, each in histories)
    )
    has_clock = bool((entries.time > 0).any())
    check_range(entries.time, entries.size[entries.action != OOM])
    if (np.diff(entries.time) < 0).any():  # several devices
        entries = entries.take(np.argsort(entries.time, kind="stable"))
    entries = entries.replace(time=strictly_increasing(entries.time))
    start = int(entries.time[0]) - 1 if len(entries) else 0
    end = int(entries.time.max(initial=start)) + 1

    final = read_segments(((strings.code(name), each) for name, each in segments), stacks)
    changes = entries.take(entries.action <= FREE)
    is_one_sided = _is_one_sided(changes, final)
    if is_one_sided:
        changes = Entries.of()
    is_alloc = changes.action == ALLOC
    allocs = changes.take(is_alloc)
    allocations, _ = pair(
        MemoryEvents.of(
            time=changes.time,
            bytes=np.where(is_alloc, changes.size, -changes.size),
            device=changes.device,
            address=changes.address,
            frame=changes.frame,
            op=np.where(is_alloc, np.cumsum(is_alloc) - 1, NONE),
        )
    )
    allocations, final_rows = _add_preexisting(allocations, final)
    failed = entries.take(entries.action == OOM)
    if not len(allocations) and not len(failed):
        raise EvidenceError(
            "this snapshot holds no allocations. Call torch.cuda.memory._record_memory_history() "
            "before the run, and dump the snapshot while the model is alive."
        )
    totals = _reserved(entries, changes, final, start) if len(final) else Totals.of()
    at_failure = latest(totals.device, totals.time, failed.device, failed.time)
    # Each request stands for the operator that made it; a snapshot has no other operators.
    requests = allocs.concat(failed)
    order = np.argsort(requests.time, kind="stable")
    row, requests = np.argsort(order), requests.take(order)
    applicable_notes = {
        Note(_REQUESTED, Affects.MARGIN): True,
        Note(_PINNED, device=HOST): any(device == HOST for device, _ in (*histories, *segments)),
        Note(_NO_HISTORY): not len(changes) and not is_one_sided,
        Note(_ONE_SIDED): is_one_sided,
        Note(_NO_CLOCK, Affects.NOTHING): len(changes) > 0 and not has_clock,
    }
    return Trace(
        source="snapshot",
        evidence=frozenset(
            [
                Evidence.TIMES,
                Evidence.ADDRESSES,
                Evidence.ALLOCATOR_HISTORY,
                *[Evidence.END_ONLY] * is_one_sided,
            ]
        ),
        start=start,
        end=end,
        strings=strings,
        allocations=allocations.replace(op=pick(row, allocations.op), free_op=NONE),
        ops=Ops.of(
            name=requests.operator,
            record_scope=RecordScope.FUNCTION,
            start=requests.time,
            end=requests.time,
            frame=requests.frame,
        ),
        frames=stacks.tree.table(),
        scopes=_scopes(data.get("external_annotations") or (), start, end, strings, has_clock),
        totals=totals,
        ooms=Ooms.of(
            device=failed.device,
            time=failed.time,
            requested=failed.size,
            free=failed.free,
            reserved=pick(totals.reserved, at_failure),
            op=row[len(allocs) :],
            frame=failed.frame,
        ),
        blocks=Blocks(final.device, final.segment, final.size, final_rows, final.is_private),
        is_expandable=_is_expandable(data),
        caveat=_ONE_SIDED if is_one_sided else None if len(changes) else _NO_HISTORY,
        notes=tuple(note for note, holds in applicable_notes.items() if holds),
    )


def _is_one_sided(changes: Entries, final: FinalBlocks) -> bool:
    """Returns whether `skip_actions` left out all allocations or all frees.

    A history with only one kind of entry can be complete, but then no address occurs twice, and
    everything allocated is still live at the end.
    """
    if not len(changes) or (changes.action != changes.action[0]).any():
        return False
    if len(group_ids(changes.device, changes.address)[1]) < len(changes):
        return True
    is_gone = ~np.isin(changes.address, final.address[final.requested > 0])
    return bool(len(final) and changes.action[0] == ALLOC and is_gone.any())


def _is_expandable(data: dict[str, Any]) -> bool | None:
    values = [each.get("is_expandable") for each in data.get("segments") or ()]
    values.append((data.get("allocator_settings") or {}).get("expandable_segments"))
    return None if all(each is None for each in values) else any(values)


def _add_preexisting(allocations: Allocations, final: FinalBlocks) -> tuple[Allocations, Ints]:
    """Adds the live blocks that the history never mentions, as preexisting allocations. Returns the
    allocations, and each final block's row among them."""
    never_freed = np.flatnonzero(allocations.end == NEVER)
    found = latest(
        allocations.address[never_freed],
        allocations.device[never_freed],
        final.address,
        final.device,
    )
    row = pick(never_freed, found)
    row[(pick(allocations.device, row) != final.device) | (final.requested == 0)] = NONE
    is_preexisting = (row == NONE) & (final.requested > 0)
    row[is_preexisting] = len(allocations) + np.arange(is_preexisting.sum())
    old = final.take(is_preexisting)
    earlier = Allocations.of(
        device=old.device,
        bytes=old.requested,
        start=BEFORE,
        end=NEVER,
        address=old.address,
        origin=Origin.REPORTED,
        frame=old.frame,
    )
    return allocations.concat(earlier), row


def _reserved(entries: Entries, changes: Entries, final: FinalBlocks, start: int) -> Totals:
    """Returns the reserved bytes over time, computed backwards from the final segments."""
    parts = []
    for device in distinct(np.append(final.device, entries.device)).tolist():
        own = entries.take(np.isin(entries.action, (RESERVE, RELEASE)) & (entries.device == device))
        level = np.cumsum(np.append(0, np.where(own.action == RESERVE, own.size, -own.size)))
        level += final.size[final.device == device].sum() - level[-1]
        used = changes.take(changes.device == device)
        allocated = np.cumsum(np.append(0, np.where(used.action == ALLOC, used.size, -used.size)))
        allocated += final.requested[final.device == device].sum() - allocated[-1]
        # Otherwise `skip_actions` has left out the release of a segment or more.
        if level.min() >= 0 and allocated.max() - level.max() < SMALL_SEGMENT:
            parts.append(Totals.of(device=device, time=np.append(start, own.time), reserved=level))
    totals = Totals.of().concat(*parts)
    return totals.take(np.argsort(totals.time, kind="stable"))


def _scopes(annotations: Any, start: int, end: int, strings: Strings, has_clock: bool) -> Spans:
    rows = []
    opened: defaultdict[int, list[int]] = defaultdict(list)
    for annotation in annotations if has_clock else ():
        name, time = strings.code(as_text(annotation["name"])), int(annotation["time_us"]) * 1000
        if abs(time) > NEVER:
            raise OverflowError("its times are beyond any real clock")
        if annotation["stage"] == "START":
            opened[name].append(time)
        else:
            rows.append((name, opened[name].pop() if opened[name] else start, time, NONE))
    rows += [(name, time, end, NONE) for name, times in opened.items() for time in times]
    spans = Spans.from_rows(rows)
    spans = spans.take((spans.end >= np.maximum(start, spans.start)) & (spans.start <= end))
    return spans.replace(start=spans.start.clip(start), end=spans.end.clip(max=end))


def extract_from_html(page: bytes) -> bytes:
    """Returns the pickled snapshot that is embedded in a page from `torch.cuda._memory_viz`."""
    found = _SNAPSHOT_IN_HTML.search(page)
    if found is None:
        raise FileError(
            "it is a web page with no complete allocator snapshot in it. memprof opens only the "
            "pages of torch.cuda._memory_viz. Give it the trace that the page was made from, or "
            "download the raw file instead of the page that shows it."
        )
    try:
        return base64.b64decode(found[1])
    except binascii.Error as error:
        raise FileError(
            f"the snapshot in this page is damaged ({error}). Copy it again."
        ) from error
