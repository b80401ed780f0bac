"""The errors that users see. Each message gives the cause and the remedy."""


class MemprofError(Exception):
    """The base class of every error that memprof raises on purpose.

    The message gives the cause and the remedy. The subclasses that docstrings name are `InputError`
    (also a `ValueError`), `FileError` and `EvidenceError`; catch them as `MemprofError`.
    """


class InputError(MemprofError, ValueError):
    """An argument or a profiler option is invalid."""


class FileError(MemprofError):
    """A file cannot be read or written."""


class EvidenceError(MemprofError):
    """The trace did not record what the requested analysis needs."""


class MemprofWarning(UserWarning):
    """The result is usable, but part of the input was lost."""
