"""The allocator's settings, as in `expandable_segments:True,max_split_size_mb:128`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SETTING = re.compile(r"(\w+)\s*:\s*(\[.*?\]|[\w.]+)")


class Settings(NamedTuple):
    is_expandable: bool
    others: list[str]  # the names of the other settings that affect device memory

    @classmethod
    def of(cls, environment: Mapping[str, str], set_since: str) -> "Settings":
        """Parses the first of torch's environment variables that is set, as torch does, followed by
        `set_since`: the settings made at run time."""
        text = next(filter(None, map(environment.get, _VARIABLES)), "")
        given = dict(_SETTING.findall(f"{text},{set_since}"))
        is_expandable = given.pop("expandable_segments", None) == "True"
        return cls(is_expandable, [name for name in given if not name.startswith("pinned_")])
