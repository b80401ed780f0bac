"""The ranks of a job, side by side."""

import pandas as pd

from memprof.views.common import dataframe_table, note_parts
from memprof.views.document import Paragraph, Part

_SHOWN = ["rank", "peak_bytes", "excess_bytes", "phase", "category", "module"]
_TITLES = {"category": "differs in", "module": "of module"}


def rank_parts(table: pd.DataFrame) -> list[Part]:
    is_simulated = table.attrs["is_simulated"]
    verdict = f"{table['outlier'].sum()} of {len(table)} ranks are over 5% from the median peak."
    if failed := table["rank"][table["out_of_memory"]].tolist():
        ranks = f"Rank{'s' * (len(failed) > 1)} {', '.join(map(str, failed))}"
        peak = "" if is_simulated else ", so the peak shown is too low"
        verdict = f"{ranks} ran out of memory{peak}. {verdict}"
    return [
        Paragraph("", verdict),
        dataframe_table(table[_SHOWN].rename(columns=_TITLES)),
        *(Paragraph("Not read:", error) for error in table["error"].dropna()),
        *note_parts(["Some of these figures are from a simulation."] * is_simulated),
    ]
