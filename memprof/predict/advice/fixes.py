"""Turns findings into options for `suggest()`, as each `FindingKind` declares. All are free."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from memprof.analyses.findings import KINDS
from memprof.analyses.findings.context import Finding
from memprof.analyses.findings.kind import FindingKind, Replay
from memprof.analyses.findings.script_edits import Action
from memprof.predict.advice.code import Code
from memprof.predict.advice.evaluator import Evaluator
from memprof.predict.advice.names import ModuleExpressions
from memprof.predict.advice.option import Cost, Option
from memprof.predict.change import Change
from memprof.predict.changes.cache import drop_cache
from memprof.predict.changes.cached_casts import cache_casts
from memprof.predict.changes.release import delayed_by_variables, release
from memprof.predict.step import Step
from memprof.trace import NONE, pick
from memprof.trace.columns import mask_of

NO_CACHE = Code.of(
    "Once, before the loop: disable the key-value cache, in nested configs too.",
    "for module in model.modules():",
    '    if hasattr(getattr(module, "config", None), "use_cache"):',
    "        module.config.use_cache = False",
)


def fix_options(
    evaluator: Evaluator, findings: Sequence[tuple[str, Finding]]
) -> Iterator[Option | None]:
    """Yields each finding's option, or None where its fix cannot be replayed."""
    step, names = evaluator.step, evaluator.names
    found = [(KINDS[name], each) for name, each in findings]
    no_grad = [
        each
        for kind, each in found
        if kind.replay is Replay.NO_GRAD and not each.release and not each.is_described
    ]
    for kind, each in found:
        if each.is_described:
            yield None
        elif each.release:
            yield _release_option(step, evaluator.device, kind, each)
        elif kind.replay is Replay.NO_GRAD:
            code = _no_grad_code(step, names, no_grad)
            yield Option(kind.title_for(no_grad[0]), Cost.FREE, code, Change(no_grad=True))
        elif each.is_unused_cache and _can_disable_cache(step, names):
            yield Option(kind.title_for(each), Cost.FREE, NO_CACHE, edits=(drop_cache,))
        else:
            yield None


def _can_disable_cache(step: Step, names: ModuleExpressions) -> bool:
    """Whether the cache is that of transformers, starts empty in each forward pass, and belongs to
    modules that can be reached from `model`."""
    facts, table = step.facts, step.facts.table
    modules = table.strings.decode(np.unique(table.rows.module[facts.is_cache]))
    is_extended = pick(facts.changes_state, table.rows.maker[facts.is_cache], False).any()
    return bool(modules) and not is_extended and all(map(names.can_reach, modules))


def _release_option(step: Step, device: int, kind: FindingKind, finding: Finding) -> Option:
    assert finding.release
    fix = finding.release
    if kind.replay is Replay.RELEASE_FROM_CONTAINER:
        fix = delayed_by_variables(step, fix, fix.end)
    code = Code.of(*finding.code) if finding.code else Code.of(f"In your script: {finding.fix}")
    if kind.may_save_more:
        code += Code.of("That may save more than predicted.")
    caches = any(each.action is Action.CACHE_CASTS for each in finding.edits)
    edit = partial(cache_casts, fix=fix, device=device) if caches else partial(release, fix=fix)
    return Option(kind.title_for(finding), Cost.FREE, code, edits=(edit,))


def _no_grad_code(step: Step, names: ModuleExpressions, findings: list[Finding]) -> Code:
    """Returns code that wraps `forward` in `torch.no_grad()` for modules that never train. For any
    other call, returns a comment that asks for a `with` block."""
    table, unused = step.facts.table, step.facts.unused
    module = table.run_index.places.call_module
    is_unused = mask_of(unused.call, len(module))
    own = np.isin(module, module[is_unused]) & step.facts.modules.has_run
    is_outside_module = unused.ops & (table.trace.ops.call == NONE)
    chosen = list(dict.fromkeys(table.strings.decode(module[is_unused])))
    makers = table.rows.maker[np.concatenate([each.rows for each in findings])]
    also_trains = (own & ~is_unused).any()
    if is_outside_module[makers].all() or also_trains or not all(map(names.can_reach, chosen)):
        edits = (f"In your script: {each.fix}" for each in findings)
        return sum(map(Code.of, edits), Code())
    places = ", ".join(dict.fromkeys(filter(None, (each.source for each in findings))))
    where = f"Once, before the first call. If it trains later, put only {places or 'that call'} "
    where += "under `with torch.no_grad():`."
    lines = ["model.forward = torch.no_grad()(model.forward)"]
    if chosen != [names.root]:
        lines = [*names.loop(chosen), "    module.forward = torch.no_grad()(module.forward)"]
    return Code.of(where, *lines, imports=("import torch",))
