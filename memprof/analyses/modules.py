"""Module names: folding repeated layers, and finding the class of a module that is only
numbered."""

import re
from collections import defaultdict

from memprof.inference import AllocationTable
from memprof.semantics.trace_patterns import class_of_label
from memprof.trace.columns import group_ids

_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")


def folded(module: str) -> str:
    return _INDEX.sub("*", module)


def module_classes(table: AllocationTable) -> dict[str, str]:
    """Returns the class name of each module whose name ends in a number, and of each folded name
    whose modules all share one class."""
    calls, decode = table.trace.calls, table.strings.decode
    calls = calls.take(calls.name >= 0)
    calls = calls.take(group_ids(calls.name)[1])
    classes = defaultdict(set)
    for name, label in zip(decode(calls.name), decode(calls.label), strict=True):
        if name.rpartition(".")[2].isdigit():
            for each in (name, folded(name)):
                classes[each].add(class_of_label(label))
    return {name: own.pop() for name, own in classes.items() if len(own) == 1}
