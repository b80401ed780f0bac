"""One pass over the profiler's event tree, copying what matters into plain rows.

This is the hot loop. Each attribute of a torch event costs about a microsecond, so stacks are
read only when an operator needs them, and operators inside an `aten::` operator are not read.
"""

from collections.abc import Iterator
from typing import Any

from torch._C import _profiler

from memprof.readers.events import MemoryEvents
from memprof.readers.live.compiled import GRAPH_MODULE
from memprof.readers.live.names import text_of
from memprof.readers.live.origins import ORIGIN_MARK, Mark
from memprof.readers.live.stacks import PythonCall, Stacks
from memprof.readers.live.tensors import TensorLog, device_name, takes_meta
from memprof.semantics.operators import ATEN, COMPILED
from memprof.semantics.trace_patterns import FAILURE_EVENT, GRAPH_LAUNCH, MEMORY_EVENT, MODULE_CALL
from memprof.trace import NONE, Ops, RecordScope, Strings, progress

_OPERATOR = _profiler._ExtraFields_TorchOp
_ALLOCATION = _profiler._ExtraFields_Allocation
_PYTHON_CALL = _profiler._ExtraFields_PyCall
_BUILTIN_CALL = _profiler._ExtraFields_PyCCall
_BACKEND = _profiler._ExtraFields_Backend
_OUT_OF_MEMORY = _profiler._ExtraFields_OutOfMemory
_KINETO = _profiler._ExtraFields_Kineto
_USER_SCOPE = int(RecordScope.USER_SCOPE)
_pack_op, _pack_event = Ops.packer(), MemoryEvents.packer()
FREE_MARK, TIME_MARK = "memprof::freed#", "memprof::mark#"
SEARCH_MARK, GC_MARK = "memprof::search#", "memprof::gc#"
_OWN_MARK = "memprof::"
_OPERATORS_PER_REPORT = 1000


