"""Replaying a recording with a change made. docs/predict.md has the method and its limits."""

from memprof.predict.change import Change
from memprof.predict.replay import predict

__all__ = ["Change", "predict"]
