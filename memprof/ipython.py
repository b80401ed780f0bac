"""The `%%memprof` cell magic."""

from contextlib import suppress
from typing import Any

import memprof
from memprof.errors import InputError, MemprofError


def register(shell: Any) -> None:
    def magic(line: str, cell: str) -> "memprof.MemoryProfile":
        """Records the memory of this cell.

        Usage:
            %%memprof [name]

        Args:
            line: Optionally, the name of a variable to store the profile in.
            cell: The code to run, in the notebook's namespace.

        Returns:
            The cell's `MemoryProfile`, which the notebook displays. If the cell raises, as when
            memory runs out, the profile is still stored, and is displayed before the error.

        Raises:
            InputError: If the text after `%%memprof` is not a variable name.
            MemprofError: If PyTorch is not installed, or the cell allocates no tensor memory.
        """
        name = line.strip()
        if name and not name.isidentifier():
            raise InputError(f"%%memprof takes a variable's name or nothing, not {name!r}.")
        source = shell.transform_cell(cell)
        source = "\n" * (1 + cell.count("\n", 0, len(cell) - len(cell.lstrip()))) + source
        code = shell.compile(source, shell.compile.cache(source, _cell_number(shell)), "exec")
        recording = memprof.record()
        try:
            with recording:
                exec(code, shell.user_global_ns, shell.user_ns)
        except BaseException:
            from IPython.display import display

            with suppress(MemprofError):  # the cell's own error matters more
                display(_store_profile(shell, name, recording))
            raise
        return _store_profile(shell, name, recording)

    shell.register_magic_function(magic, "cell", "memprof")


def _cell_number(shell: Any) -> int:
    return max(len(shell.history_manager.input_hist_raw) - 1, 1)


def _store_profile(shell: Any, name: str, recording: Any) -> "memprof.MemoryProfile":
    profile = memprof.categorize(recording)
    if name:
        shell.user_ns[name] = profile
    return profile
