"""The public functions and classes, and everything else that the front ends call.

This file imports nothing, so that `memprof run` and pytest start without pandas.
"""
