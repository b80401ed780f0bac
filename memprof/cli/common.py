"""Options and output that the commands share."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TextIO

from memprof.errors import FileError, InputError
from memprof.files import resolved

if TYPE_CHECKING:
    from memprof.views.document import Part

FAILED, ERROR = 1, 2
_PIPE_WIDTH = 200


def add_file(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    add_device(parser)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", help="such as cuda:1, 1 or cpu; by default the fullest accelerator"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def add_grouping(parser: argparse.ArgumentParser, default: str | None = "category") -> None:
    parser.add_argument(
        "--by",
        default=default,
        type=lambda text: list(dict.fromkeys(name.strip() for name in text.split(","))),
        metavar="COLUMNS",
        help="group by these columns, such as module or category,source",
    )
    parser.add_argument("--depth", type=int, metavar="N", help="keep N parts of module names")
    parser.add_argument("--fold", action="store_true", help="merge repeated layers")


def say_if_simulated(*profiles: Any) -> None:
    """For an answer that has no notes of its own."""
    from memprof.api.summary import is_simulated

    if any(map(is_simulated, profiles)):
        complain("note: this comes from a simulation, and was not measured.")


def lacks_unit(size: str | None) -> bool:
    """No one means so few bytes."""
    return bool(re.fullmatch(r"\s*(\d{1,6}|\d*\.\d*)\s*", size or ""))


def say_if_bytes(flag: str, size: str | None) -> None:
    if lacks_unit(size):
        complain(f"note: {flag} {size} has no unit, so it is bytes. Did you mean {size}GiB?")


def require_other_file(output: str, *inputs: str) -> None:
    target = resolved(output)
    if os.path.exists(target) and any(
        os.path.exists(each) and target.samefile(each) for each in map(resolved, inputs)
    ):
        raise InputError(f"{output} is the input, and would be lost. Choose another name for -o.")


def show(options: argparse.Namespace, parts: "Sequence[Part]", data: Any) -> None:
    """Prints `data` for --json, and otherwise `parts`."""
    from rich.console import Console

    from memprof.views import document, plain

    if sys.stdout is None:
        raise FileError("stdout is closed, so the answer cannot be written.")
    if options.json:
        print(json.dumps(plain.plain(data), indent=2))
        return
    if hasattr(sys.stdout, "reconfigure"):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as text:  # on a broken pipe, rich itself would exit with 1
        document.write(parts, console)
    sys.stdout.write(text.get())


def complain(message: str, stream: TextIO | None = None) -> None:
    """One line on stderr. File names in it may hold control codes."""
    line = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in message)
    if stream := stream or sys.stderr:
        stream.write(f"memprof: {line}\n")
