"""what grew at the peak from one run to another"""

import argparse

from memprof.cli import common


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A")
    parser.add_argument("after", metavar="B")
    parser.add_argument("-o", "--output", help="also draw both timelines: .png, .svg or .pdf")
    common.add_device(parser)
    common.add_grouping(parser)
    common.add_json(parser)


def execute(options: argparse.Namespace) -> None:
    import memprof
    from memprof.analyses.groups import Grouping
    from memprof.analyses.timeline import stack
    from memprof.files import atomic_write
    from memprof.units import format_size
    from memprof.views import saving, wording
    from memprof.views.document import Paragraph

    suffix = options.output and saving.suffix_of(options.output, saving.PICTURES)
    before, after = memprof.load(options.before), memprof.load(options.after)
    device, depth, fold = options.device, options.depth, options.fold
    table = memprof.diff(before, after, options.by, device=device, depth=depth, fold=fold)
    if suffix:
        from memprof.views import chart, figures

        titled = {f"Before: {options.before}": before, f"After: {options.after}": after}
        grouping = Grouping.of(options.by, depth, fold)
        stacks = {title: stack(each._ledger, device, grouping) for title, each in titled.items()}
        with atomic_write(options.output) as stream:
            figures.save(chart.comparison(stacks), stream, suffix[1:])
    old, new = before.peak(device), after.peak(device)
    sizes = f"{format_size(old.bytes)} on {old.device} to {format_size(new.bytes)} on {new.device}"
    change = Paragraph(f"Peak {format_size(new.bytes - old.bytes, signed=True)}:", f"from {sizes}")
    common.show(options, [change, wording.frame(table.reset_index())], table)
