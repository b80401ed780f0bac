"""Ranked advice, with its code."""

from typing import Any

import pandas as pd

from memprof.units import format_duration, format_size
from memprof.views.common import ranked_notes
from memprof.views.document import Listing, Paragraph, Part

_MOSTLY_RESERVED = 10  # times what a change saves in allocated memory
_FITS = {True: ", which fits", False: ", which does not fit", None: ", which may or may not fit"}
_COSTS = {"free": "No cost", "time": "Costs time", "training": "Changes training"}


def suggestion_parts(table: pd.DataFrame) -> list[Part]:
    parts: list[Part] = []
    for number, row in enumerate(table.to_dict("records"), 1):
        parts += [
            Paragraph(f"{number}. {_title(row)}", _effect(row, table)),
            Listing(row["code"], number > 1 and row.get("fits") is False),
        ]
    if not parts:
        parts.append(Paragraph("", "No change that can be predicted lowers the peak by 1%."))
    return parts + ranked_notes(table.attrs, where='--verbose, or `attrs["notes"]`')


def plan_parts(table: pd.DataFrame) -> list[Part]:
    """Returns the plan for the budget with its code folded, or nothing if there is no plan."""
    if not table.attrs.get("has_plan"):
        return []
    row = table.to_dict("records")[0]
    return [Paragraph(_title(row), _effect(row, table)), Listing(row["code"], is_folded=True)]


def _title(row: dict[Any, Any]) -> str:
    return f"{row['change'][:1].upper()}{row['change'][1:]}."


def _effect(row: dict[Any, Any], table: pd.DataFrame) -> str:
    saved, reserved = row["saved_bytes"], row["reserved_bytes"]
    effect = f"{'Saves' if saved >= 0 else 'Adds'} {format_size(abs(saved))}"
    before = table.attrs.get("reserved_bytes") or 0
    if reserved and before - reserved > _MOSTLY_RESERVED * abs(saved):
        effect = f"Reserves {format_size(before - reserved)} less"
    at_least = "at least " * table.attrs.get("peaks_are_lower_bounds", False)
    effect += f", for a peak of {at_least}{format_size(row['peak_bytes'])}"
    effect += f" ({format_size(reserved)} reserved)" if reserved else ""
    effect += _FITS[row["fits"]] if "fits" in row else ""
    effect += f". {_COSTS[row['cost']]}"
    effect += f": recomputes {format_duration(row['cost_ns'])} a step" if row["cost_ns"] else ""
    return f"{effect}."
