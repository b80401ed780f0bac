"""show the bytes gained in each step, by source line"""

import argparse

from memprof.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_file(parser)
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.views.common import dataframe_table, note_parts
    from memprof.views.document import Paragraph

    profile = memprof.load(options.file)
    common.note_if_simulated(profile)
    table = profile.leaks(device=options.device)
    notes = table.attrs["notes"]
    nothing = Paragraph("No leaks:", "no line gains memory from step to step.")
    if notes:
        nothing = Paragraph("No leaks found,", "within the limits that the notes give.")
    common.show(
        options, [dataframe_table(table) if len(table) else nothing, *note_parts(notes)], table
    )
    for note in notes if options.json else ():  # the JSON is a list of rows
        common.print_stderr(f"note: {note}")
