"""Runs Python isolated, as `simulate` does but without torch, and prints the report last.

The program finds the scratch folder in $SCRATCH.
"""

import json
import os
import sys

from memprof.simulation.isolation import launch
from memprof.simulation.isolation.scratch import scratch_folder
from memprof.simulation.result_files import ResultFiles

with scratch_folder() as (folder, descriptor):
    files = ResultFiles(folder)
    environment = os.environ | {"SCRATCH": folder, "PYTHONDONTWRITEBYTECODE": "1"}
    status = launch.run([sys.executable, *sys.argv[1:]], files, descriptor, True, environment)
    report = files.read_report()
    found = {
        "status": status,
        "changes": report and report[1:4],
        "problem": files.problem.exists() and files.problem.read_text(),
        "withheld": files.withheld.exists(),
        "disk": sum(each.lstat().st_blocks * 512 for each in files.mirror.rglob("*")),
    }
    print(f"\n{json.dumps(found)}")
