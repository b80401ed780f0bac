"""Builds memprof/storage/format7.zip from the last release that wrote format 7.

Formats 1 to 7 name a labelled row by its number, and the numbers of estimated and predicted rows
depend on all of that release's inference. The zip holds the part of it that can change a number,
so that today's inference is free to differ. Run this in a clone with the whole history.
"""

import ast
import re
import subprocess
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

RELEASE, PACKAGE = "3f9d64a", "memprof_format7"
ROOT = Path(__file__).parents[1]
TARGET = ROOT / "memprof" / "storage" / "format7.zip"
ENTRY = """
import numpy as np
from memprof.ledger.building import build
from memprof.predict.change import Change
from memprof.predict.step.building import replayable
from memprof.trace.columns import Strings
from memprof.trace.model import Evidence, Trace

def added_rows(manifest, tables, texts):
    facts = "source start end capacity is_expandable rank simulation".split()
    ledger = build(Trace(
        **{name: manifest.get(name) for name in facts},
        **{name: kind.of(**tables.get(name, {})) for name, kind in Trace.table_types().items()},
        evidence=frozenset(map(Evidence, manifest["evidence"])),
        strings=Strings(texts),
        edition=manifest.get("edition", 1),
    ))
    recorded, decode = len(ledger.trace.allocations), ledger.strings.decode
    rows = ledger.rows.take(ledger.rows.id >= recorded)
    columns = [decode(rows.device), rows.bytes.tolist(), rows.start.tolist(), rows.end.tolist()]
    columns += map(decode, (rows.category, rows.module, rows.shape, rows.dtype))
    estimated = dict(zip(rows.id.tolist(), zip(*columns)))
    changes = [Change.of(**each) for kind, each in manifest["edits"] if kind == "what_if"]
    labelled = (each["ids"] for kind, each in manifest["edits"] if kind == "relabel")
    if not changes or all(max(ids, default=0) < len(ledger.rows) for ids in labelled):
        return estimated, {}
    step = Change.combine(changes).apply(replayable(ledger))
    # Release 1 also showed recomputed weights and workspaces, which have ids here but no lifetime.
    was_shown = step.exists | (ledger.trace.edition == 1)
    ids = np.flatnonzero(was_shown & (step.tensors.id >= len(ledger.rows)))
    ids = ids[np.lexsort((step.tensors.start[ids], ~step.exists[ids]))]
    rows = step.tensors.take(ids)
    columns = [np.where(c < recorded, c, -1)[ids].tolist() for c in (step.like, step.owner)]
    columns += map(decode, (rows.phase, rows.category, rows.module))
    columns += rows.step.tolist(), rows.bytes.tolist()
    return estimated, dict(zip(ids.tolist(), zip(*columns)))
"""
# The cuts below change no row that the entry returns. After any change to them, compare with the
# real releases on many files: the tests have only a few.
# Whole modules. The graph builder is the release's own, on networkx's public API.
REPLACED = {
    "memprof": ENTRY,
    "memprof.analyses.peak": "from memprof.analyses.devices import choose as find_peak",
    "memprof.graph.bulk": """
import networkx as nx

class Builder:
    def __init__(self):
        self.graph, self._nodes = nx.DiGraph(), []
        self.successors, self.predecessors = self.graph.succ, self.graph.pred

    def add_nodes(self, nodes, attributes):
        self._nodes += nodes
        self.graph.add_nodes_from(zip(nodes, attributes))
        return len(self._nodes) - len(nodes)

    def add_edges(self, tails, heads, attributes):
        ends = each(self._nodes, tails), each(self._nodes, heads)
        self.graph.add_edges_from(zip(*ends, attributes))

def each(items, rows):
    return [items[row] for row in rows.tolist()]
""",
}

# Statements, by module and by how they start. Most of them serve only notes and findings.
DROPPED = {
    "analyses.devices": ("name = str(", "kind, _, index =", "for each in present", "raise "),
    "analyses.findings.scene": ("self.done_at =", "self.at_peak =", "self.turn_ends ="),
    "graph.places": ("seems_so =", "self.is_own =", "self.frame_caller =", "self.op_source ="),
    "categories.sizes": ("reason =",),
    "predict.axes.batch": ("self.other_shapes =", "guessed", "self.is_guessed"),
    "predict.changes.no_grad": ("may_differ", "saved =", "if (size :="),
    "predict.changes.accumulate": ("is_unsure =",),
    "predict.step.model": ("recomputed_ns:", "notes:", "doubts:"),
    "ledger.model": ("ooms:", "notes:", "partial:", "prediction:", "part:", "is_edited:"),
}
# Expressions, by module; None removes one. `_ends_backward` and three of the passes act only on
# traces without operators, whose added rows depend on no label. `find_last_activations` turns
# unknown rows into activations, and neither an estimate nor a lifetime reads those labels.
SUBSTITUTED = {
    "analyses.findings.scene": {"self.peak.device": "self.peak"},
    "categories.inferred.gradients": {
        "_ends_backward(run, labels.of(Category.TEMPORARY))": "False"
    },
    "categories.passes": {
        "inferred.infer_accumulated": None,
        "inferred.infer_layers": None,
        "inferred.infer_by_stacks": None,
        "failed.find_last_activations": None,
    },
    "ledger.building": {"is_worked_around(run)": "None"},
    "predict.changes.checkpoint": {
        "replace(step, recomputed_ns=step.recomputed_ns + _cost(step, regions))": "step"
    },
    "predict.modules": {"self._no_match(pattern)": "InputError"},
}
UNREAD_COLUMNS = {"reason", "scope", "caller", "holder", "input_shapes", "backend"}
UNREAD_FIELDS = {"ooms", "notes", "partial"}  # of the ledger


