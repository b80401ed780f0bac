"""Choosing attention's kernel as torch does on CUDA. A CPU build has only the math kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.functional import pad

from memprof.recording.safety import runs_inside_operators
from memprof.simulation.signatures import operator_named

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH, _WIDEST_CUDNN, _ALIGNMENT = 256, 128, 8


class Attention:
    def __init__(self, capability: tuple[int, int]) -> None:
        self._generation = capability[0]
        self._flash, self._cudnn, self._efficient = (
            operator_named(f"_scaled_dot_product_{kind}_attention")
            for kind in ("flash", "cudnn", "efficient")
        )
        self._math = operator_named("_scaled_dot_product_attention_math")

    @runs_inside_operators
    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        given = query, key, value
        trains = torch.is_grad_enabled() and any(each.requires_grad for each in given)
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
        kind = self._choice(given, mask, is_causal, enable_gqa)
        if kind is self._cudnn:
            return kind(*given, mask, trains, dropout, is_causal, scale=scale)[0]
        if kind is self._efficient:
            mask = None if mask is None else _aligned(mask).expand(*query.shape[:3], key.size(2))
            return kind(*given, mask, trains, dropout, is_causal, scale=scale)[0]
        if kind is self._flash:
            width, scale = query.size(3), query.size(3) ** -0.5 if scale is None else scale
            if not width % _ALIGNMENT:
                return kind(*given, dropout, is_causal, scale=scale)[0]
            padded = (pad(each, (0, -width % _ALIGNMENT)) for each in given)
            return kind(*padded, dropout, is_causal, scale=scale)[0][..., :width]
        if not cuda.math_sdp_enabled():
            raise RuntimeError("No available kernel. Aborting execution.")
        return kind(*given, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

    def _choice(
        self, given: tuple[Tensor, ...], mask: Tensor | None, is_causal: bool, enable_gqa: bool
    ) -> Any:
        if not _can_be_fused(given, mask):
            return self._math
        query, key, _ = given
        widths, shares_heads = {each.size(3) for each in given}, key.size(1) != query.size(1)
        is_aligned = all(width * query.element_size() % 16 == 0 for width in widths)
        has_tensor_cores = query.dtype in _HALF_DTYPES and self._generation >= 8
        is_skewed = is_causal and query.size(2) != key.size(2)
        is_usual = has_tensor_cores and not is_skewed and (enable_gqa or not shares_heads)
        learns_mask = mask is not None and mask.requires_grad

        flash = is_usual and mask is None and len(widths) == 1 and max(widths) <= _WIDEST_FLASH
        cudnn = is_usual and is_aligned and max(widths) <= _WIDEST_CUDNN and not learns_mask
        cudnn = cudnn and key.size(2) > 1 and cuda.cudnn_sdp_enabled()
        has_type = has_tensor_cores or query.dtype in (torch.float32, torch.float16)
        efficient = has_type and is_aligned and not shares_heads
        in_order = (
            (self._cudnn, cudnn and self._generation >= 9),
            (self._flash, flash and cuda.flash_sdp_enabled()),
            (self._efficient, efficient and cuda.mem_efficient_sdp_enabled()),
            (self._cudnn, cudnn and not cuda.math_sdp_enabled()),
        )
        return next((kind for kind, is_usable in in_order if is_usable), self._math)


def _can_be_fused(given: tuple[Tensor, ...], mask: Tensor | None) -> bool:
    are_batches = all(t.dim() == 4 and t.numel() and len(t) == len(given[0]) for t in given)
    every = given if mask is None else (*given, mask)
    return are_batches and all(t.stride(-1) == 1 or t.size(-1) == 1 for t in every)


def _aligned(mask: Tensor) -> Tensor:
    if all(step % _ALIGNMENT == 0 for step in mask.stride()[:-1]):
        return mask
    width = mask.size(-1)
    return pad(mask, (0, _ALIGNMENT - width % _ALIGNMENT))[..., :width]
