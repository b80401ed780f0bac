"""Reads names from the profiler's events.

The profiler keeps only pointers to the names of Python code. Code that is freed during the window,
as a module's body is after its import, leaves names that may not be valid UTF-8.
"""

from typing import Any


def text_of(event: Any, attribute: str = "name") -> str:
    """Returns an attribute of an event or a frame as text, and calls it if it is a method."""
    try:
        value = getattr(event, attribute)
        return value if type(value) is str else str(value())
    except UnicodeDecodeError:
        return "<invalid name>"