class EventTreeWalk:
    """The rows of each table, in the order of the walk and packed."""

    def __init__(self) -> None:
        self.strings = Strings()
        self.stacks = Stacks(self.strings)
        self.tensors = TensorLog(self.strings)
        self.ops = bytearray()
        self.memory = bytearray()
        self.scopes: list[tuple[int, int, int, int]] = []
        self.calls: list[tuple[int, int, int, int, int]] = []  # the last is the module's id()
        self.ooms: list[tuple[int, int, int]] = []  # time, op, frame
        self.frees: dict[int, int] = {}
        self.marks: dict[int, int] = {}  # the time of each of the recorder's marks, by number
        self.searches: dict[int, tuple[int, int]] = {}  # when each search began and ended
        self.collections: list[tuple[int, bool, int]] = []  # time, is a start, generation
        self.origins: list[Mark] = []
        self.on_meta: set[int] = set()  # the starts of operators on meta or fake tensors
        self.compiled: set[int] = set()  # the rows of compiled regions, and of what is in them
        self.op_count = 0
        self._kinds: dict[str, tuple[int, int, bool]] = {}
        self._devices: dict[object, tuple[int, bool]] = {}
        self._modules: set[int] = set()
        self._optimizers: set[int] = set()

    def add(self, result: Any) -> None:
        """Adds the events of a raw result. Consecutive results without a gap read as one."""
        self.tensors.begin_result()
        for root in result.experimental_event_tree():
            self._read(root)

    def _read(self, root: Any) -> None:
        stack: list[tuple[Iterator[Any], PythonCall | None, int, int]] = [
            (iter((root,)), None, NONE, NONE)
        ]
        while stack:
            events, python, op, call = stack[-1]
            for event in events:
                fields = event.extra_fields
                kind = type(fields)
                if kind is _BUILTIN_CALL or kind is _PYTHON_CALL:
                    children = event.children
                    if not children:
                        if kind is _PYTHON_CALL and (optimizer := fields.optimizer):
                            self._optimizer(optimizer, event)
                        continue
                    if kind is _PYTHON_CALL and (module := fields.module):
                        call = self._module(module, event, op, call)
                    stack.append((iter(children), PythonCall(python, fields, children), op, call))
                    break
                if kind is _OPERATOR or kind is _BACKEND:
                    inner = self._operator(event, fields, python, op, call)
                    if inner is not None:
                        stack.append((iter(event.children), python, inner, call))
                        break
                elif kind is _ALLOCATION:
                    frame = self.stacks.of_call(python)
                    self._allocation(event, fields, event.start_tid, op, frame, call)
                elif kind is _OUT_OF_MEMORY:
                    self.ooms.append((event.start_time_ns, op, self.stacks.of_call(python)))
                elif kind is _KINETO:  # a call of the CUDA runtime, which may seem to hold others
                    self._runtime_call(event)
                    stack.append((iter(event.children), python, op, call))
                    break
            else:
                stack.pop()

    def _operator(
        self, event: Any, fields: Any, python: PythonCall | None, op: int, call: int
    ) -> int | None:
        """Adds the event's row.

        Returns the parent operator for the event's children, or None if they have been read here.
        """
        try:
            name = event.name
        except UnicodeDecodeError:
            name = text_of(event)
        start = event.start_time_ns
        is_backend = type(fields) is _BACKEND
        known = self._kinds.get(name)
        if known is None:
            if name.startswith(_OWN_MARK) and self._mark(name, start, event):
                return None if name.startswith(SEARCH_MARK) else op
            scope = RecordScope.FUNCTION if is_backend else int(fields.scope)
            known = self._kinds[name] = self.strings.code(name), scope, name.startswith(ATEN)
        code, scope, is_aten = known
        if (end := event.end_time_ns) < start:
            end = start
        thread = event.start_tid  # the tree puts backward's thread under the one that waits for it
        if scope == _USER_SCOPE:
            self.scopes.append((code, start, end, thread))
            return op
        row, frame = self.op_count, self.stacks.of_operator(python, event)
        self.op_count += 1
        if not row % _OPERATORS_PER_REPORT:
            progress.report(f"{row:,} operators read")
        shapes, lacks_storage = (
            (NONE, False) if is_backend else self.tensors.use(row, name, fields, start)
        )
        sequence = NONE if is_backend else fields.sequence_number
        self.ops += _pack_op(
            code, scope, start, end, thread, sequence, op, frame, call, shapes,
            NONE, NONE, NONE, NONE,  # only files fill these
        )  # fmt: skip
        if lacks_storage and takes_meta(fields):
            self.on_meta.add(start)
        if not is_aten:
            if op in self.compiled or COMPILED.match(name):
                self.compiled.add(row)
            return row
        # Reading an event's name costs a third as much as its fields, and identifies the two kinds
        # of event that matter here.
        pending = event.children
        pending.reverse()
        while pending:
            event = pending.pop()
            try:
                name = event.name
            except UnicodeDecodeError:
                name = text_of(event)
            if name == MEMORY_EVENT:
                self._allocation(event, event.extra_fields, thread, row, frame, call)
                continue
            if name == FAILURE_EVENT:
                self.ooms.append((event.start_time_ns, row, frame))
            elif lacks_storage and type(fields := event.extra_fields) is _OPERATOR:
                # A subclass or a sparse tensor shows its storages only to the inner operators.
                self.tensors.use(row, name, fields, event.start_time_ns)
                if takes_meta(fields):  # as the inside of a fake tensor is
                    self.on_meta.add(start)
            if children := event.children:
                pending += reversed(children)
        return None

    def _runtime_call(self, event: Any) -> None:
        if GRAPH_LAUNCH.match(name := text_of(event)):
            start = event.start_time_ns
            self.scopes.append((self.strings.code(name), start, start, event.start_tid))

    def _mark(self, name: str, start: int, event: Any) -> bool:
        kind, sign, number = name.rpartition("#")
        if kind + sign == FREE_MARK:
            self.frees[int(number)] = start
        elif kind + sign == TIME_MARK:
            self.marks[int(number)] = start
        elif kind + sign == SEARCH_MARK:
            self.searches[int(number)] = start, max(event.end_time_ns, start + 1)
        elif name.startswith(ORIGIN_MARK):
            self.origins.append(Mark(start, event.start_tid, name))
        elif name.startswith(GC_MARK):
            self.collections.append((start, kind.endswith("start"), int(number)))
        else:
            return False
        return True

    def _allocation(
        self, event: Any, fields: Any, thread: int, op: int, frame: int, call: int
    ) -> None:
        known = self._devices.get(location := fields.device)
        if known is None:
            known = self._devices[location] = (
                self.strings.code(device_name(location)),
                location.type == "cpu",
            )
        device, on_cpu = known
        size, address = fields.alloc_size, fields.ptr
        tensor = allocated = reserved = NONE
        if size > 0:
            tensor = self.tensors.unique_id(fields.id)
            self.tensors.reported.add(address)
        else:
            self.tensors.reported.discard(address)
        if not on_cpu:  # the CPU's totals include earlier profiles, so they are useless
            allocated, reserved = fields.total_allocated, fields.total_reserved
        self.memory += _pack_event(
            event.start_time_ns, size, device, address, tensor, allocated, reserved,
            thread, op, frame, call,
        )  # fmt: skip

    def _module(self, module: Any, event: Any, op: int, parent: int) -> int:
        row, start, pointer = len(self.calls), event.start_time_ns, module.self_ptr
        text = text_of(event).removeprefix(MODULE_CALL)
        if op in self.compiled and GRAPH_MODULE.match(text):
            return parent
        label = self.strings.code(text)
        self.calls.append((parent, start, max(event.end_time_ns, start), label, pointer))
        if pointer not in self._modules:  # later calls repeat what the first one saw
            self._modules.add(pointer)
            self.tensors.module(module.parameters, start, row)
        return row

    def _optimizer(self, optimizer: Any, event: Any) -> None:
        if optimizer.self_ptr not in self._optimizers:
            self._optimizers.add(optimizer.self_ptr)
            self.tensors.optimizer(optimizer.parameters, event.start_time_ns)
