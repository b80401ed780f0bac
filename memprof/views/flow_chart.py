"""The data-flow graph around one allocation."""

from collections import Counter

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb

from memprof.analyses.explain import Box
from memprof.units import format_size
from memprof.views.document import printable, shortened
from memprof.views.figures import LITERAL
from memprof.views.palette import colours


def draw(boxes: list[Box], arrows: list[tuple[Box, Box]], hidden: int, ax: Axes) -> None:
    """Operators are white; tensors have the colour of their category."""
    height, placed = Counter(box.column for box in boxes), Counter[int]()
    columns = sorted(height)
    categories = list(dict.fromkeys(box.category for box in boxes if box.category))
    colour = dict(zip(categories, colours(["category"], categories), strict=True))
    drawn = {}
    for box in boxes:
        y = (height[box.column] - 1) / 2 - placed[box.column]
        placed[box.column] += 1
        fill = colour.get(box.category or "", "white")
        lines = [box.title, box.detail]
        if box.category:
            lines = [f"{box.title} {box.category}", f"{format_size(box.bytes)} {box.detail}"]
        frame = {
            "boxstyle": "round,pad=0.5" if box.category else "square,pad=0.5",
            "facecolor": fill,
            "linewidth": 2.5 if box.column == 2 else 0.7,
        }
        drawn[box.key] = ax.text(
            columns.index(box.column),
            y,
            "\n".join(printable(shortened(line, 28)) for line in lines if line),
            ha="center",
            va="center",
            fontsize=8,
            color="white" if sum(to_rgb(fill)) < 1.3 else "black",
            bbox=frame,
            **LITERAL,
        )
    for tail, head in arrows:
        start, stop = drawn[tail.key], drawn[head.key]
        ax.annotate(
            "",
            (0, 0.5),
            (1, 0.5),
            xycoords=stop,
            textcoords=start,
            arrowprops={"arrowstyle": "-|>", "color": "#555555", "shrinkA": 5, "shrinkB": 5},
        )
    reach = max(height.values()) / 2 + 0.1
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-reach, reach))
    ax.set_axis_off()
    if hidden:
        ax.text(
            1, 0, f"{hidden} more operators use it", transform=ax.transAxes, ha="right", fontsize=8
        )
