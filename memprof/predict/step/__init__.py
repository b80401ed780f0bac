"""`Step`: a recording in a form that can be changed and replayed."""

from memprof.predict.step.building import build_step
from memprof.predict.step.model import HeldBy, Holds, Step, caveats

__all__ = ["HeldBy", "Holds", "Step", "build_step", "caveats"]
