"""How soon a file past a limit is refused, and how the time grows with rows and columns. Generated."""

import gzip
import re
import sys
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
import pandas as pd
import yaml
from openpyxl import Workbook

from benchmarks import data
from benchmarks.common import measured, table

CAP = 6 * 2**30  # of address space, of which importing torch takes most
REFUSED = f"""
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, ({CAP}, {CAP}))
from alma_lightning.cli import main
try:
    main(["init", sys.argv[1], "--label", "b", "--output", sys.argv[1] + ".yaml"])
except SystemExit as stop:
    print(stop)
"""


def repeated(file, head, block, times):
    with file:
        file.write(head)
        for _ in range(times):
            file.write(block)


def past_the_limits(folder):
    repeated((folder / "line.csv").open("wb"), b"a,b\n1,", b"2" * 10**6, 200)
    yield "a line of 200 MB", "line.csv"
    (folder / "line.csv.gz").write_bytes(gzip.compress(b"a,b\n1,") + gzip.compress(b"2" * 10**7) * 300)
    yield "a gzip with one line of 3 GB", "line.csv.gz"
    (folder / "rows.csv.gz").write_bytes(gzip.compress(b"a,b\n") + gzip.compress(b"1,2\n" * 2_500_000) * 300)
    yield "a gzip with 3 GB of equal rows", "rows.csv.gz"
    (folder / "wide.csv").write_text(",".join(f"c{number}" for number in range(10**6)) + "\n" + "1," * 10**6)
    yield "a million columns", "wide.csv"
    book = Workbook()
    book.active.append(["a", "b"])
    book.active["Z1048576"] = "x"
    book.save(folder / "stray.xlsx")
    yield "a sheet with a stray cell at Z1048576", "stray.xlsx"
    with ZipFile(folder / "large.xlsx", "w", ZIP_DEFLATED) as archive:
        repeated(archive.open("xl/worksheets/sheet1.xml", "w"), b"", b"<row/>" * 10**6, 100)
    yield "a workbook that unpacks to 600 MB", "large.xlsx"


def limits():
    rows = []
    for words, name in past_the_limits(data.SCRATCH):
        seconds, peak, said = measured("-c", REFUSED, data.SCRATCH / name)
        assert re.search(r"\blimit\b", said), said
        rows.append([words, f"{seconds:.1f}", f"{peak:.2f}"])
    table("Refused by `init`, with start-up", ["file", "seconds", "peak GiB"], rows)


def job(name, rows, columns, classes=2, apart=0.3):
    random, labels = np.random.default_rng(0), np.arange(rows) % classes
    values = random.normal(size=(rows, columns)) + apart * random.normal(size=(classes, columns))[labels]
    cells = pd.DataFrame(values.round(3)).add_prefix("g").assign(age=random.integers(90, size=rows), y=labels)
    cells.to_csv(file := data.SCRATCH / f"{name}.csv", index=False)
    modalities = [{"name": "age", "cost": 0, "columns": ["age"]}, {"name": "genes", "cost": 1, "columns": ["g*"]}]
    config = {"data": {"path": str(file), "label": "y", "modalities": modalities}}
    file.with_suffix(".yaml").write_text(yaml.safe_dump(config | {"trainer": {"default_root_dir": str(file) + ".run"}}))
    return file


def seconds_of(*arguments):
    return measured("-m", "alma_lightning", *arguments)[0]


def commands(file, fitted=None):
    """The seconds that each takes. With the table of a `fitted` model, there is no new fit."""
    times = {"init": seconds_of("init", file, "--label", "y", "--output", f"{file}.draft")}
    if not fitted:
        times["fit"] = seconds_of("fit", "--config", file.with_suffix(".yaml"))
    model = f"{fitted or file}.run/alma.ckpt"
    return times | {"predict": seconds_of("predict", "--ckpt_path", model, "--input", file, "--output", f"{file}.tsv")}


def growth():
    commands(fitted := job("fitted", 2000, 10))
    pairs = {
        "10,000 and 100,000 rows": [commands(job(f"rows-{n}", n, 10)) for n in (10**4, 10**5)],
        "100,000 and a million rows": [commands(job(f"rows-{n}", n, 10), fitted) for n in (10**5, 10**6)],
        "2,000 and 20,000 columns": [commands(job(f"columns-{n}", 300, n)) for n in (2000, 20_000)],
    }
    rows = [
        [sizes, command, f"{small[command]:.1f}", f"{large[command]:.1f}", f"{large[command] / small[command]:.1f}"]
        for sizes, (small, large) in pairs.items()
        for command in small
    ]
    table("With start-up", ["tables", "command", "seconds", "at ten times the size", "ratio"], rows)


def many_classes():
    rows = []
    for classes in (100, 1000):
        config = job(f"classes-{classes}", 100 * classes, 10, classes, apart=3).with_suffix(".yaml")
        seconds, peak, _ = measured("-m", "alma_lightning", "fit", "--config", config, "--model.guarantee", "classwise")
        rows.append([f"{classes:,}", f"{100 * classes:,}", f"{seconds:.0f}", f"{peak:.2f}"])
    table("`classwise`, with start-up", ["classes", "rows", "seconds", "peak GiB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (limits, growth, many_classes)}
    for part in sys.argv[1:] or parts:
        parts[part]()
