import pytest

from memprof import MemprofError
from memprof.units import format_size, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 << 30),
        ("1.5 MB", 1_500_000),
        (" 2 kib ", 2048),
        ("17", 17),
        (24e9, 24 * 10**9),
        ("24G", 24 * 10**9),
        ("24Gi", 24 << 30),
        ("2e9", 2 * 10**9),
        ("1.5E3k", 1_500_000),
        ("2E", 2 * 10**18),
    ],
)
def test_sizes_are_parsed_exactly(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "GiB", "-1GiB", "1.5", "24i", "1e999", 1.5, -1, True, None])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(MemprofError, match="24GiB"):
        parse_size(text)


def test_sizes_print_in_binary_units():
    assert [format_size(n) for n in (0, 1023, 1536, 1 << 60)] == [
        "0 B",
        "1023 B",
        "1.50 KiB",
        "1.00 EiB",
    ]
    assert format_size(-(30 << 20), signed=True) == "-30.0 MiB"
