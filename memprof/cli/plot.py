"""draw the timeline, as a picture or as an interactive page"""

import argparse

from memprof.cli import common, windows


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_file(parser)
    parser.add_argument(
        "-o",
        "--output",
        default="memory.png",
        help=".png, .svg, .pdf or .html (default: %(default)s)",
    )
    windows.add_options(parser)
    common.add_grouping(parser)
    parser.add_argument(
        "--reserved", action="store_true", help="add a line for the reserved memory (pictures only)"
    )


def execute(options: argparse.Namespace) -> None:
    from memprof.api.commands import save_chart
    from memprof.errors import InputError
    from memprof.views import formats

    suffix = formats.suffix_of(options.output, (*formats.PICTURES, ".html"))
    common.require_other_file(options.output, options.file)
    if suffix == ".html" and (options.depth or len(options.by) > 1):
        raise InputError("--depth and several columns need a picture, such as .png.")
    profile = windows.load(options)
    grouping = options.by, options.depth, options.fold
    save_chart(profile, options.output, options.device, grouping, options.reserved)
    for note in profile.notes:
        common.print_stderr(f"note: {note}")
