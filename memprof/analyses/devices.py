"""The devices of a run, and the one that a question is about."""

from weakref import WeakKeyDictionary

import numpy as np

from memprof.errors import InputError
from memprof.inference import Ledger, Rows, level_at
from memprof.trace import Ooms

_ranked: WeakKeyDictionary[Ledger, list[str]] = WeakKeyDictionary()


def devices(ledger: Ledger) -> list[str]:
    """Accelerators by falling peak, then the CPU. The first is the default."""
    if ledger not in _ranked:
        used = np.append(ledger.trace.allocations.device, ledger.trace.ooms.device)
        codes = np.unique(np.append(used, ledger.rows.device))
        names: list[str] = ledger.strings.decode(codes[codes >= 0]) or ["cpu"]
        accelerators = sorted(name for name in names if name != "cpu")
        if len(accelerators) > 1:
            accelerators.sort(key=lambda name: -_highest(ledger, name))
        _ranked[ledger] = accelerators + ["cpu"] * ("cpu" in names)
    return list(_ranked[ledger])


def choose(ledger: Ledger, device: object) -> str:
    """A kind with no number, such as `cuda` or `gpu`, is the fullest of its kind."""
    present = devices(ledger)
    if device is None:
        return present[0]
    name = str(device).strip().lower()
    kind, _, index = (f"gpu:{name}" if name.isdecimal() else name).partition(":")
    for each in present:
        own_kind, _, own_index = each.lower().partition(":")
        is_of_kind = kind == own_kind or (kind == "gpu" and each != "cpu")
        if is_of_kind and index in ("", own_index or "0"):
            return each
    raise InputError(
        f"This profile has no memory on the device {str(device)!r}. "
        f"Choose one of: {', '.join(present)}."
    )


def rows_on(ledger: Ledger, device: str) -> Rows:
    own = ledger.rows.device == ledger.strings.find(device)
    return ledger.rows if own.all() else ledger.rows.take(own)


def failures_on(ledger: Ledger, device: str) -> Ooms:
    """One whose device the profiler hid is taken for the default's."""
    failures, find = ledger.ooms, ledger.strings.find
    named = np.where(failures.device < 0, find(devices(ledger)[0]), failures.device)
    return failures.take(named == find(device))


def _highest(ledger: Ledger, device: str) -> int:
    rows = rows_on(ledger, device)
    return int(level_at(rows, rows.start).max(initial=0))
