"""Calls `detach()` or `clone()` on what a container, a variable or an attribute gains."""

import ast
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from memprof.analyses.findings.context import Finding, FindingContext, Release
from memprof.analyses.findings.holders import is_held_as
from memprof.analyses.findings.script_edits import ScriptEdit
from memprof.analyses.findings.view import view_taken_at
from memprof.predict.changes.release import release
from memprof.predict.patch.gradient_flow import GradientFlow
from memprof.predict.patch.script import Placed, Script
from memprof.predict.patch.source import CannotEdit, SourceFile
from memprof.predict.patch.syntax import FUNCTIONS, bound_names, last_name
from memprof.predict.step.release_times import last_readers
from memprof.predict.step.variables import VariableTracker
from memprof.trace import BEFORE, NEVER, NONE, HoldKind, Mask, pick
from memprof.trace.columns import scatter_max
from memprof.trace.names import ANY_ITEM

_DETACH = "detach()"
_ADDS_ITEM = {"append", "appendleft", "add", "insert", "put"}
# Calls whose result is no tensor, or is a new one that has neither a graph nor a larger storage.
_HARMLESS = {"item", "tolist", "len", "int", "str", "zeros", "ones", "empty", "tensor", "full"}
_HARMLESS |= {"zeros_like", "ones_like", "size"}
_Steps = list[object]  # the keys of subscripts, with ... for any key


class _Site(NamedTuple):
    file: SourceFile
    target: ast.expr
    value: ast.expr


def call_on_added(script: Script, finding: Finding, edit: ScriptEdit) -> Placed:
    """The recording shows that the holder gains tensors. If only one expression that ran can be
    the source of those, it is a tensor."""
    sites = list(_sites(script, edit))
    sites = [e for e in sites if script.block_has_run(e.file, e.file.statement_of(e.value))]
    if len(sites) != 1:
        places = ", ".join(each.file.place(each.value) for each in sites)
        raise CannotEdit(
            f"several values go into `{edit.target}`, at {places}"
            if sites
            else f"the source does not show which value goes into `{edit.target}`"
        )
    file, target, value = sites[0]
    assert finding.release
    is_here = script.ops_in(file, [file.statement_of(value)])
    if edit.text == _DETACH:
        if GradientFlow(script).reaches_backward(file, target):
            raise CannotEdit(f"backward may run on what `{edit.target}` holds")
        fix = _without_roots(script.context, finding.release, edit)
        replay = partial(release, fix=_until_graph_is_dropped(script.context, fix, is_here))
    else:
        replay = partial(release, fix=_after_copy(script.context, finding.release, is_here))
    summary = f"{file.place(value)}: `.{edit.text}` on what goes into `{ast.unparse(target)}`"
    return Placed(file.call_method(value, edit.text), summary, replay)


def _sites(script: Script, edit: ScriptEdit) -> Iterator[_Site]:
    try:
        holder, steps = _split(ast.parse(edit.target.replace(ANY_ITEM, "[...]"), mode="eval").body)
    except (SyntaxError, ValueError):
        return
    for file, node in script.nodes():
        for target, value, is_item in _stores(node):
            base, own = _split(target)
            own += [...] * is_item
            if not _is_holder(file, base, holder, edit.function) or len(own) > len(steps):
                continue
            if all(map(_may_equal, own, steps)):
                rest = steps[len(own) :]
                found = _values(value, rest, edit.text, is_new=isinstance(node, ast.Assign))
                yield from (_Site(file, target, each) for each in found)


def _stores(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr, bool]]:
    """Yields a target, its new value, and whether that becomes an item of the target."""
    match node:
        case ast.Assign(targets, value):
            yield from ((each, value, False) for each in targets)
        case (
            ast.AugAssign(target=target, value=value)
            | ast.AnnAssign(target=target, value=ast.expr() as value)
            | ast.Call(ast.Attribute(target, "extend" | "update"), [value])
        ):
            yield target, value, False
        case ast.Call(ast.Attribute(target, method), [*_, value]) if method in _ADDS_ITEM:
            yield target, value, True


def _split(node: ast.expr) -> tuple[ast.expr, _Steps]:
    """Splits `a.b['c'][i]` into `a.b` and its keys."""
    steps: _Steps = []
    while True:
        match node:
            case ast.Subscript(node, key) | ast.Call(ast.Attribute(node, "setdefault"), [key, _]):
                steps.insert(0, _key(key))
            case _:
                return node, steps


def _key(node: ast.expr | None) -> object:
    return node.value if isinstance(node, ast.Constant) else ...


def _may_equal(one: object, other: object) -> bool:
    return one is ... or other is ... or one == other


def _is_holder(file: SourceFile, node: ast.expr, holder: ast.expr, function: str) -> bool:
    if type(node) is not type(holder) or last_name(node) != last_name(holder):
        return False
    if not isinstance(node, ast.Name):
        return isinstance(node, ast.Attribute)
    for scope in (each for each in file.ancestors(node) if isinstance(each, FUNCTIONS)):
        declared = (e.names for e in ast.walk(scope) if isinstance(e, ast.Global | ast.Nonlocal))
        if node.id in bound_names([scope.args]) or scope.name == function.rpartition(".")[2]:
            return True
        if node.id in bound_names([scope]).difference(*declared):
            return False
    return not function


