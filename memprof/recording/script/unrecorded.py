"""Follows a script while the profiler is off, and scans its tensors at a new peak and after growth.

Every limit here is in bytes or in objects, so the same scans are made on any machine.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from types import FrameType

from memprof.readers.live.model_names import ModelNames
from memprof.readers.live.parts import Location
from memprof.recording.script import merging, scans
from memprof.recording.script.scans import Scan
from memprof.recording.script.schedule import WARM_UP_STEPS, Reason
from memprof.recording.script.storage_ids import StorageIds
from memprof.recording.script.window import Entry, RecordedWindow
from memprof.recording.watching import UNLIMITED, Block, Watch
from memprof.trace import Category
from memprof.trace.gc_pause import gc_paused

_FIRST_PEAK = 1 << 20
_MIN_EXCESS, _EXCESS_DIVISOR = 4 << 20, 10  # over the recorded steps, for a peak to be kept
_IN_PASS = 1.5  # times the recorded peak, from which a peak inside a pass is scanned
_RISE_DIVISOR = 64  # a peak is scanned again when it has risen by this share
# A scan takes about as long for each object as filling this many new bytes does.
_BYTES_PER_OBJECT, _FIXED_COST = 4096, 256
_COST_OF_CLOSE_SCANS, _CLOSE_RISE_DIVISOR = 500_000, 16  # up to that cost, no rise is larger
_LARGE_AT_START, _MIN_LARGE = 256 << 10, 256  # the smallest blocks whose stacks are kept
_MAX_STACKS = 50_000  # at the start, and again after each scan for growth
_MIN_GROWTH, _GROWTH_DIVISOR = 64 << 10, 100
_FIRST_GROWTH_SCANS = 3  # enough to show a trend. After them, only the latest is kept


class _Trend:
    """Tells when the level at the ends of steps has risen by more than the recording shows."""

    def __init__(self) -> None:
        self.level = self.recorded_level = self.scans = 0
        self._known_step = self._known_level = self._first_level = 0
        self._gains: list[int] = []  # of the latest consecutive recorded steps
        self._was_recorded = False

    def has_grown(self, step: int, level: int, is_recorded: bool, peak: int) -> bool:
        if is_recorded and self._was_recorded and step > WARM_UP_STEPS:
            self._gains = [*self._gains[-1:], level - self.level]
        self.level, self._was_recorded = level, is_recorded
        rate = max(min(self._gains), 0) if len(self._gains) > 1 else 0
        rise = level - self._known_level - rate * (step - self._known_step)
        margin = max(_MIN_GROWTH, peak // _GROWTH_DIVISOR)
        if self.scans >= _FIRST_GROWTH_SCANS:
            margin = max(margin, (self._known_level - self._first_level) // 2)
        has_grown = not is_recorded and step > WARM_UP_STEPS and rise > margin
        if has_grown or is_recorded or step <= WARM_UP_STEPS:
            self._first_level = self._first_level if self.scans else self._known_level
            self._known_step, self._known_level = step, level
        self.recorded_level = level if is_recorded else self.recorded_level
        self.scans += has_grown
        return has_grown


class UnrecordedWork:
    """Without a watch, as on a real GPU, there are only the scans after growth, with no lines."""

    def __init__(
        self, storage_ids: StorageIds, names: ModelNames, entry_for: Callable[[Reason], Entry]
    ) -> None:
        self._storage_ids, self._names, self._entry_for = storage_ids, names, entry_for
        self._watch: Watch | None = None
        self._is_paused = self._is_in_pass = self._skips_passes = False
        self._recorded_peaks: Counter[str] = Counter()
        self._peak: Scan | None = None
        self._peak_level = self._next_scan = self._raises_until = self._cost = 0
        self._next_peak = _FIRST_PEAK
        self._large, self._stacks_left = _LARGE_AT_START, _MAX_STACKS
        self._blocks: dict[Location, Block] = {}
        self._trend = _Trend()
        self._growth: list[Scan] = []

    def start(self, watch: Watch | None) -> None:
        self._watch = watch
        self._update_watch()

    def stop(self) -> None:
        self._is_paused = True
        if self._watch:
            self._watch.close()

    def pause(self) -> None:
        """The profiler starts. A noted block may be replaced by another of its size meanwhile."""
        self._is_paused = True
        self._blocks.clear()
        self._update_watch()

    def resume(self, recorded: Iterable[RecordedWindow]) -> None:
        self._is_paused, self._recorded_peaks = False, _peaks(recorded)
        self._update_watch()

    def end_start_up(self) -> None:
        self._note_stacks(UNLIMITED)

    def restart_steps(self) -> None:
        """Forgets the iterations so far, once an optimizer has appeared."""
        self._trend, self._growth = _Trend(), []
        self._note_stacks(UNLIMITED)

    def note_blocks(
        self, large: list[Block], highest: Block | None, frame: FrameType, can_scan: bool
    ) -> None:
        if self._is_paused or not self._watch:
            return
        device = self._watch.device
        self._blocks |= {(device, each.address): each for each in large}
        self._stacks_left -= len(large)
        if highest and self._is_in_pass and highest.level < _IN_PASS * self._recorded_peaks[device]:
            # A somewhat larger batch: the recorded steps explain it better than a scan would.
            self._next_peak = highest.level + highest.level // _RISE_DIVISOR
            self._update_watch()
        elif highest:
            self._note_peak(device, highest, frame if can_scan else None)
        if self._stacks_left <= 0:
            # Passes allocate most of the blocks, and rare work is mostly between them.
            goes_on = bool(self._growth) and not self._skips_passes
            self._blocks.clear()
            self._note_stacks(self._large if goes_on else UNLIMITED, skips_passes=goes_on)

    def _note_peak(self, device: str, block: Block, frame: FrameType | None) -> None:
        """While a large model loads, each scan costs much and is replaced by the next. So once they
        have cost enough, they become rarer, and a rise between two only raises the last one's peak.
        """
        level, raised = block.level, None
        if self._peak and level < self._raises_until:
            raised = self._peak.with_higher_peak(block, self._entry_for(Reason.PEAK))
        if raised:
            self._peak, self._peak_level = raised, level
        elif level > self._next_scan:
            with gc_paused():
                found = scans.near_variables(frame) if frame else scans.nothing()
                self._peak = self._scan(found, Reason.PEAK, (device, block))
            self._peak_level, self._cost = level, self._cost + found.cost
            for_cost = min((found.cost + _FIXED_COST) * _BYTES_PER_OBJECT, level)
            close = level // _CLOSE_RISE_DIVISOR
            if self._cost < _COST_OF_CLOSE_SCANS:
                for_cost = min(for_cost, close)
            else:
                self._raises_until = level + max(for_cost, close) if frame else 0
            self._next_scan = level + max(level // _RISE_DIVISOR, for_cost)
        next_rise = level + level // _RISE_DIVISOR
        self._next_peak = next_rise if self._raises_until else self._next_scan
        self._update_watch()

    def note_pass(self, is_running: bool) -> None:
        self._is_in_pass = is_running
        if self._skips_passes:
            self._update_watch()

    def has_grown(self, step: int, level: int, is_recorded: bool) -> bool:
        """Takes the level at the end of a step, and returns whether to call `scan_growth`."""
        has_risen = level > self._trend.level
        has_grown = self._trend.has_grown(step, level, is_recorded, self._recorded_peaks.total())
        if has_risen:
            self._update_watch()
        return has_grown

    def scan_growth(self) -> None:
        """Scans, and from now on keeps the stacks of blocks like those that were added."""
        known, found = self._storage_ids.locations(), scans.everything()
        self._growth[_FIRST_GROWTH_SCANS:] = [self._scan(found, Reason.GROWTH)]
        records = found.live_scan.opening
        known |= {each.location for each in records if each.role == Category.GRADIENT}
        added = {each.location: each.bytes for each in records if each.location not in known}
        is_watched = self._watch and not (found.live_scan.totals and self._watch.device == "cpu")
        if added and is_watched:
            large = max(_smallest_that_matters(sorted(added.values())) // 2, _MIN_LARGE)
            self._note_stacks(min(self._large, large))

    def windows(
        self, recorded: Iterable[RecordedWindow], has_accelerator: bool
    ) -> list[RecordedWindow]:
        """Returns the scans that add to `recorded`. A single rise is no trend, and beside an
        accelerator the CPU only stages data."""
        kept = self._growth[:] if len(self._growth) > 1 else []
        if self._peak and self._watch and not (has_accelerator and self._watch.device == "cpu"):
            peak = _peaks(recorded)[self._watch.device]
            kept += [self._peak] * (not peak or self._peak_level > _clearly_above(peak))
        return [each.recorded for each in kept]

    def _scan(
        self, found: scans.FoundTensors, reason: Reason, peak: tuple[str, Block] | None = None
    ) -> Scan:
        entry = self._entry_for(reason)
        return Scan(found, entry, self._storage_ids, self._names, self._blocks, peak)

    def _note_stacks(self, large: int, skips_passes: bool = False) -> None:
        if large > self._large:
            self._blocks.clear()
        self._large, self._stacks_left, self._skips_passes = large, _MAX_STACKS, skips_passes
        self._update_watch()

    def _update_watch(self) -> None:
        """What has accumulated since the recorded steps raises every step's peak alike."""
        if self._watch and self._is_paused:
            self._watch.set(UNLIMITED, UNLIMITED)
        elif self._watch:
            peak = self._recorded_peaks[self._watch.device]
            growth = max(self._trend.level - self._trend.recorded_level, 0)
            above_steps = _clearly_above(peak + growth) if peak else 0
            large = UNLIMITED if self._skips_passes and self._is_in_pass else self._large
            self._watch.set(max(self._next_peak, above_steps), large)


def _peaks(windows: Iterable[RecordedWindow]) -> Counter[str]:
    """Returns each device's peak in the windows that ran the profiler."""
    found: Counter[str] = Counter()
    for each in windows:
        if any(entry.kind for entry in each.entries):
            found |= merging.peaks_of(each.part)
    return found


def _clearly_above(peak: int) -> int:
    return peak + max(peak // _EXCESS_DIVISOR, _MIN_EXCESS)


def _smallest_that_matters(sizes: list[int]) -> int:
    """Returns the size below which lie a quarter of the bytes of `sizes`, which are in order."""
    left = sum(sizes) // 4
    for size in sizes:
        if (left := left - size) < 0:
            break
    return size
