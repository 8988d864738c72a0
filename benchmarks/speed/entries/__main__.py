"""An entry's process. Its arguments: the module, the job, and a file for results."""

import importlib
import sys
from pathlib import Path

from benchmarks.speed.job import Job, save_measurements

if __name__ == "__main__":
    module, job, results = sys.argv[1:]
    entry = importlib.import_module(f"benchmarks.speed.entries.{module}")
    save_measurements(Path(results), entry.measure(Job.from_json(job)))
