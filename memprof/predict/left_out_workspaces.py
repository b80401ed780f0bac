"""A simulation that runs out of memory leaves out cuDNN's workspaces, as a full GPU does without
them. A change that makes room gets them back, so its predicted peak is a lower bound. Whether it
fits does not depend on them."""

from memprof.graph.matching import ops_named
from memprof.inference import AllocationTable
from memprof.semantics.operators import CONVOLUTIONS
from memprof.trace import Note, pick

_LOWER_BOUND = (
    "The simulation left out convolutions' workspaces once the card was full. A run with room for "
    "them may peak higher than predicted, and still fits. Simulate it for its exact peak."
)


def workspace_notes(table: AllocationTable) -> list[Note]:
    """Returns a note for each device whose predicted peaks are lower bounds."""
    if not (simulation := table.trace.simulation) or simulation.fits:
        return []
    convolves = pick(ops_named(table.trace, CONVOLUTIONS), table.rows.maker, False)
    devices = set(table.strings.decode(table.rows.device[convolves])) - {"cpu"}
    return [Note(_LOWER_BOUND, device=each) for each in sorted(devices)]
