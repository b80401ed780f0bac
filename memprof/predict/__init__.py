"""Replaying a recording with a change made. docs/predict.md has the method and its limits."""

from memprof.predict.replay import Change, predict

__all__ = ["Change", "predict"]
