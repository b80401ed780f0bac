"""The passes for sources without tensor ids. With no graph, they go by lifetimes and sizes."""

from memprof.categories.inferred.accumulated import infer_accumulated
from memprof.categories.inferred.forward import infer_activations, infer_data
from memprof.categories.inferred.gradients import infer_gradients
from memprof.categories.inferred.layers import infer_layers
from memprof.categories.inferred.moves import infer_moved_weights
from memprof.categories.inferred.stacks import infer_by_stacks, infer_workspaces
from memprof.categories.inferred.state import infer_state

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
