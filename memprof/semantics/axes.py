"""What each operator does with the axes of its operands."""

from enum import Enum, auto
from functools import cache

from memprof.semantics.operators import ATEN, aten


class Kind(Enum):
    RESHAPES = auto()  # the same elements in the same order
    PERMUTES = auto()
    SLICES = auto()  # a part of one axis
    SPLITS = auto()  # every part of one axis
    SELECTS = auto()  # one index, whose axis goes
    UNBINDS = auto()  # every index
    EXPANDS = auto()
    WINDOWS = auto()  # any other view
    REPEATS = auto()
    CONCATENATES = auto()
    STACKS = auto()
    MULTIPLIES = auto()  # its last two operands, as matrices
    PAIRS = auto()  # can put one operand's rows against another's
    ATTENDS = auto()
    RECURS = auto()
    LAYER = auto()  # keeps the leading axes of its data, and the rest are weights
    REDUCES = auto()
    GATHERS = auto()  # the result follows the indices
    FILTERS = auto()  # the size of the result depends on values
    FILLS_MASKED = auto()  # from a source with an element for each true one
    BORROWS_TYPE = auto()  # the result has only the dtype and device of the operand
    BROADCASTS = auto()  # element by element, and whatever is not known better


_NAMES = {
    Kind.RESHAPES: r"_?(unsafe_)?view(_as)? reshape(_as)? (un)?flatten (un)?squeeze_? ravel "
    r"to type_as contiguous detach_? alias",
    Kind.PERMUTES: r"transpose_? permute t_? m[TH] numpy_T move(dim|axis) swap(dims|axes) adjoint",
    Kind.SLICES: "slice narrow",
    Kind.SPLITS: r"(unsafe_|tensor_|[hvd])?split\w* (unsafe_)?chunk",
    Kind.SELECTS: "select",
    Kind.UNBINDS: "unbind",
    Kind.EXPANDS: r"expand(_as)? broadcast_(to|tensors)",
    Kind.WINDOWS: r"unfold as_strided_? diagonal view_as_(real|complex) real imag",
    Kind.REPEATS: r"repeat(_interleave)? tile pad constant_pad_nd",
    Kind.CONCATENATES: "cat concat(enate)? [hvd]stack",
    Kind.STACKS: "stack",
    Kind.MULTIPLIES: "matmul b?mm (add|baddb)mm_? mv _(scaled|int|sparse)_mm",
    Kind.PAIRS: "einsum cdist outer tensordot inner",
    Kind.ATTENDS: r"\w*scaled_dot_product\w*",
    Kind.RECURS: r"(lstm|gru|rnn_(tanh|relu))(_cell)?",
    Kind.LAYER: r"_?conv\w+ (bi)?linear \w*(layer|batch|group|rms|instance)_norm embedding\w* "
    r"_grouped_mm prelu _transformer_encoder_layer_fwd _native_multi_head_attention",
    Kind.REDUCES: r"(nan)?(sum|mean|median) a?(max|min) arg(max|min) prod any all std var "
    r"(std|var)_mean logsumexp (linalg_(vector_)?)?norm count_nonzero \w+_loss kl_div "
    r"binary_cross_entropy\w* cosine_similarity histc bincount dot trace diag",
    Kind.GATHERS: r"gather take_along_dim scatter\w* index_(add|copy|put)_?",
    Kind.FILTERS: r"index index_select masked_select nonzero\w* argwhere _?unique\w* "
    r"_pack_padded_sequence",
    Kind.FILLS_MASKED: "masked_scatter_?",
    Kind.BORROWS_TYPE: r"new_\w+",
}
_PATTERNS = {kind: aten(names) for kind, names in _NAMES.items()}

# These may give a view of their first operand, and take nothing but a shape or a type from others.
VIEWING = {
    Kind.RESHAPES,
    Kind.PERMUTES,
    Kind.SLICES,
    Kind.SPLITS,
    Kind.SELECTS,
    Kind.UNBINDS,
    Kind.EXPANDS,
    Kind.WINDOWS,
}


@cache
def kind_of(name: str, operands: int) -> Kind:
    if name == f"{ATEN}where" and operands == 1:
        return Kind.FILTERS
    if not name.startswith(ATEN):  # a custom operator, which makes its results by their sizes
        return Kind.BORROWS_TYPE
    return next((kind for kind, each in _PATTERNS.items() if each.match(name)), Kind.BROADCASTS)
