"""rank the changes that would lower the peak"""

import argparse

from memprof.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_file(parser)
    parser.add_argument("--budget", metavar="SIZE", help="also find what fits, such as in 24GiB")
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.views import wording
    from memprof.views.document import Paragraph

    profile = memprof.load(options.file)
    table = profile.suggest(options.budget, device=options.device)
    peak = profile.peak(options.device)
    parts = [wording.headline(peak), *wording.suggestions(table)]
    if not len(table):
        parts.append(Paragraph("", "None of the changes that memprof can predict would lower it."))
    elif options.budget and not table["fits"].any():
        parts.append(Paragraph("", "No one change fits the budget. Combine them with what_if()."))
    common.show(options, parts, table)
