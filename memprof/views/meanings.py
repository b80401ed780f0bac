"""What the groups of a chart stand for, for a reader who has no manual at hand."""

from memprof.trace import Category, Phase
from memprof.trace.names import MISSING, OTHERS, ROOT_MODULE

_REST = {OTHERS: "the smaller groups together"}
GROUPS: dict[str, dict[str, str]] = {
    "category": {
        Category.UNTRACED: "counted by the allocator, but no event describes it",
        Category.PARAMETER: "a weight, trained or frozen",
        Category.BUFFER: "other lasting state of the model, such as running statistics",
        Category.OPTIMIZER_STATE: "kept by the optimizer from one step to the next",
        Category.GRADIENT: "the .grad of a weight",
        Category.COMMUNICATION: "DDP's buckets, and the weights that FSDP gathers",
        Category.INPUT: "the batch, and the data that it is cut from",
        Category.ACTIVATION: "a result of a forward pass, often saved for backward",
        Category.AUTOGRAD_DETAIL: "other memory of backward, such as gradients in flight",
        Category.TEMPORARY: "scratch of one operator or one update, and libraries' workspaces",
        Category.UNKNOWN: "no rule applies",
    },
    "module": {
        MISSING: "made outside any module, or before the recording",
        ROOT_MODULE: "of the model itself, and of none of its layers",
        **_REST,
    },
    "holder": {MISSING: "no search met it: it was short-lived, or held inside torch", **_REST},
    "phase": {
        MISSING: "made before the recording",
        Phase.OTHER: "made between the passes and the update",
    },
}
NO_HOLDERS = {MISSING: "this recording has no holders; memprof.record() and memprof run find them"}
NO_MODULES = (
    "This has no modules: snapshots and timeline files never do, nor a trace without "
    "with_stack=True, nor a run that calls none. memprof.record() and `memprof run` record them."
)
