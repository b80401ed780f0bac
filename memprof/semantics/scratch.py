"""The temporary memory that CUDA kernels allocate internally while they run.

Each rule follows the kernel's source. Most were also seen in recordings from an H200.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

BIAS_WORKSPACE = 1 << 20  # cuBLASLt's, which adds a bias as it multiplies
DEFAULT_BLAS_WORKSPACE = 8_519_680  # cuBLAS's, on cards before the H100
BLAS_WORKSPACES = (
    DEFAULT_BLAS_WORKSPACE,
    32 << 20,
    128 << 20,
)  # the last two on the H100 and the MI300
MAX_WORKSPACES = 3  # of a kind: for forward's thread, backward's, and one more stream
_FLOAT, _INDEX = 4, 8  # bytes
_MAX_UNSORTED_INDICES = 3072


class Call(NamedTuple):
    """One call of a kernel. A tensor is any object with torch's methods for size and strides."""

    arguments: Mapping[str, Any]  # by their names in the schema
    results: Sequence[Any]
    threads: int  # the number that the device runs at once


class Scratch(NamedTuple):
    """A kernel's temporary allocations, in bytes. `before` and `after` are freed when it ends."""

    before: Sequence[int] = ()  # allocated before the kernel's results
    after: Sequence[int] = ()
    within: int = 0  # the size of the result's block, which is held as long as the result


@cache
def blas_workspace(capability: tuple[int, int], setting: str) -> int:
    """Returns cuBLAS's workspace size. `setting` lists pairs of KiB and a count, as in
    `:4096:8`."""
    pairs = re.findall(
        r":(\d+):(\d+)", setting or (":4096:8" if capability[0] >= 9 else ":4096:2:16:8")
    )
    return sum(int(size) * 1024 * int(count) for size, count in pairs)


def scratch(name: str, call: Call) -> Scratch:
    rule = _RULES.get(name)
    return rule(call) if rule else Scratch()


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _copies(*tensors: Any) -> list[int]:
    return [_bytes(each) for each in tensors if each is not None and not each.is_contiguous()]


def _contiguous(*names: str) -> Callable[[Call], Scratch]:
    return lambda call: Scratch(before=_copies(*(call.arguments[name] for name in names)))


def _softmax_backward(call: Call) -> Scratch:
    gradient, output = call.arguments["grad_output"], call.arguments["output"]
    return Scratch(after=[_bytes(gradient), *_copies(gradient, output)])


def _product(call: Call) -> Scratch:
    """cuBLAS needs row-major or column-major matrices, so any other operand is copied."""

    def is_usable(matrix: Any) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = across == 1 and (down >= columns or rows == 1)
        return bool(by_rows or (down == 1 and (across >= rows or columns == 1)))

    *_, left, right = (each for each in call.arguments.values() if hasattr(each, "stride"))
    copies = [_bytes(each) for each in (left, right) if not is_usable(each)]
    return Scratch(after=copies)


def _convolution(call: Call) -> Scratch:
    """Inputs are copied into the result's memory format. cuDNN's own workspace is unknown."""
    given = [call.arguments.get(name) for name in ("input", "grad_output")]
    is_channels_last = any(each.dim() > 3 and each.stride(1) == 1 for each in call.results)
    return Scratch(before=[] if is_channels_last else _copies(*given))


def _sum(call: Call) -> Scratch:
    """The input is converted first, unless half precision goes to float32."""
    source, result = call.arguments["self"], call.results[0]
    is_widened = source.is_floating_point() and (source.element_size(), result.element_size()) == (
        2,
        4,
    )
    is_converted = source.dtype != result.dtype and not is_widened
    converted = [source.numel() * result.element_size()] * is_converted
    return Scratch(after=[*converted, *_column_sums(call, source, result)])


