"""The options that narrow a file to a part of its run."""

import argparse
import re
from typing import Any

from memprof.errors import InputError


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--step", type=int, metavar="N", help="only this step; -1 is the last")
    parser.add_argument(
        "--phase", metavar="NAME", help="only this phase: forward, backward, optimizer or other"
    )
    parser.add_argument("--scope", metavar="NAME", help="only this record_function scope")
    parser.add_argument(
        "--time",
        metavar="FROM:TO",
        help="only this time range from the start, such as 1.5s:2s or :300ms",
    )


def load(options: argparse.Namespace, file: str | None = None) -> Any:
    """Returns the chosen part of `file`, which is by default the command's only file."""
    import memprof
    from memprof.api.commands import start_time

    profile = memprof.load(options.file if file is None else file)
    if {options.step, options.phase, options.scope, options.time} == {None}:
        return profile
    time = None if options.time is None else _time(options.time, start_time(profile))
    return profile.window(options.step, options.scope, time, phase=options.phase)


def _time(text: str, start: int) -> tuple[int | None, int | None]:
    """Parses `--time`. A time with a unit counts from `start`; a bare number is a `time_ns`."""
    from memprof.units import parse_duration

    def moment(part: str) -> int | None:
        if (since := parse_duration(part)) is not None:
            return start + since
        if part.strip().isdecimal() and (int(part) >= start or not int(part)):
            return int(part)
        if part.strip() or len(parts) != 2:
            raise InputError(
                f"--time {text}: give FROM:TO, each with its unit, such as 1.5s:2s or :300ms."
            )
        return None

    parts = re.split("[:,]", text)
    first, last = map(moment, parts if len(parts) == 2 else ("", ""))
    if first is not None and last is not None and first >= last:
        raise InputError(f"--time {text}: give the earlier time first.")
    return first, last
