"""The passes for sources without tensor ids. With no graph, they go by lifetimes and sizes."""

from memprof.inference.rules.without_ids.accumulated import infer_accumulated
from memprof.inference.rules.without_ids.forward import infer_activations, infer_data
from memprof.inference.rules.without_ids.gradients import infer_gradients
from memprof.inference.rules.without_ids.layers import infer_layers
from memprof.inference.rules.without_ids.moves import infer_moved_weights
from memprof.inference.rules.without_ids.stacks import infer_by_stacks, infer_workspaces
from memprof.inference.rules.without_ids.state import infer_state

__all__ = [
    "infer_accumulated",
    "infer_activations",
    "infer_by_stacks",
    "infer_data",
    "infer_gradients",
    "infer_layers",
    "infer_moved_weights",
    "infer_state",
    "infer_workspaces",
]
