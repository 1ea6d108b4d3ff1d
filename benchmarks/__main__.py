"""Run the benchmarks, and record each one's table in benchmarks/results: python -m benchmarks [NAME ...]"""

import os
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from importlib import import_module

from benchmarks.recording import ROOT, as_text, record, result_of

# Each is a function of that name in this module. It takes so many seeds, and returns its table's rows.
SHARING_THE_MACHINE = {
    "growth": ("scale", 1),  # first, so that the other core is equally busy for both its sizes
    "defaults": ("defaults", 10),
    "labels": ("labels", 8),
    "single_features": ("plans", 10),
    "priced_errors": ("plans", 10),
    "ageing_sensors": ("in_use", 5),
    "reflex_rules": ("plans", 10),
    "fine_tuning": ("encoders", 5),
    "growing_catch": ("in_use", 5),
    "out_of_fold": ("cross", 50),
    "monitor": ("monitor", 50),
    "verdict": ("verdict", 8),
    "trays": ("trays", 6),
    "new_taxa": ("barcodes", 10),
    "text": ("encoders", 5),
    "estimators": ("estimators", 5),
    "agreement": ("scale", 1),
    "metadata": ("scale", 1),
}
ALONE = {
    "best_hit": ("barcodes", 5),
    "search": ("scale", 1),
    "service": ("serving", 1),
    "rate": ("scale", 1),
}
BENCHMARKS = SHARING_THE_MACHINE | ALONE


def run(name, seeds):
    """With a number of `seeds` it is a trial, and is only printed."""
    from benchmarks import data

    module, usual = BENCHMARKS[name]
    measure = getattr(import_module(f"benchmarks.{module}"), name)
    with chdir(data.SCRATCH):
        result = result_of(lambda: measure(range(seeds or usual)), seeds or usual)
    print(name, as_text(result), flush=True)
    if not seeds:
        record(name, result)


def fails(name, seeds):
    """Each has a process and one thread."""
    command = [sys.executable, "-c", f"from benchmarks.__main__ import run; run({name!r}, {seeds})"]
    return subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}).returncode


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--seeds", type=int, help="Try so many splits, and record nothing.")
    given = parser.parse_args()
    if unknown := set(given.names) - set(BENCHMARKS):
        parser.error(f"There is no benchmark {', '.join(unknown)}.")
    failed = []
    for group, at_once in ((SHARING_THE_MACHINE, os.cpu_count()), (ALONE, 1)):
        names = [name for name in given.names or group if name in group]
        with ThreadPoolExecutor(at_once) as pool:
            ends = pool.map(lambda name: fails(name, given.seeds), names)
            failed += [name for name, has_failed in zip(names, ends, strict=True) if has_failed]
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
