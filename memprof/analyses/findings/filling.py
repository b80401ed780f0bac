"""The line of the user's code that adds to a container, from the recorded control flow."""

import numpy as np

from memprof.analyses.findings.context import FindingContext
from memprof.analyses.findings.holders import HolderPath, holder_at
from memprof.trace import Mask
from memprof.trace.columns import group_ids, mask_of

_ADDING = ("append", "appendleft", "extend", "insert", "add", "setdefault", "update")
_JOINING = frozenset(
    f"torch.{name}()" for name in ("cat", "concat", "concatenate", "vstack", "hstack")
)


def filling_line(context: FindingContext, holder: HolderPath | None) -> str | None:
    """Returns the line that adds to the holder's variable, or that calls it if it is a cached
    function, provided that the recorded functions have only one such line."""
    if holder is None or not holder.is_users:
        return None
    name, frames, strings = holder.variable, context.trace.frames, context.strings
    wanted = {name} if holder.is_cache else {f"{name}.{method}()" for method in _ADDING}
    places: set[str] = set()
    _, firsts = np.unique(frames.control_flow, return_index=True)
    for frame in firsts.tolist():
        scope, file = context.scope_at(frame), strings.text(frames.file[frame])
        if scope is None:
            continue
        is_local = bool(scope.name) and name in scope.variables
        if (scope.name if is_local else None) == holder.function:
            places |= {f"{file}:{each.first}" for each in scope.nodes if wanted & {*each.reads}}
    return places.pop() if len(places) == 1 else None


def is_joined_to_own_holder(context: FindingContext, chosen: Mask) -> Mask:
    """Marks the `chosen` rows that come from a line such as `seen = torch.cat([seen, new])`, and
    are held by that variable. A row that only a scan found has a line, but no operator."""
    rows, frames, holds = context.rows, context.trace.frames, context.trace.holds
    own = np.flatnonzero(chosen & (rows.frame >= 0) & (rows.hold >= 0))
    group, first = group_ids(rows.frame[own], holds.name[rows.hold[own]])

    def joins(row: int) -> bool:
        frame, holder = rows.frame[row], holder_at(context, int(rows.hold[row]))
        scope = context.scope_at(frame)
        name = str(holder.detail).partition(" ")[0] if holder.is_attribute else holder.expression
        return any(
            each.first <= frames.line[frame] <= each.last
            and name in each.reads
            and not _JOINING.isdisjoint(each.reads)
            for each in (scope.nodes if scope else ())
        )

    is_joined = np.array([joins(row) for row in own[first].tolist()], bool)
    return mask_of(own[is_joined[group]], len(rows))
