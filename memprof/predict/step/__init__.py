"""A recording as a step that can be replayed."""

from memprof.predict.step.building import replayable
from memprof.predict.step.model import By, Holds, Step, caveats

__all__ = ["By", "Holds", "Step", "caveats", "replayable"]
