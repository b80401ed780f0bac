"""The user's line and module behind each part of Inductor's wrapper.

Dynamo notes both on each node of its graph, and they survive in the nodes that Inductor lowers.
The wrapper is generated with a call of `enter` before each kernel and each buffer. That call leaves
a mark in the profiler's events, which `readers/live/origins.py` reads.

A wrapper may come from the cache, or serve several layers. So it holds only keys, and modules are
found from the one whose call is running.
"""

import hashlib
import re
import sys
from collections import OrderedDict
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import nn
from torch.profiler import python_tracer

from memprof.readers.frames import CallSite
from memprof.readers.live.compiled import function_as_written
from memprof.readers.live.origins import mark_name
from memprof.recording import tracing
from memprof.recording.safety import runs_inside_operators
from memprof.simulation import locations
from memprof.simulation.patching import Function, wrap_when_imported

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_MODULE_CALL = nn.Module._wrapped_call_impl.__code__
_WRAPPER = "torch._inductor.codegen.wrapper:PythonWrapperCodegen"
_GENERATED_MODULES = ("torch.fx.", "torch._dynamo.backends.")  # a graph that is split for DDP
_MAX_PENDING_BACKWARDS = 100_000


class _Origin(NamedTuple):
    stack: tuple[CallSite, ...]  # outermost first
    shown: tuple[CallSite, ...]  # with file names as the profiler gives them
    module: str | int | None  # its name in the calling module, or else its id()


_origins: dict[str, _Origin] = {}
_keys: dict[tuple[str, str], str] = {}
_path_prefixes: list[str] = []
# By the sequence number of a compiled function's backward node.
_forward_callers: OrderedDict[int, ref[nn.Module] | None] = OrderedDict()
_callers: list[ref[nn.Module] | None] = []  # of the wrappers that are running


def install() -> None:
    _path_prefixes.extend(python_tracer._prefix_regex())
    wrap_when_imported(f"{_WRAPPER}.write_header", _importing_enter)
    wrap_when_imported(f"{_WRAPPER}.make_buffer_allocation", _marking_buffer)
    wrap_when_imported("torch._inductor.scheduler:Scheduler.enter_context", _marking_kernel)
    wrap_when_imported(
        "torch._inductor.output_code:CompiledFxGraph.__call__", lambda call: partial(_run, call)
    )


def register(graph: Any) -> str:
    """Keeps the origins in a graph of Dynamo's. Returns a digest of them, for the cache's key."""
    caller = _calling_module()
    names = {} if caller is None else {id(each): name for name, each in caller.named_modules()}
    digest = hashlib.sha256()
    parts = (each for each in graph.modules() if isinstance(each, torch.fx.GraphModule))
    for node in (node for part in parts for node in part.graph.nodes):
        if key := _key(node):
            digest.update(key.encode())
            stack = _stack(node.meta["stack_trace"])
            number = next(reversed(node.meta.get("nn_module_stack") or [""])).partition("@")[0]
            module = names.get(int(number), int(number)) if number.isdigit() else None
            _origins[key] = _Origin(stack, tuple(map(_as_profiled, stack)), module)
    return digest.hexdigest()


def _key(node: Any) -> str | None:
    """The same for a node of Dynamo's, for those that it is lowered to, and for their backward."""
    if not (trace := node.meta.get("stack_trace")):
        return None
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    known = trace, next(reversed(modules.values()), ("",))[0]
    if known not in _keys:
        _keys[known] = hashlib.sha256(ascii((_stack(trace), known[1])).encode()).hexdigest()[:16]
    return _keys[known]


def _stack(trace: str) -> tuple[CallSite, ...]:
    found = _FRAME.findall(trace)
    return tuple((file, int(line), function_as_written(name)) for file, line, name in found)


def _as_profiled(site: CallSite) -> CallSite:
    file, line, function = site
    prefix = next((each for each in _path_prefixes if file.startswith(each)), "")
    return file.removeprefix(prefix), line, function


