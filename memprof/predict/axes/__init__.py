"""Finds the batch axis of the model's inputs, and follows it through the operators."""

from memprof.predict.axes.batch import BatchScaling

__all__ = ["BatchScaling"]
