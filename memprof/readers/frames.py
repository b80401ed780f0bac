"""Building the tree of distinct call stacks."""

from memprof.semantics.frames import is_in_package_folder, short_path
from memprof.trace import NONE, Frames, Strings

CallSite = tuple[str, int, str]  # file, line and function


class FrameTree:
    def __init__(self, strings: Strings) -> None:
        self._strings = strings
        self.rows: dict[tuple[int, str, int, str], int] = {}

    def add(self, parent: int, file: str, line: int, function: str) -> int:
        return self.rows.setdefault((parent, file, line, function), len(self.rows))

    def table(self) -> Frames:
        code = self._strings.code
        files = {file: code(short_path(file)) for file in self.files()}
        installed = {file: is_in_package_folder(file) or NONE for file in files}
        return Frames.from_rows(
            [
                (parent, files[file], line, code(name), installed[file], NONE, NONE, NONE)
                for parent, file, line, name in self.rows
            ]
        )

    def files(self) -> list[str]:
        return list(dict.fromkeys(row[1] for row in self.rows))
