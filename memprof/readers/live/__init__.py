"""Reads live profiler objects. Its modules import torch."""
