import json
import zipfile

import memprof
from memprof import inference
from memprof.analyses.devices import rows_on
from memprof.inference.table import level_at


def saved_again(profile, folder):
    profile.save(folder / "again.memprof")
    return memprof.load(folder / "again.memprof")


def manifest_of(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def with_manifest(path, manifest, folder):
    """Returns the path of a copy that has another manifest."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(folder / "copy.memprof", "w") as new:
        for name in old.namelist():
            content = json.dumps(manifest) if name == "manifest.json" else old.read(name)
            new.writestr(name, content, zipfile.ZIP_DEFLATED)
    return folder / "copy.memprof"


def assert_total_holds(profile):
    """Whenever a GPU's total was read, the rows are no further from it than without labels."""
    trace = profile._whole.trace
    if len(totals := trace.totals.take(trace.totals.device == trace.strings.find("cuda:0"))):
        labelled, plain = (
            abs(level_at(rows_on(table, "cuda:0"), totals.time) - totals.allocated)
            for table in (profile._whole, inference.build(trace))
        )
        assert (labelled <= plain).all()
