"""Everything that is derived from a trace before any label is given."""

from dataclasses import dataclass

from memprof.graph.autograd import Autograd, link
from memprof.graph.flow import DataFlow
from memprof.graph.phases import Phases, divide
from memprof.graph.places import Places
from memprof.graph.steps import Steps, find_steps
from memprof.trace import Strings, Trace


@dataclass(frozen=True, eq=False)
class Structure:
    trace: Trace
    strings: Strings  # the trace's pool, and the texts made from it
    autograd: Autograd
    phases: Phases
    steps: Steps
    places: Places
    flow: DataFlow

    @classmethod
    def of(cls, trace: Trace) -> "Structure":
        strings, autograd = Strings(trace.strings.texts), link(trace)
        phases = divide(trace, autograd)
        steps, places = find_steps(trace, phases), Places(trace, autograd, strings)
        return cls(trace, strings, autograd, phases, steps, places, DataFlow(trace))
