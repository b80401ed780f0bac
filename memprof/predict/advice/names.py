"""Spelling, in code, the way from `model` to some of its modules."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from memprof.ledger import Ledger
from memprof.predict.advice.code import WIDTH
from memprof.trace import NONE


class Names:
    def __init__(self, ledger: Ledger) -> None:
        calls, decode = ledger.trace.calls, ledger.strings.decode
        codes, first = np.unique(ledger.structure.places.call_module, return_index=True)
        self._label: dict[str, str] = dict(
            zip(decode(codes), decode(calls.label[first]), strict=True)
        )
        self._named = set(decode(np.unique(calls.name[calls.name >= 0])))
        # A further model goes by its class.
        self._others = {
            name
            for name in decode(np.unique(calls.name[(calls.parent == NONE) & (calls.name >= 0)]))
            if self.class_of(name) in (name, name.rpartition("_")[0])
        }

    def class_of(self, name: str) -> str:
        return self._label[name].rpartition("_")[0]

    def is_named(self, name: str) -> bool:
        """As `get_submodule` knows it. One that is made inside `forward` is not."""
        return name in self._named and name.partition(".")[0] not in self._others

    def can_reach(self, name: str) -> bool:
        return self.is_named(name) or not self._named

    def loop(self, names: Sequence[str]) -> list[str]:
        """Lines that end in the head of a loop, with each of these as `module`."""
        if self._named:
            lists = _lists(names)
            lines = [f"names {'+=' if at else '='} {each}" for at, each in enumerate(lists)]
            return [*lines, "for module in map(model.get_submodule, names):"]
        # Only classes are known, and each instance's number in calling order.
        numbers = defaultdict(list)
        for name in names:
            numbers[self.class_of(name)].append(int(self._label[name].rpartition("_")[2]))
        lines = ["chosen = []"]
        for kind, own in numbers.items():
            lines += [
                f"found = [m for m in model.modules() if type(m).__name__ == {_quoted(kind)}]"
            ]
            lines += [f"chosen += [found[i] for i in {_numbers(own)}]"]
        return [*lines, "for module in chosen:"]


def _lists(names: Sequence[str]) -> list[str]:
    """Numbered ones as a comprehension for each parent, and the rest as they are."""
    numbered, rest = defaultdict(list), []
    for name in names:
        last = name.rpartition(".")[2]
        if last.isdecimal() and last == str(int(last)) and not {"{", "}", "\\"} & set(name):
            numbered[name.removesuffix(last)].append(int(last))
        else:
            rest.append(name)
    rest += [f"{parent}{own[0]}" for parent, own in numbered.items() if len(own) == 1]
    found = [
        f"[f{_quoted(parent + '{i}')} for i in {_numbers(own)}]"
        for parent, own in numbered.items()
        if len(own) > 1
    ]
    line: list[str] = []
    for each in map(_quoted, rest):
        if line and len(", ".join([*line, each])) > WIDTH - len("names += []"):
            found.append(f"[{', '.join(line)}]")
            line = []
        line.append(each)
    return found + [f"[{', '.join(line)}]"] * bool(line)


def _numbers(numbers: list[int]) -> str:
    low, high = min(numbers), max(numbers) + 1
    if sorted(numbers) != list(range(low, high)):
        return str(sorted(numbers))
    return f"range({low}, {high})" if low else f"range({high})"


def _quoted(text: str) -> str:
    return f'"{text}"' if repr(text) == f"'{text}'" and '"' not in text else repr(text)
