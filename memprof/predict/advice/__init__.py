"""Trying the changes that can be predicted, and ranking them as an expert would."""

from memprof.predict.advice.ranking import suggest

__all__ = ["suggest"]
