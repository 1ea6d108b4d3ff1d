import subprocess
import sys

NAMES = [
    "training",
    "prediction",
    "queries",
    "images",
    "mimic",
    "jobs",
    "defaults",
    "promise",
    "silent",
    "doubts",
    "estimators",
    "bill",
    "adaptive",
    "cheapest",
    "tables",
    "terms",
    "verdict",
    "monitor",
    "in_use",
    "streams",
    "records",
    "results",
    "files",
    "cross",
    "flowchart",
    "requests",
    "modalities",
    "deep",
    "species",
    "references",
    "trays",
    "speed",
    "serving",
    "signals",
    "labels",
    "studies",
]

failed = [name for name in NAMES if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode]
sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)
