"""A laboratory system's export at size. Generated: 20 results for each case, of 40 tests, over three days."""

import sys
import time

import duckdb

from alma_lightning import TableDataModule
from benchmarks import data
from benchmarks.common import measured, table

RESULTS_A_CASE = 20
CASES = """
    SELECT 'c' || n AS stay, TIMESTAMP '2024-01-01' + to_minutes(n) AS admitted, hash(n) % 2 AS died FROM range({}) t(n)
"""
RESULTS = """
    SELECT 'c' || hash(n) % {cases} AS stay, 't' || hash(n, 1) % 40 AS code, hash(n, 2) % 10000 / 100 AS result,
        'mg/L' AS unit, TIMESTAMP '2024-01-01' + to_minutes((hash(n) % {cases} + hash(n, 3) % 4320)::BIGINT) AS drawn
    FROM range({results}) t(n)
"""


def read(folder):
    results = {"id": "stay", "test": "code", "value": "result", "unit": "unit", "time": "drawn", "hours": [0, 48]}
    lab, start = [{"name": "lab", "cost": 1, "columns": ["t*"]}], time.perf_counter()
    roles = {"id": "stay", "date": "admitted", "results": results | {"path": f"{folder}/lab.csv"}}
    TableDataModule(f"{folder}/stays.csv", "died", lab, **roles).read_cases()
    print(time.perf_counter() - start)


def main():
    rows = []
    for results in (1_000_000, 3_000_000, 10_000_000):
        cases = results // RESULTS_A_CASE
        duckdb.sql(CASES.format(cases)).write_csv(str(data.SCRATCH / "stays.csv"))
        duckdb.sql(RESULTS.format(cases=cases, results=results)).write_csv(str(data.SCRATCH / "lab.csv"))
        _, peak, seconds = measured("-m", "benchmarks.results", data.SCRATCH)
        rows.append([f"{results:,}", f"{float(seconds):.1f}", f"{1e6 * float(seconds) / results:.1f}", f"{peak:.2f}"])
    table("Generated", ["results", "seconds", "seconds a million", "peak GiB"], rows)


if __name__ == "__main__":
    read(sys.argv[1]) if sys.argv[1:] else main()
