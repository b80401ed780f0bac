"""`Trace`: what every reader returns, whatever the source."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import StrEnum

from memprof.allocator.gpus import SIZE_UNCERTAINTY
from memprof.trace.columns import Strings, Table
from memprof.trace.notes import Note
from memprof.trace.schema import (
    Allocations,
    Blocks,
    Calls,
    Frames,
    Gaps,
    Holds,
    Iterations,
    Ooms,
    Ops,
    Readings,
    Roles,
    RunSteps,
    Spans,
    Totals,
    Uses,
)


class Evidence(StrEnum):
    """What a trace can show. Layers after the readers ask for this, never for its source."""

    TIMES = "times"  # allocations have lifetimes
    ADDRESSES = "addresses"  # allocations are the allocator's own, and not a summary of them
    ALLOCATOR_HISTORY = "allocator_history"  # blocks, segments, and the stack of each request
    LIVE_PROCESS = "live_process"  # read in the profiled process, with access to its tensors
    OPERATORS = "operators"  # operators have durations; a snapshot has only instants
    TENSORS = "tensors"  # operators name the storages they were given
    KERNELS = "kernels"  # work ran on an accelerator, whether or not its memory is here
    LIVE_SCAN = "live_scan"  # live tensors were listed when the window opened and closed
    END_ONLY = "end_only"  # memory changed over time, but only its final state is known
    HOLDERS = "holders"  # Python's objects were searched for what holds each tensor


@dataclass(frozen=True)
class FailedRequest:
    """The first allocation that would have failed on a real device."""

    requested: int
    allocated: int  # at that moment
    operator: str
    place: str
    step: int | None  # None before the first step
    growth: int = 0  # bytes per step, if the failure is extrapolated into a skipped step
    may_be_earlier: bool = False  # steps before it were skipped


@dataclass(frozen=True)
class FileChanges:
    """The numbers of files that an isolated script would have changed."""

    created: int
    modified: int
    removed: int


@dataclass(frozen=True)
class Simulation:
    """The device that was simulated, and the peaks of the whole run on it, in bytes."""

    gpu: str
    memory: int
    context: int  # assumed to be taken outside PyTorch's allocator
    ranks: int
    allocated: int
    reserved: int
    shortfall: FailedRequest | None
    extent: str | None = None  # what the verdict covers
    is_lower_bound: bool = False  # the run may have ended before its largest step
    not_reached: tuple[str, ...] | None = None  # None in older files, which did not look further
    has_skipped_steps: bool = False
    file_changes: FileChanges | None = None  # None if the script was not isolated
    offloaded: int = 0  # weights that an inferred device map has no room for. The peaks have them

    @property
    def omitted_parts(self) -> tuple[str, ...]:
        """The parts of the job that the verdict leaves out."""
        if self.not_reached is None:
            return ("the rest of the script",) if self.extent else ()
        return self.not_reached

    @property
    def fits(self) -> bool:
        return self.shortfall is None and not self.offloaded

    @property
    def usable(self) -> int:
        """The bytes that are available to PyTorch's allocator."""
        return self.memory - self.context

    @property
    def needed(self) -> int:
        return self.reserved + self.context

    @property
    def room(self) -> int:
        """The usable bytes that were never reserved. Negative if the run overflows."""
        return self.usable - self.reserved

    @property
    def has_narrow_margin(self) -> bool:
        """Whether another driver could leave too little. PyTorch can free its cache, so the room
        beside the allocated memory counts too."""
        return max(self.room, (self.usable - self.allocated) // 2) < SIZE_UNCERTAINTY


@dataclass(frozen=True, eq=False)
class Trace:
    """The recorded facts. A source with less evidence leaves tables and columns empty."""

    source: str  # "profiler", "chrome", "snapshot", "timeline" or "rpc". No logic reads it.
    evidence: frozenset[Evidence]
    start: int
    end: int
    strings: Strings
    allocations: Allocations
    ops: Ops = field(default_factory=Ops.of)
    uses: Uses = field(default_factory=Uses.of)
    roles: Roles = field(default_factory=Roles.of)
    holds: Holds = field(default_factory=Holds.of)
    calls: Calls = field(default_factory=Calls.of)
    frames: Frames = field(default_factory=Frames.of)
    scopes: Spans = field(default_factory=Spans.of)
    totals: Totals = field(default_factory=Totals.of)
    ooms: Ooms = field(default_factory=Ooms.of)
    blocks: Blocks = field(default_factory=Blocks.of)
    # These four come only from a script that was run under memprof.
    gaps: Gaps = field(default_factory=Gaps.of)
    steps: RunSteps = field(default_factory=RunSteps.of)
    iterations: Iterations = field(default_factory=Iterations.of)
    readings: Readings = field(default_factory=Readings.of)
    capacity: Mapping[str, int] = field(default_factory=dict)  # bytes, by device
    is_expandable: bool | None = None  # whether expandable_segments was on, if the source says
    rank: int | None = None
    simulation: Simulation | None = None  # if set, times give only the order of events
    notes: tuple[Note, ...] = ()
    caveat: str | None = None  # why the real peak may be higher than the recorded peak

    def has(self, evidence: Evidence) -> bool:
        return evidence in self.evidence

    @property
    def has_clock(self) -> bool:
        """Whether times are real. Otherwise they give only the order of events: in a simulation,
        and in an allocator history without timestamps, whose entries are numbered from 0."""
        is_numbered = self.has(Evidence.ALLOCATOR_HISTORY) and self.start <= 0
        return self.simulation is None and not is_numbered

    @classmethod
    def table_types(cls) -> dict[str, type[Table]]:
        return {
            member.name: member.type
            for member in fields(cls)
            if isinstance(member.type, type) and issubclass(member.type, Table)
        }
