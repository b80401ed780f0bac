"""bytes gained in each step, by source line"""

import argparse

from memprof.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_file(parser)
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.views.document import Paragraph
    from memprof.views.phrases import frame

    profile = memprof.load(options.file)
    common.say_if_simulated(profile)
    table = profile.leaks(device=options.device)
    nothing = Paragraph("No leaks:", "no line gains memory from step to step.")
    common.show(options, [frame(table) if len(table) else nothing], table)
