"""Running a program under ptrace, with a handler for chosen system calls of all its processes.

A seccomp filter stops only the chosen calls, so all others run at full speed. If the tracer dies,
the kernel kills the traced processes.
"""

import ctypes
import errno
import os
import signal
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from io import FileIO
from typing import NamedTuple, NoReturn

from memprof.simulation.isolation import libc
from memprof.simulation.isolation.libc import syscall

_PTRACE = 101
_WRITE_WORD, _CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _UNTIL_CALL_RETURNS = 5, 7, 12, 13, 24
_SEIZE, _LISTEN = 0x4206, 0x4208
# Mark the stops at system calls; follow fork, vfork, clone, exec and seccomp; kill on exit.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_EXEC_EVENT, _SECCOMP_EVENT, _STOP_EVENT, _CALL_RETURNED = 4, 7, 128, signal.SIGTRAP | 0x80
_STOPPING = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_ALL_THREADS = 0x40000000

_Registers = ctypes.c_int64 * 27
_RESULT, _NUMBER, _STACK, _ARGUMENTS = 10, 15, 19, (14, 13, 12, 7, 9, 8)
_USUAL_PATH, _LONGEST_PATH = 256, 4096
_RED_ZONE = 128  # bytes below the stack pointer that the program may be using

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_ALLOW, _TRACE, _NOT_IMPLEMENTED = 0x7FFF0000, 0x7FF00000, 0x50000 | errno.ENOSYS
_X86_64, _FILTER_MODE = 0xC000003E, 2
_FIRST_UNKNOWN_CALL = 457  # newer ones may change files, and their callers have fallbacks


@lru_cache(maxsize=1)
def _memory(thread: int) -> FileIO:
    return FileIO(f"/proc/{thread}/mem")


class Call:
    """A system call that a thread is about to make."""

    def __init__(self, thread: int, registers: "ctypes.Array[ctypes.c_int64]") -> None:
        self.thread, self.number = thread, registers[_NUMBER]
        self.arguments: list[int] = [registers[each] for each in _ARGUMENTS]
        self.result: int | None = None  # given to the program in place of the kernel's
        self._free_stack = registers[_STACK] - _RED_ZONE

    def integer(self, index: int) -> int:
        """An argument of C's type `int`."""
        return ctypes.c_int(self.arguments[index]).value

    def descriptor(self, index: int) -> str:
        """The link in /proc to the open file that an argument gives."""
        return f"/proc/{self.thread}/fd/{self.integer(index)}"

    def read(self, address: int, size: int) -> bytes:
        """Gives fewer bytes if the mapping ends."""
        return os.pread(_memory(self.thread).fileno(), size, address)

    def write(self, address: int, content: bytes) -> None:
        """In whole words. The kernel's other ways are closed to a process under Landlock."""
        if rest := -len(content) % 8:
            content += self.read(address + len(content), rest).ljust(rest)
        for index, (word,) in enumerate(struct.iter_unpack("q", content)):
            syscall(_PTRACE, _WRITE_WORD, self.thread, address + 8 * index, word)

    def path(self, index: int) -> str:
        if not (address := self.arguments[index]):
            return ""
        start = self.read(address, _USUAL_PATH)
        whole = start if b"\0" in start else self.read(address, _LONGEST_PATH)
        return os.fsdecode(whole.partition(b"\0")[0])

    def point_at(self, index: int, content: bytes) -> None:
        """Replaces a pointer argument, by way of the unused part of the thread's stack."""
        content += bytes(8 - len(content) % 8)
        self._free_stack = (self._free_stack - len(content)) & ~15
        self.write(self._free_stack, content)
        self.arguments[index] = self._free_stack

    def answer(self, result: int) -> None:
        """Returns `result` to the program without making the call."""
        self.number, self.result = -1, result


class Rule(NamedTuple):
    """Calls `handler`, which may raise OSError to fail the call. With `argument`, it does so only
    if that is at least `least`, and is not `unless`."""

    handler: Callable[[Call], None]
    argument: int | None = None
    least: int = 1
    unless: int | None = None