def _values(value: ast.expr, steps: _Steps, call: str, is_new: bool) -> Iterator[ast.expr]:
    """Yields the parts of `value` that `steps` lead to, except those that need no `call`."""
    pending = [(value, steps)]
    while pending:
        node, steps = pending.pop()
        match node:
            case ast.IfExp(_, one, other) | ast.BoolOp(_, [one, other]):
                pending += [(one, steps), (other, steps)]
            case ast.Constant() | ast.JoinedStr() | ast.Attribute(attr="shape"):
                pass
            case ast.Call() if not steps and (
                last_name(node) in {*_HARMLESS, call.removesuffix("()")}
                or ast.unparse(node.func) == "float"
            ):
                pass
            case ast.List(items) | ast.Tuple(items) if steps:
                pending += [
                    (e, steps[1:]) for at, e in enumerate(items) if _may_equal(at, steps[0])
                ]
            case ast.Dict(keys, items) if steps:
                pairs = zip(keys, items, strict=True)
                pending += [(e, steps[1:]) for k, e in pairs if k and _may_equal(_key(k), steps[0])]
            case ast.ListComp(item) | ast.GeneratorExp(item) | ast.DictComp(_, item) if steps:
                pending.append((item, steps[1:]))
            case ast.BinOp(left, ast.Add(), right) if steps:
                pending += [(left, steps), (right, steps)]
            case _ if not steps:
                yield node
            case _ if not is_new:
                raise CannotEdit(f"`{ast.unparse(node)}` is not itself the tensor")


def _without_roots(context: FindingContext, fix: Release, edit: ScriptEdit) -> Release:
    """A detached tensor stays in its container. So does one from the same site that no search saw.
    Tensors from steps that were not recorded have no site."""
    is_root = is_held_as(context, context.rows.hold, HoldKind.TENSOR_WITH_GRAPH)
    is_root &= context.strings.where(context.rows.holder, lambda name: edit.target in name)
    is_root &= ANY_ITEM in edit.target
    is_root |= np.isin(context.site, context.site[is_root & (context.rows.maker >= 0)])
    is_freed = ~is_root[fix.rows]
    return fix._replace(rows=fix.rows[is_freed], end=fix.end[is_freed])


def _until_graph_is_dropped(context: FindingContext, fix: Release, is_here: Mask) -> Release:
    """Without the holder, a saved tensor lives while a variable has it, or has any result that was
    computed from it. `is_here` marks the operators of the edited statement."""
    table, run, rows = context.table, context.run, context.rows
    ops, uses = context.trace.ops, context.trace.uses
    readers = last_readers(table)
    until = VariableTracker(run, readers, include_containers=False).until
    until = np.maximum(until, pick(ops.end, readers, BEFORE) + 1)[: len(rows)]
    in_graph = run.autograd.makes_node & (run.autograd.node < 0)
    made = np.flatnonzero(pick(in_graph & ~is_here, rows.maker, False))
    node_until = np.maximum(scatter_max(rows.maker[made], until[made], len(ops), BEFORE), ops.end)
    # The statement's result is detached, so no graph leads from it to what runs later.
    execution = np.cumsum(np.diff(is_here, prepend=False))
    links = uses.take(in_graph[uses.op] & pick(in_graph, rows.maker[uses.allocation], False))
    makers = rows.maker[links.allocation]
    is_linked = ~is_here[makers] | (execution[makers] == execution[links.op])
    consumers, makers = (each[is_linked][::-1].tolist() for each in (links.op, makers))
    for op, maker in zip(consumers, makers, strict=True):
        node_until[maker] = max(node_until[maker], node_until[op])
    saves = run.saves.take((run.saves.node == NONE) & (run.saves.forward >= 0))
    saved_until = scatter_max(saves.allocation, node_until[saves.forward], len(rows), BEFORE)
    end = np.minimum(np.maximum(until, saved_until), rows.end)
    # Steps that were not recorded would leave nothing.
    gaps = context.trace.gaps
    end = np.minimum(end, np.append(gaps.start, NEVER)[gaps.window_at(rows.start)])
    return fix._replace(end=np.where(readers[fix.rows] >= 0, end[fix.rows], BEFORE))


def _after_copy(context: FindingContext, fix: Release, is_here: Mask) -> Release:
    """Returns when the storages are freed. A variable keeps each until the next is taken, as the
    finding assumes. The result of a call is freed at once."""
    uses, ops = context.trace.uses, context.trace.ops
    written = uses.take((uses.writes > 0) & np.isin(uses.allocation, fix.rows))
    taken_at = view_taken_at(context)
    if (ops.start[written.op] > taken_at[written.allocation]).any():
        raise CannotEdit("the view or its storage is changed in place later")
    if pick(is_here, context.rows.maker[fix.rows], False).all():
        return fix._replace(end=taken_at[fix.rows] + 1)
    return fix
