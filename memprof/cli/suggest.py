"""rank the changes that would lower the peak"""

import argparse

from memprof.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_file(parser)
    parser.add_argument(
        "--budget", metavar="SIZE", help="plan for a device of this size, such as 24GiB"
    )
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.views.peak import headline
    from memprof.views.suggestions import suggestion_parts

    profile = memprof.load(options.file)
    table = profile.suggest(options.budget, device=options.device)
    common.note_if_unitless("--budget", options.budget)
    parts = [headline(profile.peak(options.device)), *suggestion_parts(table)]
    common.show(options, parts, table)