class Tracer:
    """`refused` are calls that fail as if the kernel lacked them."""

    def __init__(self, rules: Mapping[int, Rule], refused: Sequence[int]) -> None:
        self._rules, self._refused = rules, refused
        self._first = 0
        self._threads: set[int] = set()
        self._returning: dict[int, tuple[list[int], int | None]] = {}
        self._is_ending = False

    def start(self, command: Sequence[str]) -> None:
        """Raises OSError if the program cannot be traced. The process must have one thread."""
        may_start, started = os.pipe()
        failure, failed = os.pipe()
        self._first = os.fork()
        if not self._first:
            os.close(started)
            self._become(command, may_start, failed)
        os.close(may_start)
        os.close(failed)
        with open(started, "wb", buffering=0) as go, open(failure, "rb") as problem:
            try:
                syscall(_PTRACE, _SEIZE, self._first, 0, _OPTIONS)
                _memory(self._first)
            except OSError as error:
                raise OSError(error.errno, f"ptrace: {error.strerror}") from error
            self._threads.add(self._first)
            go.write(b"1")
            if code := problem.read(1)[0]:
                raise OSError(code, f"seccomp: {os.strerror(code)}")

    def _become(self, command: Sequence[str], may_start: int, failed: int) -> NoReturn:
        try:
            if os.read(may_start, 1):
                program = ctypes.create_string_buffer(_filter(self._rules, self._refused))
                header = struct.pack("HP", len(program) // 8, ctypes.addressof(program))
                libc.prctl(libc.SET_SECCOMP, _FILTER_MODE, header)
                os.write(failed, b"\0")
                os.execv(command[0], list(command))
        except OSError as error:
            os.write(failed, bytes([error.errno or errno.EINVAL]))
        finally:
            os._exit(1)

    def wait(self) -> int:
        """Handles calls until the program ends, and kills every process that it leaves behind.
        Returns its exit status, or the negative of its signal."""
        result = -signal.SIGKILL.value
        while True:
            try:
                thread, status = os.waitpid(-1, _ALL_THREADS)
            except ChildProcessError:
                return result
            if os.WIFSTOPPED(status):
                self._threads.add(thread)
                with suppress(ProcessLookupError):  # it has been killed meanwhile
                    self._resume(thread, os.WSTOPSIG(status), status >> 16)
                continue
            _memory.cache_clear()
            self._threads.discard(thread)
            self._returning.pop(thread, None)
            if thread == self._first:
                result = os.waitstatus_to_exitcode(status)
                self.kill()

    def kill(self) -> None:
        self._is_ending = True
        for thread in list(self._threads):
            with suppress(ProcessLookupError):
                os.kill(thread, signal.SIGKILL)

    def _resume(self, thread: int, stop: int, event: int) -> None:
        request, deliver = _CONTINUE, 0
        if self._is_ending:
            os.kill(thread, signal.SIGKILL)
        elif event == _SECCOMP_EVENT:
            request = self._enter_call(thread)
        elif stop == _CALL_RETURNED:
            self._leave_call(thread)
        elif event == _EXEC_EVENT:
            _memory.cache_clear()
            self._returning.pop(thread, None)
        elif event == _STOP_EVENT and stop in _STOPPING:
            request = _LISTEN
        elif not event:
            deliver = stop
        syscall(_PTRACE, request, thread, 0, deliver)

    def _enter_call(self, thread: int) -> int:
        registers = _Registers()
        syscall(_PTRACE, _GET_REGISTERS, thread, 0, registers)
        call = Call(thread, registers)
        original = [call.number, *call.arguments]
        try:
            if rule := self._rules.get(call.number):
                rule.handler(call)
        except OSError as error:
            call.answer(-(error.errno or errno.EIO))
        if call.number == -1:
            _set_registers(thread, registers, [-1, *original[1:]], call.result)
        elif (changed := [call.number, *call.arguments]) != original:
            _set_registers(thread, registers, changed, None)
            self._returning[thread] = original, call.result
            return _UNTIL_CALL_RETURNS
        return _CONTINUE

    def _leave_call(self, thread: int) -> None:
        """Programs rely on a system call leaving its arguments in their registers."""
        registers = _Registers()
        syscall(_PTRACE, _GET_REGISTERS, thread, 0, registers)
        _set_registers(thread, registers, *self._returning.pop(thread))


def _set_registers(
    thread: int, registers: "ctypes.Array[ctypes.c_int64]", call: list[int], result: int | None
) -> None:
    for place, value in zip((_NUMBER, *_ARGUMENTS), call, strict=True):
        registers[place] = value
    if result is not None:
        registers[_RESULT] = result
    syscall(_PTRACE, _SET_REGISTERS, thread, 0, registers)


def _filter(rules: Mapping[int, Rule], refused: Sequence[int]) -> bytes:
    """A BPF program. An instruction is a code, how far to jump if true and if false, and a value.
    The call's number is at offset 0, its architecture at 4, and its arguments from 16."""
    refuse, trace, allow = ((_RETURN, 0, 0, each) for each in (_NOT_IMPLEMENTED, _TRACE, _ALLOW))
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _X86_64), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_UNKNOWN_CALL), refuse]
    for number in refused:
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    for number, rule in rules.items():
        body = [trace]
        if rule.argument is not None and rule.unless is not None:
            body = [(_LOAD, 0, 0, 16 + 8 * rule.argument), (_IF_EQUAL, 1, 0, rule.unless)]
            body += [trace, allow]
        elif rule.argument is not None:
            body = [(_LOAD, 0, 0, 20 + 8 * rule.argument), (_IF_EQUAL, 0, 2, 0)]
            body += [(_LOAD, 0, 0, 16 + 8 * rule.argument), (_IF_AT_LEAST, 0, 1, rule.least)]
            body += [trace, allow]
        program += [(_IF_EQUAL, 0, len(body), number), *body]
    return b"".join(struct.pack("HBBI", *each) for each in [*program, allow])
