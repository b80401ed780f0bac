"""The modules that a forward pass ran, chosen by name."""

from collections.abc import Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from memprof.analyses.groups import folded
from memprof.errors import EvidenceError, InputError, MemprofError
from memprof.graph.phases import FORWARD
from memprof.ledger import Ledger
from memprof.predict.compiled import HIDDEN, is_compiled, require_eager
from memprof.trace import Mask
from memprof.trace.columns import group_ids, marked
from memprof.trace.nesting import levels


class Modules:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, calls = ledger, ledger.trace.calls
        if not len(calls):
            require_eager(ledger)
            raise EvidenceError(
                "Checkpointing needs module names, and this trace has none. Record a model made "
                "of nn.Module with memprof.record(), or with with_stack=True."
            )
        computing = ledger.trace.ops.call[ledger.structure.phases.of_op == FORWARD]
        self._has_run = marked(computing, len(calls))
        for level in reversed(levels(calls.parent)[1:]):  # its children may do all the computing
            self._has_run[calls.parent[level[self._has_run[level]]]] = True
        codes = ledger.structure.places.call_module[self._has_run]
        self.names: list[str] = ledger.strings.decode(codes[np.sort(group_ids(codes)[1])])

    def calls_of(self, patterns: Sequence[str]) -> Mask:
        """A pattern is a module's own name, or else a glob."""
        names, chosen = set(self.names), set()
        for pattern in patterns:
            matches = {pattern} & names or {n for n in names if n and fnmatchcase(n, pattern)}
            if not matches:
                raise self._no_match(pattern)
            chosen |= matches
        module = self._ledger.structure.places.call_module
        return self._has_run & self._ledger.strings.where(module, chosen.__contains__)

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
