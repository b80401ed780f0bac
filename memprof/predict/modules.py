"""The modules that a forward pass ran, chosen by name."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import accumulate

import numpy as np

from memprof.analyses.modules import folded
from memprof.errors import EvidenceError, InputError, MemprofError
from memprof.graph.phases import FORWARD
from memprof.inference import Ledger
from memprof.predict.compiled import HIDDEN, is_compiled, require_eager
from memprof.semantics.marks import class_in
from memprof.trace import Category, Mask
from memprof.trace.columns import group_ids, marked
from memprof.trace.nesting import with_ancestors


def described(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(map(folded, names)))


def _around(name: str) -> list[str]:
    """The names of the modules that it is in, and its own."""
    return list(accumulate(name.split("."), "{}.{}".format))


class Modules:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, calls = ledger, ledger.trace.calls
        if not len(calls):
            require_eager(ledger)
            raise EvidenceError(
                "This needs module names, and this trace has none. Record a model made "
                "of nn.Module with memprof.record(), or with with_stack=True."
            )
        computing = ledger.trace.ops.call[ledger.structure.phases.of_op == FORWARD]
        # Its children may do all the computing.
        self.has_run = with_ancestors(calls.parent, marked(computing, len(calls)))
        codes = ledger.structure.places.call_module[self.has_run]
        self.names: list[str] = ledger.strings.decode(codes[np.sort(group_ids(codes)[1])])

    @cached_property
    def families(self) -> dict[str, list[str]]:
        """The modules that ran, by their names without numbers."""
        found = defaultdict(list)
        for name in self.names:
            found[folded(name)].append(name)
        return dict(found)

    @cached_property
    def layers(self) -> list[str]:
        """The outermost repeated modules that have weights, in calling order. Stages, which differ
        in size and have repeated modules of their own, give way to those."""
        weights, classes = self._weight_bytes(), self._classes()
        repeated = {}
        for pattern, names in self.families.items():
            own = [name for name in names if weights[name]]
            siblings = Counter((name.rpartition(".")[0], classes[name]) for name in own)
            recurring = {kind for (_, kind), count in siblings.items() if count > 1}
            members = [name for name in own if classes[name] in recurring]
            if members and pattern.endswith("*"):
                repeated[pattern] = members
        chosen: dict[str, list[str]] = {}
        for pattern, names in sorted(repeated.items(), key=lambda each: len(each[0])):
            sizes = [weights[name] for name in names]
            has_inner = any(other.startswith(f"{pattern}.") for other in repeated)
            is_stage = has_inner and len(set(sizes)) == len(sizes) and max(sizes) > 2 * min(sizes)
            if not is_stage and not any(pattern.startswith(f"{outer}.") for outer in chosen):
                chosen[pattern] = names
        found = {name for names in chosen.values() for name in names}
        parents = {outer for name in self.names for outer in _around(name)[:-1]}
        found = found & parents or found  # a head's two linear layers are no layers beside blocks
        return [name for name in self.names if name in found]

    def _weight_bytes(self) -> Counter[str]:
        """Of each module, with those of the modules in it."""
        ledger, found = self._ledger, Counter[str]()
        rows = ledger.rows.take(ledger.labelled(Category.PARAMETER))
        for module, size in zip(
            ledger.strings.decode(rows.module), rows.bytes.tolist(), strict=True
        ):
            for name in _around(module or ""):
                found[name] += size
        return found

    def _classes(self) -> dict[str, str]:
        ledger, own = self._ledger, self.has_run
        names = ledger.strings.decode(ledger.structure.places.call_module[own])
        labels = ledger.strings.decode(ledger.trace.calls.label[own])
        return {name: class_in(label) for name, label in zip(names, labels, strict=True)}

    def calls_of(self, patterns: Sequence[str]) -> Mask:
        """A pattern is a module's own name, or else a glob."""
        names, chosen = set(self.names), set()
        for pattern in patterns:
            matches = {pattern} & names or {n for n in names if n and fnmatchcase(n, pattern)}
            if not matches:
                raise self._no_match(pattern)
            chosen |= matches
        module = self._ledger.structure.places.call_module
        return self.has_run & self._ledger.strings.where(module, chosen.__contains__)

    def _no_match(self, pattern: str) -> MemprofError:
        if is_compiled(self._ledger):
            return EvidenceError(f"No module that ran matches {pattern!r}: {HIDDEN}")
        choices = list(dict.fromkeys([*map(folded, self.names), *self.names]))
        near = get_close_matches(pattern, [name for name in choices if name], 6, 0)
        hint = ""
        if not (self._ledger.trace.calls.name >= 0).any():
            hint = " For the names of named_modules(), pass model= or use memprof.record()."
        return InputError(
            f"No module that ran matches {pattern!r}. The nearest are: {', '.join(near)}.{hint}"
        )
