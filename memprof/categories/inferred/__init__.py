"""The passes for sources without tensor ids. With no graph, they go by lifetimes and sizes."""

from memprof.categories.inferred.forward import infer_activations, infer_data
from memprof.categories.inferred.gradients import infer_gradients
from memprof.categories.inferred.state import infer_state

__all__ = ["infer_activations", "infer_data", "infer_gradients", "infer_state"]
