"""Charts with more choices than `MemoryProfile.save` has."""

from collections.abc import Mapping

from memprof.analyses.groups import Grouping
from memprof.analyses.timeline import stack
from memprof.api.profile import By, Device, MemoryProfile
from memprof.api.writers import WRITERS, Request
from memprof.files import atomic_write
from memprof.views import formats

Style = tuple[By, int | None, bool]  # by, depth and fold


def save_chart(
    profile: MemoryProfile, path: str, device: Device, style: Style, reserved: bool
) -> None:
    request = Request(profile._table, device, Grouping.of(*style), reserved)
    with atomic_write(path) as stream:
        WRITERS[formats.suffix_of(path)](stream, request)


def save_comparison(
    titled: Mapping[str, MemoryProfile], path: str, device: Device, style: Style
) -> None:
    from memprof.views import chart, figures

    grouping = Grouping.of(*style)
    stacks = {title: stack(each._table, device, grouping) for title, each in titled.items()}
    with atomic_write(path) as stream:
        figures.save(chart.comparison(stacks), stream, formats.suffix_of(path)[1:])
