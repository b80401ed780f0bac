"""`RunIndex`: everything that is derived from a trace before labelling. It never changes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memprof.graph.accumulation import Accumulations, Leaves, find_accumulations, find_leaves
from memprof.graph.autograd import Autograd, link_autograd
from memprof.graph.digraph import FlowDiGraph
from memprof.graph.flow import FlowGraph, Saves
from memprof.graph.flow_builder import build_flow_graph
from memprof.graph.lifetimes import Lifetimes, find_lifetimes
from memprof.graph.nested import Nested, find_nested
from memprof.graph.phases import Phases, find_phases
from memprof.graph.places import Places
from memprof.graph.saved_tensors import freed_by_backward
from memprof.graph.steps import Steps, find_steps
from memprof.graph.usage import Usage
from memprof.trace import Evidence, Mask, Strings, Trace
from memprof.trace.columns import mask_of


@dataclass(frozen=True, eq=False)
class RunIndex:
    trace: Trace
    strings: Strings  # the trace's pool, and the texts made from it
    autograd: Autograd
    phases: Phases
    nested: Nested
    steps: Steps
    places: Places
    lifetimes: Lifetimes
    usage: Usage
    flow: FlowGraph

    def __post_init__(self) -> None:
        """Makes the columns read-only. A rule that changed one would affect every later rule."""
        for part in (
            self.autograd,
            self.phases,
            self.nested,
            self.places,
            self.lifetimes,
            self.usage,
        ):
            for column in vars(part).values():
                if isinstance(column, np.ndarray):
                    column.setflags(write=False)

    @classmethod
    def of(cls, trace: Trace) -> "RunIndex":
        strings, autograd = Strings(trace.strings.texts), link_autograd(trace)
        phases = find_phases(trace, autograd)
        nested = find_nested(trace, autograd, phases)
        lifetimes = find_lifetimes(trace, autograd, phases)
        return cls(
            trace=trace,
            strings=strings,
            autograd=autograd,
            phases=phases,
            nested=nested,
            steps=find_steps(trace, phases),
            places=Places(trace, autograd, strings),
            lifetimes=lifetimes,
            usage=Usage(trace, phases),
            flow=build_flow_graph(trace, autograd, phases, nested, lifetimes),
        )

    @property
    def has_tensor_ids(self) -> bool:
        return self.trace.has(Evidence.TENSORS)

    @cached_property
    def digraph(self) -> FlowDiGraph:
        """`flow` in networkx. It has a Python object for each node, so it is built on first use."""
        return FlowDiGraph(self.trace, self.flow)

    @property
    def saves(self) -> Saves:
        return self.flow.saves

    @cached_property
    def is_saved(self) -> Mask:
        """Selects the allocations that are saved for backward, according to the graph's edges and
        to the live-tensor scan, which reads the autograd graphs that are alive."""
        if self.has_tensor_ids:
            saved = mask_of(self.saves.allocation, len(self.trace.allocations))
        else:
            saved = freed_by_backward(
                self.trace, self.autograd, self.phases, self.nested, self.lifetimes
            )
        saved |= self.usage.reported_as("saved") & ~self.lifetimes.is_scratch
        saved.setflags(write=False)
        return saved

    @cached_property
    def accumulations(self) -> Accumulations:
        return find_accumulations(self.trace, self.autograd, self.lifetimes, self.flow)

    def leaves(self, weights: Mask, candidates: Mask | bool = False) -> Leaves:
        return find_leaves(self.trace, self.flow, self.accumulations, weights | candidates, weights)
