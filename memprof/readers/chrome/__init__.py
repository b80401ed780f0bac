"""Chrome traces from `export_chrome_trace`, the TensorBoard handler and the edge profiler."""

from memprof.readers.chrome.reader import read

__all__ = ["read"]
