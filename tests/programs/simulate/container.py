"""Runs Python with some system calls forbidden, as a container does.

container.py unshare,landlock,ptrace ARGUMENTS...
"""

import ctypes
import errno
import os
import struct
import sys

CALLS = {"unshare": 272, "landlock": 444, "ptrace": 101}
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
program = [(LOAD, 0, 0, 0)]
for name in filter(None, sys.argv[1].split(",")):
    program += [(IF_EQUAL, 0, 1, CALLS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
program.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_long(0)
assert prctl(38, 1, zero, zero, zero) == 0  # no new privileges
assert prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), zero, zero) == 0
os.execv(sys.executable, [sys.executable, *sys.argv[2:]])
