"""The temporary memory that CUDA kernels allocate internally while they run.

Each rule follows the kernel's source. Those for a transformer's kernels were also seen in
recordings from an H200. A kernel with no rule, and not listed as needing none, is unknown.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any, NamedTuple

from memprof.semantics import cudnn, kernels
from memprof.units import round_up

BIAS_WORKSPACE = 1 << 20  # cuBLASLt's, which adds a bias as it multiplies
DEFAULT_BLAS_WORKSPACE = 8_519_680  # cuBLAS's, on cards before the H100
# The last two are those of the H100 and the MI300.
BLAS_WORKSPACES = (DEFAULT_BLAS_WORKSPACE, 32 << 20, 128 << 20)
MAX_WORKSPACES = 3  # of a kind: for forward's thread, backward's, and one more stream
_FLOAT, _INDEX = 4, 8  # bytes
_MAX_UNSORTED_INDICES, _MAX_SORTED_IN_PLACE = 3072, 4096


class Flags(NamedTuple):
    """torch's global settings that choose between kernels."""

    is_deterministic: bool = False
    has_cudnn: bool = True
    has_tf32_convolutions: bool = True


DEFAULT_FLAGS = Flags()


class Call(NamedTuple):
    """One call of a kernel. A tensor is any object with torch's methods for size and strides."""

    arguments: Mapping[str, Any]  # by their names in the schema
    results: Sequence[Any]
    threads: int  # the number that the device runs at once
    capability: tuple[int, int]
    flags: Flags


class Scratch(NamedTuple):
    """A kernel's temporary allocations, in bytes. `before` and `after` are freed when it ends."""

    before: Sequence[int] = ()  # allocated before the kernel's results
    after: Sequence[int] = ()
    within: int = 0  # the size of the result's block, which is held as long as the result
    cudnn_workspace: int = 0  # cuDNN does with less if there is no room for it
    is_complete: bool = True  # False if the kernel may take more


UNKNOWN = Scratch(is_complete=False)


@cache
def blas_workspace(capability: tuple[int, int], setting: str) -> int:
    """Returns cuBLAS's workspace size. `setting` lists pairs of KiB and a count, as in
    `:4096:8`."""
    pairs = re.findall(
        r":(\d+):(\d+)", setting or (":4096:8" if capability[0] >= 9 else ":4096:2:16:8")
    )
    return sum(int(size) * 1024 * int(count) for size, count in pairs)


def scratch(name: str, call: Call, is_pointwise: bool) -> Scratch:
    """Returns the needs of an ATen kernel. In-place and `out=` variants share one rule."""
    if rule := _RULES.get(name.rstrip("_")):
        return rule(call)
    return Scratch() if is_pointwise or kernels.needs_no_scratch(name) else UNKNOWN


def rnn_of(arguments: Mapping[str, Any]) -> cudnn.Rnn:
    """Describes a call of `_cudnn_rnn` or of its backward."""
    source, width = arguments["input"], arguments["hidden_size"] * (1 + arguments["bidirectional"])
    tokens = prod(source.shape[:-1])
    return cudnn.Rnn(
        arguments["mode"], tokens, width, arguments["num_layers"], source.element_size()
    )


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _copies(*tensors: Any) -> list[int]:
    return [_bytes(t) for t in tensors if hasattr(t, "stride") and not t.is_contiguous()]


def _contiguous(*names: str) -> Callable[[Call], Scratch]:
    return lambda call: Scratch(before=_copies(*(call.arguments[name] for name in names)))


def _is_channels_last(tensor: Any) -> bool:
    if tensor.dim() < 4:
        return False
    return bool(tensor.permute(0, *range(2, tensor.dim()), 1).is_contiguous())


def _copies_in_format(is_channels_last: bool, *tensors: Any) -> list[int]:
    if not is_channels_last:
        return _copies(*tensors)
    return [_bytes(each) for each in tensors if each is not None and not _is_channels_last(each)]


def _in_format_of_result(*names: str) -> Callable[[Call], Scratch]:
    """For kernels that run in either memory format, and copy operands that are in another."""

    def rule(call: Call) -> Scratch:
        result = call.results[0]
        is_channels_last = _is_channels_last(result) and not result.is_contiguous()
        given = (call.arguments[name] for name in names)
        return Scratch(after=_copies_in_format(is_channels_last, *given))

    return rule


