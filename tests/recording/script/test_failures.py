import pytest
import torch

from memprof.recording.script.failures import find_oom
from tests.support import GIB, MIB, line_of


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "CUDA out of memory. Tried to allocate 1.50 GiB. GPU 3 has a total capacity of 79.14 "
            "GiB of which 12.25 MiB is free.",
            ("cuda:3", 3 * GIB // 2, 49 * MIB // 4),
        ),
        ("HIP out of memory. Tried to allocate 512 bytes. GPU 0 has", ("cuda:0", 512, -1)),
        ("CUDA out of memory. Tried to allocate more than 1EB memory.", ("cuda:0", -1, -1)),
    ],
)
def test_an_accelerators_message_gives_the_device_and_the_sizes(text, expected):
    assert find_oom(torch.OutOfMemoryError(text))[:3] == expected


def test_a_failure_is_found_behind_the_exit_that_it_causes():
    with pytest.raises(SystemExit) as caught:
        try:
            torch.empty(1 << 55, dtype=torch.uint8)  # too much
        except RuntimeError:
            raise SystemExit(1) from None
    failure = find_oom(caught.value)
    file, line, _ = failure.stack[-1]
    assert failure[:2] == ("cpu", 1 << 55) and f"{file}:{line}".endswith(line_of("too much"))
    assert find_oom(ValueError("Tried to allocate 2.00 GiB")) is None
