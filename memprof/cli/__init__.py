"""The `memprof` command. Each subcommand has a file, which imports what it needs when it runs."""

import argparse
import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import suppress

from memprof.cli import check, convert, diff, leaks, plot, ranks, run, simulate, suggest, summary
from memprof.cli.common import ERROR, complain
from memprof.errors import MemprofError, MemprofWarning

_COMMANDS = (summary, plot, convert, run, simulate, diff, leaks, ranks, suggest, check)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="memprof",
        description="Explains PyTorch memory. FILE is a .memprof file, a Chrome trace, an "
        "allocator snapshot or an export_memory_timeline file, packed or not.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in _COMMANDS:
        name = command.__name__.rpartition(".")[2]
        own = commands.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.configure(own)
        own.set_defaults(execute=command.execute)
    options = parser.parse_args(argv)
    if options.execute is run.execute:
        return _run_script(options)
    try:
        return _answer(options)
    except OSError as error:  # readers and writers of files raise their own errors
        if not isinstance(error, BrokenPipeError):  # such as `| head`
            with suppress(OSError):
                complain(f"the answer could not be given ({error}). Check where it is sent.")
        for descriptor in (1, 2):  # Python would fail on them again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    except Exception:  # a fault of memprof's own. Python's status would be 1, which is a verdict.
        traceback.print_exc()
    return ERROR


def _answer(options: argparse.Namespace) -> int:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", MemprofWarning)
            warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
            status: int = options.execute(options) or 0
        if sys.stdout:
            sys.stdout.flush()
        return status
    except MemprofError as error:
        complain(str(error))
    except MemoryError:
        complain("this machine ran out of memory. Use a larger one, or record fewer steps.")
    except KeyboardInterrupt:
        return 130
    return ERROR


def _run_script(options: argparse.Namespace) -> int:
    """The script's warnings, exceptions and exit are its own business."""
    try:
        script = run.execute(options)
    except MemprofError as error:
        complain(str(error))
        return ERROR
    script()
    return 0
