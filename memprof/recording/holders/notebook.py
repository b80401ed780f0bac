"""The references that IPython keeps on the user's behalf: cells' values, and the last error."""

import sys
from collections.abc import Iterator
from typing import Any

from memprof.readers.live.cells import ipython_shell
from memprof.recording.holders import introspection
from memprof.recording.holders.naming import Path
from memprof.trace.referrers import Referrer, ReferrerKind

_LAST_ERROR = ("last_exc", "last_value", "last_traceback")
_RECENT_OUTPUTS = ("_", "__", "___")
_TRACEBACK, _DEBUGGER = "get_ipython().InteractiveTB.tb", "get_ipython().InteractiveTB.pdb"


def own_variables(space: dict[Any, Any]) -> dict[Any, Any]:
    """Returns the globals in `space`, without those that IPython put there."""
    if space is not _namespace():
        return space
    shell, found = _attributes(ipython_shell()), dict(dict.items(space))
    hidden, hook = shell.get("user_ns_hidden", {}), _attributes(shell.get("displayhook"))
    hidden = {name: hook.get(name) for name in _RECENT_OUTPUTS} | hidden
    return {name: value for name, value in found.items() if hidden.get(name, space) is not value}


def roots() -> Iterator[tuple[object, Path]]:
    """Yields the last error wherever it is kept, and the value of each cell."""
    for name, value in _last_error().items():
        path = Path.root(name, kind=ReferrerKind.LAST_ERROR)
        if name == _DEBUGGER:  # it keeps the frames that `%debug` showed
            path = path._replace(text="the debugger's last stop", is_final=True)
            yield [*_attributes(value).values()], path
        elif name == _TRACEBACK:
            yield value, path._replace(text="the last error", is_expression=False)
        else:
            yield value, path
    outputs = _namespace().get("_oh")
    numbered = list(outputs.items()) if type(outputs) is dict else []
    for number, value in {id(value): (number, value) for number, value in numbered}.values():
        yield value, Path.root(f"Out[{number}]", kind=ReferrerKind.CELL_OUTPUT)


def error_places() -> list[Referrer]:
    return [Referrer(name, None, ReferrerKind.LAST_ERROR) for name in _last_error()]


def _last_error() -> dict[str, object]:
    """Returns what keeps the last error or its frames, by the expression that names it."""
    printer = _attributes(_attributes(ipython_shell()).get("InteractiveTB"))
    found = {f"sys.{name}": vars(sys).get(name) for name in _LAST_ERROR}
    found |= {_TRACEBACK: printer.get("tb"), _DEBUGGER: printer.get("pdb")}
    return {name: value for name, value in found.items() if value is not None}


def _namespace() -> dict[Any, Any]:
    shell = ipython_shell()
    return shell.user_ns if shell else {}


def _attributes(instance: object) -> dict[str, Any]:
    """Returns an object's attributes, including those that it declares with traitlets."""
    own = introspection.namespace(instance) or {}
    return {**own, **own.get("_trait_values", {})}