class Cuts(ast.NodeTransformer):
    """Applies the tables above to one module, and removes notes, reasons and error messages."""

    def __init__(self, module: str) -> None:
        self.module = module.removeprefix("memprof.")
        self.dropped = DROPPED.get(self.module, ())
        self.substituted = SUBSTITUTED.get(self.module, {})

    def visit(self, node: ast.AST) -> Any:
        is_listed = isinstance(node, ast.stmt | ast.expr) and (self.dropped or self.substituted)
        source = ast.unparse(node) if is_listed else ""
        if isinstance(node, ast.stmt) and source.startswith(self.dropped):
            return None
        if source in self.substituted:
            new = self.substituted[source]
            return new and ast.parse(new, mode="eval").body
        return super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name in ("saying", "doubting"):
            return node.func.value
        if name.endswith("Error"):
            node.args = []
        if name in ("give", "adding"):
            node.args[1] = ast.Constant("")
        if self.module in ("ledger.building", "ledger.older"):
            unread = UNREAD_COLUMNS | UNREAD_FIELDS
            node.keywords = [each for each in node.keywords if each.arg not in unread]
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.expr:
        pairs = [
            (key and self.visit(key), key, v) for key, v in zip(node.keys, node.values, strict=True)
        ]
        kept = [(new, self.visit(value)) for new, old, value in pairs if new or not old]
        return ast.Dict([key for key, _ in kept], [value for _, value in kept])

    def visit_Assign(self, node: ast.Assign) -> ast.stmt | None:
        self.generic_visit(node)
        return None if ast.unparse(node) == "step = step" else node

    def visit_If(self, node: ast.If) -> ast.stmt | None:
        self.generic_visit(node)
        return node if node.body else None


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", ROOT, *arguments], text=True)


def _names(statement: ast.stmt) -> list[str]:
    """Those that a statement at the top of a module defines."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [each.asname or each.name for each in statement.names]
    stored = (each for each in ast.walk(statement) if isinstance(each, ast.Name))
    return [each.id for each in stored if isinstance(each.ctx, ast.Store)]


class Release:
    """Finds the definitions and methods that the entry can reach."""

    def __init__(self) -> None:
        files = _git("ls-tree", "-r", "--name-only", RELEASE, "memprof").split()
        self.files = {
            re.sub(r"(/__init__)?\.py$", "", file).replace("/", "."): file
            for file in files
            if file.endswith(".py")
        }
        self.trees: dict[str, ast.Module] = {}
        self.used: set[tuple[str, str]] = set()
        self.attributes: set[str] = set()
        self.methods: list[tuple[str, ast.FunctionDef]] = []  # that nothing has named yet
        self.use("memprof", "added_rows")
        while called := [each for each in self.methods if self.is_called(each[1])]:
            self.methods = [each for each in self.methods if each not in called]
            for module, method in called:
                self.visit(module, method)

    def tree(self, module: str) -> ast.Module:
        if module not in self.trees:
            source = REPLACED.get(module) or _git("show", f"{RELEASE}:{self.files[module]}")
            self.trees[module] = Cuts(module).visit(ast.parse(source))
            if "." in module:
                self.tree(module.rpartition(".")[0])
        return self.trees[module]

    def is_called(self, method: ast.FunctionDef) -> bool:
        return method.name in self.attributes or method.name.startswith("__")

    def imports(self, module: str, name: str) -> Iterator[tuple[str, str]]:
        for each in self.tree(module).body:
            if isinstance(each, ast.ImportFrom) and each.module in self.files:
                yield from (
                    (each.module, a.name) for a in each.names if (a.asname or a.name) == name
                )

    def use(self, module: str, name: str) -> None:
        if (module, name) in self.used:
            return
        self.used.add((module, name))
        for origin, own in self.imports(module, name):
            self.tree(f"{origin}.{own}") if f"{origin}.{own}" in self.files else self.use(
                origin, own
            )
        for statement in self.tree(module).body:
            if name in _names(statement):
                self.visit(module, statement)

    def visit(self, module: str, node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            self.use(module, node.id)
        elif isinstance(node, ast.Attribute):
            self.attributes.add(node.attr)
            for origin, own in self.imports(module, getattr(node.value, "id", "")):
                if f"{origin}.{own}" in self.files:
                    self.use(f"{origin}.{own}", node.attr)
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
        elif isinstance(node, ast.arg):
            node.annotation = None
        for child in ast.iter_child_nodes(node):
            if isinstance(node, ast.ClassDef) and isinstance(child, ast.FunctionDef):
                self.methods.append((module, child))
            else:
                self.visit(module, child)

    def source(self, module: str) -> str:
        body = []
        for statement in self.trees[module].body:
            if not any((module, name) in self.used for name in _names(statement)):
                continue
            if isinstance(statement, ast.Import | ast.ImportFrom):
                pairs = zip(statement.names, _names(statement), strict=True)
                statement.names = [each for each, name in pairs if (module, name) in self.used]
            elif isinstance(statement, ast.ClassDef):
                kept = [each for each in statement.body if (module, each) not in self.methods]
                statement.body = kept or [ast.Pass()]
            body.append(statement)
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
                    node.body = node.body[1:] or [ast.Pass()]
        text = ast.unparse(ast.Module(body, []))
        return re.sub(r"(?m)^from memprof\b", f"from {PACKAGE}", text)


def sources() -> dict[str, str]:
    release = Release()
    return {
        release.files[module].replace("memprof", PACKAGE, 1): release.source(module)
        for module in sorted(release.trees)
    }


if __name__ == "__main__":
    with zipfile.ZipFile(TARGET, "w") as archive:
        for name, text in sources().items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED, 9)
