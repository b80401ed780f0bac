"""Replays a recording with a change applied. docs/predict.md has the method and its limits."""

from memprof.predict import arguments  # registers the arguments that `Change` accepts
from memprof.predict.change import Change
from memprof.predict.replay import predict

__all__ = ["Change", "arguments", "predict"]
