"""Suggested code, for the user to paste. It assumes only the names `model` and `optimizer`."""

import textwrap
from dataclasses import dataclass

WIDTH = 88


@dataclass(frozen=True)
class Code:
    blocks: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()

    @classmethod
    def of(cls, where: str, *lines: str, imports: tuple[str, ...] = ()) -> "Code":
        """Returns the lines under `where` as a comment. `where` may contain module names, so line
        breaks in it are replaced to keep it a comment."""
        shown = "".join(each if each.isprintable() else " " for each in where)
        comment = textwrap.wrap(shown, WIDTH - 2, break_long_words=False, break_on_hyphens=False)
        return cls(("\n".join([*(f"# {line}" for line in comment), *lines]),), imports)

    def __add__(self, other: "Code") -> "Code":
        blocks = tuple(dict.fromkeys(self.blocks + other.blocks))
        return Code(blocks, tuple(dict.fromkeys(self.imports + other.imports)))

    def __str__(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(self.imports), *self.blocks]))
