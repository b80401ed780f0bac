"""Reads a frame's variables without side effects.

Before Python 3.13, `frame.f_locals` copies them to a dictionary that the frame keeps. A tensor
would outlive its `del` there, and a debugger's next stop would write the copy back.
"""

import ctypes
import sys
from contextlib import suppress
from types import CellType, CodeType, FrameType


def variables(frame: FrameType) -> dict[str, object]:
    found = {}
    for slot, name in enumerate(_names(frame.f_code)):
        with suppress(NameError, ValueError):  # the variable is unbound
            if name.isidentifier():
                found[name] = _read(frame, slot, name)
    return found


def _names(code: CodeType) -> list[str]:
    return [*dict.fromkeys(code.co_varnames + code.co_cellvars), *code.co_freevars]


if sys.version_info >= (3, 12):
    _get = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))

    def _read(frame: FrameType, slot: int, name: str) -> object:
        return _get(frame, name)

else:
    # Python 3.11 has no API for this, but its frame layout will not change again.
    class _Running(ctypes.Structure):
        _fields_ = (
            ("function_and_namespaces", ctypes.c_void_p * 4),
            ("code", ctypes.c_void_p),
            ("links", ctypes.c_void_p * 3),
            ("top", ctypes.c_int),  # of the slots in use, or -1 while it runs
            ("flags", ctypes.c_char * 2),
            ("slots", ctypes.py_object * (1 << 20)),
        )

    class _Frame(ctypes.Structure):
        _fields_ = (
            ("head", ctypes.c_char * object.__basicsize__),
            ("back", ctypes.c_void_p),
            ("running", ctypes.POINTER(_Running)),
        )

    def _read(frame: FrameType, slot: int, name: str) -> object:
        view, code = _Frame.from_address(id(frame)), id(frame.f_code)
        # There is no call until the slot is read, so no other thread can end the frame meanwhile.
        running = view.running[0]
        if running.code != code or 0 <= running.top <= slot:
            raise NameError(name)
        value = running.slots[slot]
        return value.cell_contents if type(value) is CellType else value