def _batch_norm(*names: str) -> Callable[[Call], Scratch]:
    """Operands are copied unless all are contiguous, or all channels_last."""

    def rule(call: Call) -> Scratch:
        source = call.arguments["input"]
        is_channels_last = _is_channels_last(source) and not source.is_contiguous()
        given = [call.arguments[name] for name in names]
        return Scratch(_copies_in_format(is_channels_last, *given) if source.dim() > 2 else ())

    return rule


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
    """Operands are copied into the result's memory format. Depthwise convolutions have a kernel of
    torch's own, except in channels_last."""
    named, flags = call.arguments, call.flags
    source, weight, gradient = named["input"], named["weight"], named.get("grad_output")
    images = [each for each in call.results if each.dim() == source.dim()]
    is_channels_last = any(_is_channels_last(t) and not t.is_contiguous() for t in images)
    copies = _copies_in_format(is_channels_last, source, weight, gradient)
    if named["groups"] == source.shape[1] > 1 and not named["transposed"]:
        return Scratch(copies)
    if not flags.has_cudnn:
        return Scratch(copies, is_complete=False)
    has_tf32 = source.element_size() == 4 and flags.has_tf32_convolutions
    convolution = cudnn.Convolution(
        source,
        weight,
        call.results[0] if gradient is None else gradient,
        is_strided=max(named["stride"]) > 1,
        is_channels_last=is_channels_last,
        uses_tensor_cores=source.element_size() == 2 or (has_tf32 and call.capability[0] >= 8),
        is_forward=gradient is None,
    )
    return Scratch(copies, cudnn_workspace=convolution.workspace())


def _rnn(call: Call) -> Scratch:
    """Sequences are copied unless their steps are outermost. Backward fills in missing
    gradients."""
    named = call.arguments
    given = [each for each in (named["input"], named.get("grad_output")) if each is not None]
    copies = _copies(*(each.transpose(0, 1) if named["batch_first"] else each for each in given))
    if "output" in named and named["grad_output"] is None:
        copies.append(_bytes(named["output"]))
    workspace = rnn_of(named).workspace(sum(map(_bytes, named["weight"])))
    return Scratch(copies, [workspace], is_complete=False)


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


def _reduction(call: Call) -> Scratch:
    return Scratch(after=_column_sums(call, call.arguments["self"], call.results[0]))


def _norm(call: Call) -> Scratch:
    return _reduction(call) if call.arguments.get("dtype") is None else _sum(call)


def _count_nonzero(call: Call) -> Scratch:
    """It makes a mask, and sums that as int64."""
    count = call.arguments["self"].numel()
    return Scratch([count, count * _INDEX], _reduction(call).after)


def _column_sums(call: Call, source: Any, result: Any) -> list[int]:
    """Returns the buffers for a sum over outer axes. A sum over the innermost needs almost none."""
    given = call.arguments.get("dim")
    listed = [given] if isinstance(given, int) else given or ()
    axes = [axis % max(source.dim(), 1) for axis in listed]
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
    """The query's gradient is accumulated in float32. In deterministic mode there are several such
    buffers."""
    batch, heads, length, width = call.arguments["query"].shape
    rows = batch * heads * round_up(length, 128)
    copies = _copies(call.arguments["grad_out"].transpose(1, 2))
    after = [rows * _FLOAT, rows * round_up(width, 32) * _FLOAT, *_for_every_head(call)]
    return Scratch(copies, after, is_complete=not call.flags.is_deterministic)


