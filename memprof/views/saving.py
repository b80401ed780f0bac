"""Writing a profile in the format that a file's suffix names."""

from pathlib import Path
from typing import BinaryIO

from memprof.analyses.groups import Grouping
from memprof.analyses.timeline import stack
from memprof.errors import InputError
from memprof.files import StrPath
from memprof.ledger import Ledger
from memprof.views import exports, report

PICTURES = (".png", ".svg", ".pdf")
# Longer suffixes go first.
SUFFIXES = (
    *(".memprof", *PICTURES, ".html", ".csv", ".parquet"),
    *(".perfetto.json", ".raw.json.gz", ".raw.json", ".json.gz", ".json"),
)


def suffix_of(path: StrPath, allowed: tuple[str, ...] = SUFFIXES) -> str:
    name = Path(path).name.lower()
    name = f".{name}" if name.startswith("raw.json") else name
    suffix = next((each for each in SUFFIXES if name.endswith(each)), None)
    if suffix not in allowed:
        raise InputError(
            f"{path}: the suffix {Path(path).suffix!r} names no format that can be written here. "
            f"Use one of: {', '.join(allowed)}."
        )
    return suffix


def write(stream: BinaryIO, suffix: str, ledger: Ledger, device: object) -> None:
    """Any format but .memprof, which holds the trace and is no view of it."""
    if suffix in PICTURES:
        from memprof.views import chart, figures  # matplotlib takes half a second to import

        figure = figures.new_figure()
        chart.draw(stack(ledger, device, Grouping.of("category")), figure.subplots())
        figures.save(figure, stream, suffix[1:])
    elif suffix == ".html":
        stream.write(report.page(ledger, device, "category").encode())
    elif suffix == ".csv":
        exports.write_csv(stream, exports.allocations(ledger, device))
    elif suffix == ".parquet":
        exports.allocations(ledger, device).to_parquet(stream)
    elif suffix == ".perfetto.json":
        exports.write_perfetto(stream, ledger)
    else:
        layout = exports.write_raw if ".raw." in suffix else exports.write_coalesced
        layout(stream, ledger, device, suffix.endswith(".gz"))
