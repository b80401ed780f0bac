"""How torch's operators differ on CUDA, by their names without the namespace."""

import re

from memprof.semantics.distributed import COLLECTIVES
from memprof.semantics.operators import ATEN

# These have a kernel of their own on CUDA, but are composed of other operators in a CPU-only build.
FUSED_ON_CUDA = re.compile(
    r"aten::(convolution(_backward)?$|_fused_rms_norm$|_grouped_mm$|_chunk_cat"
    r"|split_with_sizes_copy\.out|_foreach_\w+(\.(?!\w*out$)\w+)?$|native_(layer|group)_norm$)"
)
# These only change a tensor's metadata, in the same way on every device.
VIEWS = (
    "as_strided",
    "view",
    "_reshape_alias",
    "unfold",
    "view_as_real",
    "view_as_complex",
    "is_set_to",
    "set_.source_Storage",
    "set_.source_Storage_storage_offset",
    "set_.source_Tensor",
)
# These write their first argument without reading it.
OVERWRITING = {"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
# These return indices into an axis of their input: which result has them, and the axis's argument.
RETURNS_INDICES = {
    "argmax": (0, "dim"),
    "argmin": (0, "dim"),
    "max": (1, "dim"),
    "min": (1, "dim"),
    "topk": (1, "dim"),
    "sort": (1, "dim"),
    "multinomial": (0, None),
}
USING_BLAS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "addmv", "dot", "_addmm_activation"}
MULTIPLYING = {"mm", "bmm", "addmm", "convolution"}
ADDING_BIAS = {"addmm", "_addmm_activation"}
USING_CUDNN = {"convolution", "convolution_backward"}
# cuDNN runs a whole recurrent layer, where other backends call these for each step.
RECURRENT_CELLS = {"_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}

# On the host, the first group fills a tensor at random, and the second makes weights from weights.
RANDOM_FILLS = ("normal_", "uniform_")
WEIGHT_TRANSFORMS = (
    "cat",
    "mul.Tensor",
    "mul_.Tensor",
    "div.Tensor",
    "div_.Tensor",
    "add_.Tensor",
    "erfinv_",
    "clamp_",
)


# These collectives fill their first argument from their second.
FILLS_FIRST_ARGUMENT = re.compile(r"gather|scatter|alltoall")


def is_aten_operator(name: str) -> bool:
    return name.startswith(ATEN)


def is_collective(name: str) -> bool:
    return bool(COLLECTIVES.match(name))
