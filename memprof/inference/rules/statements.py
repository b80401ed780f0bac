"""The pass that takes a source's word."""

from memprof.graph.run_index import RunIndex
from memprof.graph.workspaces import workspaces
from memprof.inference.labels import Labels
from memprof.semantics.marks import WORKSPACE
from memprof.semantics.operators import INDICES
from memprof.trace import Category, Mask, Origin, Witness
from memprof.trace.names import TIMELINE_FILE_CATEGORIES


def take_statements(run: RunIndex, labels: Labels) -> Labels:
    """Modules, optimizers and tensors know their own roles, and no inference is surer. These
    labels are also where the later searches of the graph start."""
    stated, is_net = run.usage.stated, run.trace.allocations.origin == Origin.NET
    for category in TIMELINE_FILE_CATEGORIES:
        labels = labels.give(category, "labelled so in the file", stated(category, Witness.FILE))
    is_workspace = run.usage.made_under(WORKSPACE) | workspaces(run)
    return (
        labels.give(Category.UNKNOWN, "only an operator's net bytes are known", is_net)
        .give(Category.GRADIENT, "the .grad of a tensor", stated_gradients(run))
        .give(
            Category.PARAMETER,
            "a parameter of a module or an optimizer",
            stated(Category.PARAMETER),
        )
        .give(Category.BUFFER, "a buffer of a module", stated(Category.BUFFER))
        .give(Category.OPTIMIZER_STATE, "in an optimizer's state", stated(Category.OPTIMIZER_STATE))
        .give(Category.TEMPORARY, "the workspace of a math library", is_workspace)
    )


def stated_gradients(run: RunIndex) -> Mask:
    """Not the indices of a sparse one, which are the batch itself."""
    usage = run.usage
    is_batch = usage.used_in(usage.as_argument(INDICES)) & usage.in_forward
    return usage.stated(Category.GRADIENT) & ~is_batch
