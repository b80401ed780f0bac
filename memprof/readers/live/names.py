"""Names from the profiler.

It keeps only pointers to the names of Python's code. Code that dies in the window, as a module's
body does after its import, leaves names that may no longer be UTF-8.
"""

from typing import Any


def text_of(event: Any, attribute: str = "name") -> str:
    """An attribute of an event or a frame, or the result of such a method."""
    try:
        value = getattr(event, attribute)
        return value if type(value) is str else str(value())
    except UnicodeDecodeError:
        return "<invalid name>"
