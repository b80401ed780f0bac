"""Making, saving and showing figures, without pyplot and so without a backend or a display."""

import base64
import io
from typing import Any, BinaryIO

from matplotlib.figure import Figure

from memprof.views.progress import notebook_shell

# Names come from users, so matplotlib must not parse their dollar signs as maths.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_DPI = 160


def new_figure(width: float = 10, height: float = 4.4) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def save(figure: Figure, stream: BinaryIO, kind: str) -> None:
    figure.savefig(stream, format=kind, dpi=_DPI, facecolor="white")


def as_png(figure: Figure) -> bytes:
    sink = io.BytesIO()
    figure.savefig(sink, format="png", dpi=100, facecolor="white")
    return sink.getvalue()


def as_image_tag(figure: Figure) -> str:
    data = base64.b64encode(as_png(figure)).decode()
    return f'<img alt="Memory over time" style="max-width:100%" src="data:image/png;base64,{data}">'


def show_in_notebook(figure: Figure) -> None:
    """Shows the figure when the cell ends, so that later lines can still change it."""
    shell = notebook_shell()
    if shell is None:
        return

    def show() -> None:
        shell.events.unregister("post_execute", show)
        shell.display_pub.publish({"image/png": base64.b64encode(as_png(figure)).decode()})

    shell.events.register("post_execute", show)
