"""compare the peaks of a distributed job's ranks"""

import argparse
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from memprof.cli import common
from memprof.errors import FileError, InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", metavar="DIR", nargs="+", help="a folder with each rank's file, or the files"
    )
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="read the files on this Dask cluster"
    )
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.views.ranks import rank_parts

    with _executor(options.scheduler) as executor:
        table = memprof.compare_ranks(options.paths, executor)
    errors = table["error"].dropna().tolist()
    if len(errors) == len(table):
        raise FileError(f"no file could be read. {errors[0]}")
    common.show(options, rank_parts(table), table)


@contextmanager
def _executor(address: str | None) -> Iterator[Executor | None]:
    if address is None:
        yield None
        return
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask: pip install 'dask[distributed]'.") from None
    try:
        client = Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address} ({error}). Check it.") from error
    with client:
        yield client.get_executor(pure=False)
