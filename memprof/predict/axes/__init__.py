"""The batch as an axis, followed through the graph from the model's inputs."""

from memprof.predict.axes.batch import BatchScaling

__all__ = ["BatchScaling"]
