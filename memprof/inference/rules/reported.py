"""The pass for the roles that the source reports.

Modules, optimizers and tensors know their own roles, and no inference is more certain. These labels
are also where later passes start their searches of the graph.
"""

from functools import partial

from memprof.graph.run_index import RunIndex
from memprof.inference.rules.rule import Pass, Rule, RuleContext, Traces
from memprof.inference.workspaces import workspaces
from memprof.semantics import operators, trace_patterns
from memprof.trace import Category, Mask, Origin, RoleSource
from memprof.trace.names import TIMELINE_FILE_CATEGORIES


def _labelled_in_file(category: Category, context: RuleContext) -> Mask:
    return context.run.usage.reported_as(category, RoleSource.FILE)


def _reported_as(category: Category, context: RuleContext) -> Mask:
    return context.run.usage.reported_as(category)


def _net_bytes(context: RuleContext) -> Mask:
    found: Mask = context.run.trace.allocations.origin == Origin.NET
    return found


def _gradients(context: RuleContext) -> Mask:
    return reported_gradients(context.run)


def _workspaces(context: RuleContext) -> Mask:
    return context.run.usage.made_under(trace_patterns.WORKSPACE) | workspaces(context.run)


def reported_gradients(run: RunIndex) -> Mask:
    """Excludes the indices of a sparse gradient, which are the batch itself."""
    usage = run.usage
    is_batch = usage.used_in(usage.as_argument(operators.INDICES)) & usage.in_forward
    return usage.reported_as(Category.GRADIENT) & ~is_batch


REPORTED_ROLES = Pass(
    "reported roles",
    Traces.ALL,
    (
        *(
            Rule(
                category,
                "the category that the file gives it",
                partial(_labelled_in_file, category),
            )
            for category in TIMELINE_FILE_CATEGORIES
        ),
        Rule(Category.UNKNOWN, "only an operator's net bytes are known", _net_bytes),
        Rule(Category.GRADIENT, "the .grad of a tensor", _gradients),
        Rule(
            Category.PARAMETER,
            "a parameter of a module or an optimizer",
            partial(_reported_as, Category.PARAMETER),
        ),
        Rule(Category.BUFFER, "a buffer of a module", partial(_reported_as, Category.BUFFER)),
        Rule(
            Category.OPTIMIZER_STATE,
            "in an optimizer's state",
            partial(_reported_as, Category.OPTIMIZER_STATE),
        ),
        Rule(Category.TEMPORARY, "the workspace of a math library", _workspaces),
    ),
)
