"""A benchmark's table, with the commit and the hardware, as a file in benchmarks/results."""

import json
import os
import platform
import re
import subprocess
import time
from datetime import date
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parent.parent


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, capture_output=True, text=True).stdout.strip()


def hardware():
    listing = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", listing.read_text()) if listing.exists() else None
    return f"{named[1] if named else platform.processor()}, {os.cpu_count()} cores, torch {version('torch')}"


def current_commit():
    try:
        changed = git("status", "--porcelain", "--", ".", ":!benchmarks/results", ":!docs", ":!README.md")
        return git("rev-parse", "--short=7", "HEAD") + " with changes" * bool(changed)
    except (OSError, subprocess.CalledProcessError):  # a copy of the files alone, as on many a cluster
        return "unknown"


def result_of(measure, seeds=1):
    commit, start = current_commit(), time.perf_counter()
    rows = measure()
    result = {"commit": commit, "date": str(date.today()), "hardware": hardware(), "seeds": seeds}
    return result | {"minutes": round((time.perf_counter() - start) / 60, 1), "rows": rows}


def as_text(result):
    return json.dumps(result, indent=1, ensure_ascii=False)


def record(name, result):
    (ROOT / "benchmarks" / "results" / f"{name}.json").write_text(as_text(result) + "\n")
