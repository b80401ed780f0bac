"""The files in which torch traces code. A profiler must not be started or stopped inside them."""

# Code under these is being traced, or runs inside an operator that the profiler has yet to close.
TRACING_FILES = (
    "_dynamo/", "_export/", "_functorch/_aot", "_functorch/aot", "_higher_order_ops/",
    "_inductor/", "_library/", "_ops.py", "autograd/function.py", "export/", "fx/", "jit/_trace.py",
    "onnx/", "distributed/tensor/_dispatch.py", "distributed/tensor/_sharding_prop.py",
)  # fmt: skip
SUBCLASS_KERNEL = "__torch_dispatch__"
# The `__call__` of a compiled or traced module has not entered its compiled part yet.
COMPILED_ENTRY_POINTS = (
    "OptimizedModule.__call__",
    "_WrappedCall.__call__",
    "GraphModule.recompile.<locals>.call_wrapped",
)
