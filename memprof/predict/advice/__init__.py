"""`suggest`: tries the changes that can be predicted, and ranks them by their cost."""

from memprof.predict.advice.ranking import suggest

__all__ = ["suggest"]
