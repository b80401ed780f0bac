"""The findings' fixes, as options. They are free."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from memprof.analyses.findings.context import Finding
from memprof.graph.matching import scopes_named
from memprof.predict.advice.code import Code
from memprof.predict.advice.names import Names
from memprof.predict.advice.option import Cost, Option
from memprof.predict.change import Change
from memprof.predict.changes.cache import drop_cache
from memprof.predict.changes.release import release, with_variables
from memprof.predict.step import Step
from memprof.semantics.optimizers import STEP
from memprof.trace import NONE, pick
from memprof.trace.columns import mask_of

NO_CACHE = Code.of(
    "Once, before the loop: no key-value cache, in nested configs either.",
    "for module in model.modules():",
    '    if hasattr(getattr(module, "config", None), "use_cache"):',
    "        module.config.use_cache = False",
)
_TITLES = {
    "held": "free {}",
    "leak": "stop the leak in {}",
    "view": "free the storage behind {}",
    "gathered": "reduce each result before it goes into {}",
    "old_gradients": "free the gradients before the next forward pass",
    "recast": "cast each weight once",
    "upcast": "compute only the slice that is read",
}
_UNNAMED = {"gathered": "the list that gathers them", "leak": "what each step keeps"}


def fixes(step: Step, names: Names, findings: Sequence[tuple[str, Finding]]) -> Iterator[Option]:
    if unused := [each for kind, each in findings if kind == "no_grad"]:
        code = _no_grad_code(step, names, unused)
        yield Option(
            "build no graph where backward never comes", Cost.FREE, code, Change(no_grad=True)
        )
    for kind, each in findings:
        if each.is_needless_cache and _can_turn_off(step, names):
            yield Option("turn the key-value cache off", Cost.FREE, NO_CACHE, edits=(drop_cache,))
        elif each.release:
            yield _releasing(step, kind, each)


def _can_turn_off(step: Step, names: Names) -> bool:
    """The cache is that of transformers, starts empty in each pass, and is `model`'s."""
    facts, table = step.facts, step.facts.table
    modules = table.strings.decode(np.unique(table.rows.module[facts.is_cache]))
    is_extended = pick(facts.changes_state, table.rows.maker[facts.is_cache], False).any()
    return bool(modules) and not is_extended and all(map(names.can_reach, modules))


def _releasing(step: Step, kind: str, found: Finding) -> Option:
    assert found.release
    fix, table = found.release, step.facts.table
    if kind in ("leak", "gathered"):
        fix = with_variables(step, fix, fix.end)
    title = _TITLES[kind].format(found.holder or _UNNAMED.get(kind, "what is held"))
    if found.source and kind != "old_gradients":
        title += f", from {found.source}"
    code = Code.of(f"In your script: {found.fix}")
    if kind == "old_gradients" and len(scopes_named(table.trace, STEP)):
        where = "Right after optimizer.step(), in place of the zero_grad that you have."
        code = Code.of(where, "optimizer.zero_grad(set_to_none=True)")
    return Option(title, Cost.FREE, code, edits=(partial(release, fix=fix),))


def _no_grad_code(step: Step, names: Names, findings: list[Finding]) -> Code:
    """A module that never trains can be switched for good. Any other call needs a `with` block."""
    table, unused = step.facts.table, step.facts.unused
    module = table.run_index.places.call_module
    is_unused = mask_of(unused.call, len(module))
    own = np.isin(module, module[is_unused]) & step.facts.modules.has_run
    is_bare = unused.ops & (table.trace.ops.call == NONE)
    chosen = list(dict.fromkeys(table.strings.decode(module[is_unused])))
    has_bare_pass = is_bare[table.rows.maker[np.concatenate([f.rows for f in findings])]].all()
    if has_bare_pass or (own & ~is_unused).any() or not all(map(names.can_reach, chosen)):
        edits = (f"In your script: {each.fix}" for each in findings)
        return sum(map(Code.of, edits), Code())
    places = ", ".join(dict.fromkeys(filter(None, (each.source for each in findings))))
    where = f"Once, before the first call. If it trains later, put only {places or 'that call'} "
    where += "under `with torch.no_grad():`."
    lines = ["model.forward = torch.no_grad()(model.forward)"]
    if chosen != [names.root]:
        lines = [*names.loop(chosen), "    module.forward = torch.no_grad()(module.forward)"]
    return Code.of(where, *lines, imports=("import torch",))