def _column_sums(call: Call, source: Any, result: Any) -> list[int]:
    """Returns the buffers for a sum over outer axes. A sum over the innermost needs almost none."""
    axes = [axis % max(source.dim(), 1) for axis in call.arguments.get("dim") or ()]
    moving = [axis for axis in range(source.dim()) if source.shape[axis] > 1]
    if not axes or not source.numel() or min(moving, key=source.stride, default=axes[0]) in axes:
        return []
    columns = result.numel()
    return partial_sums(source.numel() // columns, columns, call.threads, result.element_size())


@lru_cache(maxsize=1024)
def partial_sums(rows: int, columns: int, threads: int, item: int = _FLOAT) -> list[int]:
    """Returns the buffers for summing long columns, as in a bias's gradient.

    The columns are split among thread blocks, and each thread of each block gets a partial sum.
    """
    if not rows or not columns:
        return []
    vector_size = next(n for n in (4, 2, 1) if columns % n == 0)
    max_threads = 512 // vector_size
    across, down = (
        min(1 << n.bit_length() - 1, max_threads) for n in (columns // vector_size, rows)
    )
    height = min(down, max_threads // min(across, 32))
    width = min(across, max_threads // height)
    each, blocks = -(-rows // height), -(-columns // (vector_size * width))
    wanted = threads // (width * height)
    if each < 256 or blocks > wanted:
        return []
    splits = max(min(-(-wanted // blocks), -(-each // 16)), -(-each // 256))
    sums = columns * splits * width * vector_size * max(item, _FLOAT)
    return [sums, blocks * 4] if splits > 1 else []


def _embedding_backward(call: Call) -> Scratch:
    """Many indices are sorted, and their gradients summed in float32, ten at a time."""
    gradient, count = call.arguments["grad_output"], call.arguments["indices"].numel()
    before = _copies(gradient)
    if count <= _MAX_UNSORTED_INDICES:
        return Scratch(before)
    parts = count // 10 + min(count, call.arguments["num_weights"])
    after = [count * _INDEX, parts * _INDEX, parts * gradient.shape[-1] * _FLOAT]
    return Scratch([*before, count * _INDEX, count * _INDEX], after)


def _flash_backward(call: Call) -> Scratch:
    """The query's gradient is accumulated in float32. With grouped-query attention, the key's and
    value's gradients are held for every head before they are summed."""
    query, key = call.arguments["query"], call.arguments["key"]
    batch, heads, length, width = query.shape
    rows = batch * heads * _round_up(length, 128)
    expanded = [_bytes(key) * heads // key.shape[1]] * 2 if key.shape[1] != heads else []
    copies = _copies(call.arguments["grad_out"].transpose(1, 2))
    return Scratch(copies, [rows * _FLOAT, rows * _round_up(width, 32) * _FLOAT, *expanded])


def _cudnn_attention_backward(call: Call) -> Scratch:
    return Scratch(after=[sum(_flash_backward(call).after)])


def _efficient_backward(call: Call) -> Scratch:
    batch, heads, length, width = call.arguments["query"].shape
    tiles = batch * heads * _round_up(length, 64) // 64 * _round_up(width, 64) // 64
    copies = _copies(call.arguments["grad_out_"].transpose(1, 2))
    return Scratch(copies, [batch * heads * length * _FLOAT, tiles * (64 * 64 + 4) * _FLOAT])


def _sort(call: Call) -> Scratch:
    """A sort that is too long for one thread block needs two more copies of its keys and
    indices."""
    source = call.arguments["self"]
    if not source.dim() or source.shape[call.arguments["dim"]] <= 4096:
        return Scratch()
    return Scratch(after=[source.numel() * _INDEX * 2, _bytes(source) + source.numel() * _INDEX])


def _scan(call: Call) -> Scratch:
    source, result = call.arguments["self"], call.results[0]
    return Scratch(after=[_bytes(result)] if source.dtype != result.dtype else _copies(source))


def _reduced_in_place(call: Call) -> Scratch:
    """The loss is first computed for every element, and that tensor is then resized to a scalar."""
    elements = _bytes(call.arguments["self"])
    return Scratch(after=[elements] * (not call.results[0].dim()), within=elements)


def _accumulating_put(call: Call) -> Scratch:
    """The indices are combined into one linear index, which is then sorted."""
    indices = [each for each in call.arguments["indices"] if each is not None]
    if not call.arguments["accumulate"] or not indices:
        return Scratch()
    count = max(prod(each.shape) for each in indices)
    return Scratch(after=[*_copies(call.arguments["values"]), *[count * _INDEX] * 4])


_RULES: dict[str, Callable[[Call], Scratch]] = {
    "_softmax": _contiguous("self"),
    "_log_softmax": _contiguous("self"),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _contiguous("grad_output", "output"),
    "nll_loss2d_forward": _contiguous("self"),
    "native_layer_norm": _contiguous("input"),
    "native_layer_norm_backward": _contiguous("input", "grad_out"),
    "_fused_rms_norm": _contiguous("input"),
    "_fused_rms_norm_backward": _contiguous("input", "grad_out"),
    "convolution": _convolution,
    "convolution_backward": _convolution,
    "mm": _product,
    "bmm": _product,
    "addmm": _product,
    "baddbmm": _product,
    "sum": _sum,
    "mean": _sum,
    "cumsum": _scan,
    "sort": _sort,
    "mse_loss": _reduced_in_place,
    "smooth_l1_loss": _reduced_in_place,
    "huber_loss": lambda call: Scratch(before=[_bytes(call.arguments["self"])]),
    "embedding_dense_backward": _embedding_backward,
    "_index_put_impl_": _accumulating_put,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