def _calling_module() -> nn.Module | None:
    """`Module.__call__` never rebinds its variables, so reading them keeps no tensor for longer."""
    frame: Any = sys._getframe()
    while frame:
        if frame.f_code is _MODULE_CALL:
            module: nn.Module = frame.f_locals["self"]
            if not type(module).__module__.startswith(_GENERATED_MODULES):
                return module
        frame = frame.f_back
    return None


def _importing_enter(write_header: Function) -> Function:
    def write(wrapper: Any) -> None:
        write_header(wrapper)
        wrapper.header.writeline(f"from {__name__} import enter as enter_origin")

    return write


def _marking_buffer(make_allocation: Function) -> Function:
    """Inductor reuses a buffer for other results. In a forward pass it counts for the last of them,
    which is the one that is returned or saved for backward."""

    def make(wrapper: Any, buffer: Any) -> str:
        if not hasattr(wrapper, "reused_as"):
            reuses = (each for each in wrapper.lines if type(each).__name__ == "ReuseLine")
            wrapper.reused_as = {each.node.get_name(): each.reused_as for each in reuses}
        last = buffer
        while not _lowering().is_backward and last.get_name() in wrapper.reused_as:
            last = wrapper.reused_as.pop(last.get_name())
        line: str = make_allocation(wrapper, buffer)
        is_lowered = hasattr(last, "origins")  # unlike a kernel's workspace
        return f"{mark}; {line}" if is_lowered and (mark := _mark([last])) else line

    return make


def _marking_kernel(enter_context: Function) -> Function:
    def write(scheduler: Any, node: Any) -> None:
        enter_context(scheduler, node)
        is_kernel = type(node).__name__ != "NopKernelSchedulerNode"
        if is_kernel and (mark := _mark([each.node for each in node.get_nodes() if each.node])):
            _lowering().wrapper_code.writeline(mark)

    return write


def _lowering() -> Any:
    return sys.modules["torch._inductor.virtualized"].V.graph


def _mark(lowered: list[Any]) -> str | None:
    """Of the operators that were fused, the last one is taken to make the result."""
    results = [node for each in lowered if (node := each.get_origin_node()) and _is_known(node)]
    nodes = results or [node for each in lowered for node in each.origins if _is_known(node)]
    return f"enter_origin({_key(max(nodes))!r})" if nodes else None


def _is_known(node: Any) -> bool:
    return node.op != "placeholder" and _key(node) in _origins


def _run(call: Function, graph: Any, inputs: list[Any]) -> Any:
    """A backward pass has no calling module, and takes that of its forward pass."""
    if graph.fx_kwargs.get("is_backward") and (node := torch._C._current_autograd_node()):
        caller = _forward_callers.get(node._sequence_nr())
    else:
        caller = ref(module) if (module := _calling_module()) is not None else None
        if not graph.fx_kwargs.get("is_inference"):
            _forward_callers[torch._C._autograd._get_sequence_nr() - 1] = caller
        if len(_forward_callers) > _MAX_PENDING_BACKWARDS:
            _forward_callers.popitem(last=False)
    _callers.append(caller)
    try:
        return call(graph, inputs)
    finally:
        _callers.pop()
        enter(None)


@runs_inside_operators
def enter(key: str | None) -> None:
    """What follows on this thread belongs to this origin. None ends the last one."""
    state = tracing.state()
    tracing.suspend(state)
    try:
        origin = _origins.get(key or "")
        locations.compiled.stack = origin.stack if origin else ()
        if torch._C._autograd._profiler_enabled():
            name = mark_name(origin.shown, _module_id(origin)) if origin else mark_name((), None)
            with torch._C._profiler._RecordFunctionFast(name):
                pass
    finally:
        tracing.resume(state)


def _module_id(origin: _Origin) -> int | None:
    if isinstance(origin.module, int):
        return origin.module
    module = _callers[-1]() if _callers and _callers[-1] else None
    for name in filter(None, (origin.module or "").split(".")):
        module = None if module is None else module._modules.get(name)
    return None if module is None else id(module)
