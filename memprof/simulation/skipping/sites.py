"""The places in the script's code that report to the hooks. Rewritten code names them by number."""

from typing import NamedTuple


class Site(NamedTuple):
    place: str  # the file's name and the line
    is_own: bool  # the user's code, and not a library's
    is_broad: bool = False  # an `except` clause that catches any error
    # These describe a loop.
    has_exit: bool = False  # a `break` or a `return`
    is_while_true: bool = False
    sums: frozenset[str] = frozenset()  # the variables that it updates with `+=` or the like


sites: list[Site] = []
training_calls: list[str] = []  # the places at which the user's code calls `backward` or the like


def add_site(site: Site) -> int:
    sites.append(site)
    return len(sites) - 1
