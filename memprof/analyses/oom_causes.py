"""Diagnoses an out-of-memory error from the sizes of each part of the device's memory."""

from dataclasses import dataclass

from memprof.units import format_size as size

_MIN_SHARE = 0.03  # of the device. Less than this is normal for unused cache or outside memory
_ADDRESS_SPACE = 1 << 48
_SHRINK = "Shrink the largest categories below."
_NO_CAPACITY = (
    "A snapshot does not give the device's size, so it cannot tell how much is held outside "
    "PyTorch; pass the size with --capacity or oom(capacity=...)."
)
Verdict = tuple[str, str]  # the cause's name, and its explanation


@dataclass(frozen=True)
class DeviceState:
    """A device at the failed request. Sizes are in bytes, and None where the trace lacks them."""

    requested: int
    segment: int  # what the allocator asked the driver for
    allocated: int
    reserved: int | None
    free: int | None
    capacity: int | None
    context: int = 0  # what the driver usually takes of such a device
    private: int = 0  # unused in the pools of CUDA graphs, which other requests cannot use
    is_expandable: bool | None = None

    @property
    def needed(self) -> int:
        return self.allocated + self.requested

    @property
    def arithmetic(self) -> str:
        asked = f"{size(self.requested)} requested"
        return f"{size(self.allocated)} alive + {asked} = {size(self.needed)}"


def diagnose(state: DeviceState) -> Verdict:
    asked, capacity = f"{size(state.requested)} requested", state.capacity
    if state.requested > (capacity or _ADDRESS_SPACE):
        limit = "on the device" if capacity else "of address space"
        return "too_large", (
            f"The request could never fit: {asked} > {size(capacity or _ADDRESS_SPACE)} {limit}. "
            "Check the shapes at this line, or compute it in chunks."
        )
    is_over = capacity is not None and state.needed > capacity
    if state.free is not None and state.free >= state.segment and not is_over:
        return "unknown", (
            f"The trace cannot tell: {size(state.free)} was free for {asked}. The process may have "
            "a limit (set_per_process_memory_fraction)."
        )
    if state.reserved is None:
        return _diagnose_without_reserved(state)
    if capacity is None and state.free is None:
        return "unknown", (
            f"The trace cannot tell: {state.arithmetic}, but it gives neither the device's size "
            "nor its free memory. Give the size with --capacity or oom(capacity=...)."
        )
    return _DeviceBreakdown(state, state.reserved).diagnose()


def _diagnose_without_reserved(state: DeviceState) -> Verdict:
    capacity = state.capacity
    if capacity is not None and state.needed > capacity:
        filled = f"{state.arithmetic} > {size(capacity)}"
        return "full", f"Live tensors filled the device: {filled}. {_SHRINK}"
    fits = f", which fits in {size(capacity)}" if capacity else ", on a device of unknown size"
    return "unknown", (
        f"The trace cannot tell: {state.arithmetic}{fits}. Other processes, memory outside PyTorch "
        "or a limit on this process may have taken the rest."
    )


class _DeviceBreakdown:
    """Splits the device into live tensors, unused cache, free memory, and memory outside
    PyTorch."""

    def __init__(self, state: DeviceState, reserved: int) -> None:
        self._state, self._reserved = state, reserved
        self._idle = max(reserved - state.allocated, 0)
        beyond = max((state.capacity or 0) - reserved, 0)
        # Without the driver's figure, it is known only that the segment did not fit.
        at_most = min(max(beyond - state.context, 0), state.segment)
        self._free = at_most if state.free is None else state.free
        self._outside = max(beyond - self._free, 0)
        self._whole = state.capacity or reserved + self._free

    def diagnose(self) -> Verdict:
        """Blames the larger of the unused cache and other processes, if it is a significant share
        of the device and removing it would make room. Otherwise blames the live tensors."""
        state = self._state
        reusable = max(self._idle - state.private, 0)
        external = max(self._outside - state.context, 0)
        blamed = max(
            (reusable * (reusable + self._free >= state.requested), "fragmented"),
            (external * (external + reusable + self._free >= state.requested), "outside"),
        )
        room = reusable + self._free - state.requested
        threshold = _MIN_SHARE * self._whole
        if blamed[0] < threshold <= state.private and room + state.private >= 0:
            cause, text = "full", self._in_private_pools(room + state.private)
        elif blamed[0] < threshold:
            cause, text = self._full(-room)
        elif blamed[1] == "fragmented":
            cause, text = "fragmented", self._fragmented(room)
        else:
            cause, text = "outside", self._held_outside(room + external)
        return cause, f"{text} {self._describe()}"

    def _full(self, missing: int) -> Verdict:
        state, whole = self._state, size(self._whole)
        if state.capacity is None and state.requested > self._whole:
            return "too_large", (
                "The request could never fit in what PyTorch could get: "
                f"{size(state.requested)} requested > {whole}. {_NO_CAPACITY}"
            )
        share = f"> {whole}" if state.needed > self._whole else f"of {whole}"
        place = "the device" if state.capacity else "what PyTorch could get"
        remedy = f"Free over {size(missing)}, and more for the rest of the step."
        if missing <= 0:
            remedy = f"Even a perfect allocator would leave only {size(-missing)}."
        return "full", (
            f"Live tensors filled {place}: {state.arithmetic} {share}. {remedy} "
            f"{_SHRINK if state.capacity else _NO_CAPACITY}"
        )

    def _fragmented(self, room: int) -> str:
        state, setting = self._state, "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
        remedy = {
            False: f"{setting} would leave",
            None: f"If it is not set yet, {setting} would leave",
            True: "Segments are expandable already, so use fewer streams, or free the small "
            "tensors that pin them. That would leave",
        }[state.is_expandable]
        return (
            f"The cache was fragmented: {size(self._reserved)} reserved - {size(state.allocated)} "
            f"alive = {size(self._idle)} unused, but no free block could hold the "
            f"{size(state.requested)} requested. {remedy} up to {size(room)} of room."
        )

    def _in_private_pools(self, room: int) -> str:
        return (
            f"Private pools filled the device: {self._state.arithmetic} would fit, but they keep "
            f"{size(self._state.private)} unused for themselves. Capture fewer CUDA graphs, or "
            f"let them share one pool. Without them it would have up to {size(room)} of room."
        )

    def _held_outside(self, room: int) -> str:
        over = "over " * (self._state.free is None)
        return (
            f"Memory is held outside PyTorch: {self._state.arithmetic} would fit, but "
            f"{over}{size(self._outside)} is neither free nor reserved. Look for other processes, "
            f"and at NCCL's buffers. With the device to itself it would have {size(room)} of room."
        )

    def _describe(self) -> str:
        state = self._state
        private = f" ({size(state.private)} of it in private pools)" * bool(state.private)
        parts = [
            f"{size(state.allocated)} alive",
            f"{size(self._idle)} cached and unused{private}",
            f"{'at most ' * (state.free is None)}{size(self._free)} free",
        ]
        if self._outside:
            usual = f", where the context takes about {size(state.context)}" * bool(state.context)
            parts.append(f"{size(self._outside)} outside PyTorch{usual}")
        return f"The {size(self._whole)} were: {', '.join(parts)}."