def _for_every_head(call: Call) -> list[int]:
    """With grouped-query attention, the key's and value's gradients are held for every head before
    they are summed."""
    heads, shared = (call.arguments[name].shape[1] for name in ("query", "key"))
    sizes = [_bytes(call.arguments[name]) * heads // shared for name in ("key", "value")]
    return sizes if shared != heads else []


def _cudnn_attention_backward(call: Call) -> Scratch:
    return Scratch(after=[sum(_flash_backward(call).after)])


def _efficient_backward(call: Call) -> Scratch:
    batch, heads, length, width = call.arguments["query"].shape
    tiles = batch * heads * round_up(length, 64) // 64 * round_up(width, 64) // 64
    copies = _copies(call.arguments["grad_out_"].transpose(1, 2))
    sums = [batch * heads * length * _FLOAT, tiles * (64 * 64 + 4) * _FLOAT]
    return Scratch(copies, [*_for_every_head(call), *sums])


def _with_heads_third(rule: Callable[[Call], Scratch]) -> Callable[[Call], Scratch]:
    """For attention's inner operators, which take batch x length x heads x width. Sequences of
    different lengths have no batch axis."""

    def transposed(call: Call) -> Scratch:
        moved = {
            name: (each if each.dim() == 4 else each.unsqueeze(0)).transpose(1, 2)
            for name, each in call.arguments.items()
            if name in ("query", "key", "value", "grad_out", "grad_out_")
        }
        return rule(call._replace(arguments=moved))

    return transposed


def _sort(call: Call) -> Scratch:
    """A sort that is too long for one thread block needs two more copies of its keys and
    indices."""
    source = call.arguments["self"]
    if not source.dim() or source.shape[call.arguments["dim"]] <= _MAX_SORTED_IN_PLACE:
        return Scratch()
    return Scratch(after=[source.numel() * _INDEX * 2, _bytes(source) + source.numel() * _INDEX])


def _topk(call: Call) -> Scratch:
    """Many results are sorted afterwards, into copies."""
    copies = _copies(call.arguments["self"])
    if not call.arguments["sorted"] or call.arguments["k"] <= _MAX_SORTED_IN_PLACE:
        return Scratch(after=copies)
    values, indices = call.results
    sorting = _sort(call._replace(arguments={**call.arguments, "self": values})).after
    return Scratch(after=[_bytes(values), _bytes(indices), *sorting, *copies])


def _scan(call: Call) -> Scratch:
    source, result = call.arguments["self"], call.results[0]
    return Scratch(after=[_bytes(result)] if source.dtype != result.dtype else _copies(source))


def _reduced_in_place(call: Call) -> Scratch:
    """The loss is first computed for every element, and that tensor is then resized to a scalar."""
    elements = _bytes(call.arguments["self"])
    return Scratch(after=[elements] * (not call.results[0].dim()), within=elements)


def _where(call: Call) -> Scratch:
    dtype, item = call.results[0].dtype, call.results[0].element_size()
    given = (call.arguments[name] for name in ("self", "other"))
    return Scratch([each.numel() * item for each in given if each.dtype != dtype and each.dim()])


def _masked_scatter(call: Call) -> Scratch:
    """The position in the source of each element of the target is a prefix sum of the mask."""
    target = call.arguments["self"]
    mask = call.arguments["mask"].expand(target.shape)
    return Scratch(after=[target.numel() * _INDEX, *_copies(mask, call.arguments["source"])])


def _multinomial(call: Call) -> Scratch:
    """One sample, or samples without replacement, are the largest of the weights over noise."""
    named = call.arguments
    is_by_noise = named["num_samples"] == 1 or not named["replacement"]
    return Scratch(after=[_bytes(named["self"])] * (1 if is_by_noise else 3))


def _cdist_backward(call: Call) -> Scratch:
    """Every pair of rows gets its own gradient, and those are then summed."""
    named = call.arguments
    pairs = _bytes(named["cdist"]) * named["x1"].shape[-1]
    return Scratch(_copies(*named.values()), [pairs])


def _pdist_backward(call: Call) -> Scratch:
    rows = call.arguments["self"]
    return Scratch(after=[max(len(rows) - 1, 0) * _bytes(rows)])


def _fft(call: Call) -> Scratch:
    """A complex-to-real transform would overwrite its input, so that is copied. cuFFT's workspace
    is taken to be as large as the complex signal, though it can be none or eight times that."""
    source, result = call.arguments["self"], call.results[0]
    copies = _copies(source) if result.is_complex() else [_bytes(source)]
    return Scratch(after=[*copies, max(_bytes(source), _bytes(result))], is_complete=False)


def _factorizing(call: Call) -> Scratch:
    """The matrix is copied, and cuSOLVER takes a workspace of unknown size."""
    return Scratch(after=[_bytes(call.arguments["A"])], is_complete=False)


def _scattering(call: Call) -> Scratch:
    """In deterministic mode these sort their indices, and a mean also counts its terms."""
    is_atomic = not call.flags.is_deterministic and call.arguments.get("reduce") != "mean"
    return Scratch(is_complete=is_atomic)


def _accumulating_put(call: Call) -> Scratch:
    """The indices are combined into one linear index, which is then sorted."""
    indices = [each for each in call.arguments["indices"] if each is not None]
    if not (call.arguments["accumulate"] or call.flags.is_deterministic) or not indices:
        return Scratch()
    count = max(prod(each.shape) for each in indices)
    return Scratch(after=[*_copies(call.arguments["values"]), *[count * _INDEX] * 4])


_SCATTERING = "index_add index_copy index_reduce scatter scatter_add scatter_reduce"
_REDUCTIONS = "all any amax amin aminmax argmax argmin max min std std_mean var var_mean"
_POOLS = "avg_pool2d max_pool2d_with_indices max_pool3d_with_indices _adaptive_avg_pool2d"
_CONTIGUOUS_POOLS = "avg_pool3d adaptive_max_pool2d adaptive_max_pool3d _adaptive_avg_pool3d"
_IN_EITHER_FORMAT = "upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d"
_CONTIGUOUS = "upsample_nearest1d upsample_nearest3d reflection_pad1d reflection_pad2d"
_CONTIGUOUS_BACKWARD = "upsample_linear1d upsample_bicubic2d upsample_trilinear3d"


def _for_each(names: str, rule: Callable[[Call], Scratch], suffix: str = "") -> dict[str, Any]:
    return {name + suffix: rule for name in names.split()}


_RULES: dict[str, Callable[[Call], Scratch]] = {
    **_for_each("_softmax _log_softmax nll_loss_forward nll_loss2d_forward", _contiguous("self")),
    **_for_each("roll kthvalue im2col col2im searchsorted bucketize", _contiguous("self")),
    **_for_each(f"{_POOLS} {_IN_EITHER_FORMAT}", _in_format_of_result("self")),
    **_for_each(f"{_POOLS} {_IN_EITHER_FORMAT}", _in_format_of_result("grad_output"), "_backward"),
    **_for_each(f"{_CONTIGUOUS} {_CONTIGUOUS_POOLS}", _contiguous("self")),
    **_for_each(
        f"{_CONTIGUOUS} {_CONTIGUOUS_POOLS} {_CONTIGUOUS_BACKWARD}",
        _contiguous("grad_output"),
        "_backward",
    ),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _contiguous("grad_output", "output"),
    **_for_each("native_layer_norm _fused_rms_norm", _contiguous("input")),
    **_for_each("native_layer_norm _fused_rms_norm", _contiguous("input", "grad_out"), "_backward"),
    **_for_each("native_batch_norm _native_batch_norm_legit", _batch_norm("input")),
    **_for_each("_batch_norm_with_update batch_norm_stats batch_norm_elemt", _batch_norm("input")),
    **_for_each("native_batch_norm batch_norm", _batch_norm("input", "grad_out"), "_backward"),
    **_for_each(
        "batch_norm_backward_reduce batch_norm_backward_elemt", _batch_norm("input", "grad_out")
    ),
    **_for_each("convolution convolution_backward", _convolution),
    **_for_each("_cudnn_rnn _cudnn_rnn_backward", _rnn),
    **_for_each("mm bmm addmm baddbmm addbmm _addmm_activation _int_mm", _product),
    **_for_each("sum nansum mean prod", _sum),
    **_for_each("norm linalg_vector_norm", _norm),
    **_for_each(_REDUCTIONS, _reduction),
    "count_nonzero": _count_nonzero,
    **_for_each("cumsum cumprod _logcumsumexp", _scan),
    "sort": _sort,
    "topk": _topk,
    "where": _where,
    "masked_scatter": _masked_scatter,
    "multinomial": _multinomial,
    **_for_each("mse_loss smooth_l1_loss", _reduced_in_place),
    "binary_cross_entropy": lambda call: Scratch(within=_bytes(call.arguments["self"])),
    "huber_loss": lambda call: Scratch(before=[_bytes(call.arguments["self"])]),
    "_ctc_loss_backward": lambda call: UNKNOWN._replace(
        after=[_bytes(call.arguments["log_alpha"])]
    ),
    "_cdist_forward": _contiguous("x1", "x2"),
    "_cdist_backward": _cdist_backward,
    "_pdist_forward": _contiguous("self"),
    "_pdist_backward": _pdist_backward,
    **_for_each("_fft_c2c _fft_c2r _fft_r2c", _fft),
    **_for_each("_linalg_svd linalg_inv_ex", _factorizing),
    "embedding_dense_backward": _embedding_backward,
    "_index_put_impl": _accumulating_put,
    **_for_each(_SCATTERING, _scattering),
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_flash_attention_backward": _with_heads_third(_flash_backward),
    "_efficient_attention_backward": _with_heads_third(_efficient_backward),
}
DEPEND_ON_FLAGS = {
    *_SCATTERING.split(),
    *("convolution", "convolution_backward", "_index_put_impl"),
    *("_scaled_dot_product_flash_attention_backward", "_flash_attention_backward"),
}
