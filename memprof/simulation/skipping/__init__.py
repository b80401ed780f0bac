"""Reaching the end of a job without running every step.

The script's loops are rewritten as they are compiled, so that they report to `hooks.py`. Once a
loop's iterations repeat, it skips to the next one that may differ: a larger batch, a change in one
of its conditions, or its last. Its counters are moved on to match. No pass is replaced or
approximated: an iteration is either simulated in full or left out.
"""
