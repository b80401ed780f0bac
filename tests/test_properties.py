"""What must hold for any trace."""

import pandas as pd
from hypothesis import given

import memprof
from memprof.analyses.groups import COLUMNS
from tests.support import made


@given(made.chrome_runs())
def test_every_breakdown_adds_up_and_nothing_is_negative(tmp_path, run):
    events, peaks = run
    profile = made.load(tmp_path, made.chrome(events))
    for device, expected in peaks.items():
        peak, own = profile.peak(device), profile.allocations.query("device == @device")
        totals = profile.timeline(device).sum(axis=1)
        assert peak.bytes == expected == totals.max() == peak.allocations["bytes"].sum()
        for column in ("category", "module", "phase", "step", "scope", ["op", "step"]):
            timeline = profile.timeline(device, column)
            assert timeline.sum(axis=1).equals(totals) and (timeline >= 0).all(axis=None)
            assert peak.by(column).sum() == expected
            sums = profile.usage(column, device=device).sum().tolist()
            assert sums == [own["bytes"].sum(), totals.iloc[-1], expected, len(own)]


@given(made.chrome_runs())
def test_saving_and_loading_changes_nothing(tmp_path, run):
    profile = made.load(tmp_path, made.chrome(run[0]))
    profile = profile.relabel(profile.allocations["bytes"] % 2 == 0, "even")
    profile.save(tmp_path / "run.memprof")
    loaded = memprof.load(tmp_path / "run.memprof")
    pd.testing.assert_frame_equal(loaded.allocations, profile.allocations)
    pd.testing.assert_frame_equal(loaded.timeline(), profile.timeline())
    assert (loaded.notes, loaded.devices, repr(loaded)) == (
        profile.notes,
        profile.devices,
        repr(profile),
    )


def test_every_column_can_group_a_real_run(sample):
    for column in COLUMNS:
        assert sample.peak().by(column).sum() == sample.peak().bytes
        assert sample.usage(column)["count"].sum() == len(sample.allocations)
