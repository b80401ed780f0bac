"""Detects `torch.compile` regions, inside which nothing can be predicted."""

from memprof.errors import EvidenceError
from memprof.graph.matching import ops_named
from memprof.inference import AllocationTable
from memprof.semantics.operators import COMPILED
from memprof.trace import Mask

COMPILED_REASON = (
    "torch.compile hides the modules and the data flow inside a compiled region. Record a step "
    "without it, for example under TORCH_COMPILE_DISABLE=1."
)


def is_compiled(table: AllocationTable, ops: Mask | bool = True) -> bool:
    return bool((ops_named(table.trace, COMPILED) & ops).any())


def require_eager(table: AllocationTable, ops: Mask | bool = True) -> None:
    if is_compiled(table, ops):
        raise EvidenceError(f"This cannot be predicted: {COMPILED_REASON}")
