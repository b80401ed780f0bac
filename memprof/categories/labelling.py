"""Running the rules over a trace, and attributing each allocation."""

import numpy as np

from memprof.categories.earlier import add_earlier
from memprof.categories.facts import Facts
from memprof.categories.ledger import Ledger, Rows
from memprof.categories.lifetimes import settle
from memprof.categories.notes import notes_on
from memprof.categories.pairs import Pairs, pair_up
from memprof.categories.rules import RULES
from memprof.graph.phases import PHASES
from memprof.graph.places import scope_at
from memprof.graph.structure import Structure
from memprof.trace import NONE, Allocations, Category, Evidence, Ints, Trace, Witness, pick
from memprof.trace.collector import collector_paused
from memprof.trace.columns import group_ids, least


def label(trace: Trace) -> Ledger:
    with collector_paused():
        structure = Structure.of(trace)
        facts = Facts(structure)
        reason = _apply_rules(facts)
    pairs = pair_up(facts)
    blocks, guessed_ends = settle(facts, pairs)
    rows = add_earlier(facts, _rows(facts, blocks, pairs).replace(reason=reason))
    rows = rows.replace(id=np.arange(len(rows)))
    runs = structure.phases.runs
    return Ledger(
        structure=structure,
        rows=rows,
        pairs=pairs,
        start=trace.start,
        end=trace.end,
        phases=runs.replace(name=facts.strings.codes(PHASES)[runs.name]),
        steps=structure.steps.spans,
        step_ends=structure.steps.ends,
        scopes=trace.scopes,
        gaps=trace.gaps,
        totals=trace.totals,
        ooms=trace.ooms,
        notes=(*trace.notes, *notes_on(facts, rows, guessed_ends)),
    )


def _apply_rules(facts: Facts) -> Ints:
    is_inferred = not facts.has_flow and facts.trace.source not in ("timeline", "rpc")
    reason = np.full(facts.count, NONE)
    for rule in RULES:
        unlabelled = facts.category == NONE
        if not unlabelled.any():
            break
        chosen = unlabelled & rule.applies(facts)
        guessed = is_inferred and rule.category not in (Category.UNKNOWN, Category.UNTRACED)
        facts.category[chosen] = facts.strings.code(rule.category)
        reason[chosen] = facts.strings.code(f"inferred: {rule.reason}" if guessed else rule.reason)
    return reason


def _rows(facts: Facts, blocks: Allocations, pairs: Pairs) -> Rows:
    trace, ops, uses, places = facts.trace, facts.ops, facts.uses, facts.structure.places
    op, made = blocks.op, ~trace.gaps.hides_start(blocks.start)
    name, home = _names(facts)
    home[pairs.other] = home[pairs.parameter]
    home[pairs.other[np.bincount(pairs.other)[pairs.other] > 1]] = NONE  # a shared bucket
    module = np.where(op >= 0, pick(places.op_module, op), pick(places.call_module, blocks.call))
    source = np.where(op >= 0, pick(places.op_source, op), pick(places.frame_source, blocks.frame))
    role = least(trace.roles.allocation, np.arange(len(trace.roles)), facts.count)
    is_stated = pick(trace.roles.shape, role) >= 0
    has_steps = Evidence.TIMES in trace.evidence and len(ops) > 0
    return Rows.of(
        device=blocks.device,
        bytes=blocks.bytes,
        start=blocks.start,
        end=blocks.end,
        made=made | (Evidence.TIMES not in trace.evidence),
        address=blocks.address,
        tensor=blocks.tensor,
        origin=blocks.origin,
        category=facts.category,
        op=pick(ops.name, op),
        module=np.where(home >= 0, home, module),
        scope=scope_at(trace, blocks.start, blocks.thread),
        source=source,
        phase=pick(facts.strings.codes(PHASES), facts.phase),
        step=np.where(made & has_steps, facts.structure.steps.at(blocks.start), NONE),
        shape=np.where(is_stated, pick(trace.roles.shape, role), pick(uses.shape, facts.first_use)),
        dtype=np.where(is_stated, pick(trace.roles.dtype, role), pick(uses.dtype, facts.first_use)),
        saved=facts.is_saved & facts.labelled(Category.ACTIVATION, Category.INPUT),
        input_shapes=pick(ops.shapes, op),
        backend=pick(ops.backend, op),
        node=pick(ops.node, op),
        name=name,
        last_use=facts.last_use_time,
        maker=op,
        last_user=facts.last_user,
        freeing_node=facts.freeing_node,
    )


def _names(facts: Facts) -> tuple[Ints, Ints]:
    """The name of each parameter and buffer, and the module that it belongs to."""
    strings, roles, places = facts.strings, facts.trace.roles, facts.structure.places
    roles = roles.take(roles.name >= 0)
    roles = roles.take(np.argsort(roles.witness != Witness.LIVE, kind="stable"))
    roles = roles.take(group_ids(roles.allocation)[1])
    modules = strings.decode(pick(places.call_module, roles.call))
    parts = zip(modules, strings.decode(roles.name), strict=True)
    names = [".".join(filter(None, part)) for part in parts]
    name, home = np.full((2, facts.count), NONE)
    name[roles.allocation] = strings.codes(names)
    home[roles.allocation] = strings.codes(each.rpartition(".")[0] for each in names)
    # A weight or a buffer that no one names belongs to the first module that uses it.
    unnamed = facts.labelled(Category.PARAMETER, Category.BUFFER) & (home == NONE)
    home[unnamed] = pick(places.op_module, pick(facts.uses.op, facts.first_use))[unnamed]
    return name, home
