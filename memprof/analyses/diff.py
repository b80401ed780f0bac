"""Compares two runs, each at its own peak."""

import pandas as pd

from memprof.analyses.groups import Grouping
from memprof.analyses.peak import Peak, breakdown


def diff(before: Peak, after: Peak, grouping: Grouping) -> pd.DataFrame:
    """Returns each group's bytes before and after, sorted by the size of the change."""
    old, new = (breakdown(peak._table, peak._rows, grouping) for peak in (before, after))
    groups = old.index.union(new.index, sort=False)
    # Reindexing with a fill keeps integers; an outer join would pass them through floats.
    table = pd.DataFrame(
        {"before": old.reindex(groups, fill_value=0), "after": new.reindex(groups, fill_value=0)}
    )
    table["change"] = table["after"] - table["before"]
    return table.sort_values("change", key=abs, ascending=False, kind="stable")
