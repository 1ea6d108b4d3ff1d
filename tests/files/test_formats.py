"""The files that labs have, and the limits. Generated, but for the appendicitis workbook."""

import gzip
import io
import os
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pillow_heif
import pyreadstat
import pytest
import torch
import yaml
from openpyxl import Workbook
from PIL import Image

from alma_lightning import AlmaWarning, InputError, Modality, TableDataModule, load
from alma_lightning.files import opening, workbooks
from alma_lightning.files.cells import text
from alma_lightning.files.readers import read_table
from alma_lightning.files.table import Table
from alma_lightning.serving.service import Service
from tests.support import config, encoded, encoder_of, program, refusal, specimens, succeeds

NEW = specimens(30, 1).drop(columns="kind").assign(weight=lambda table: table.weight.mask(table.index % 4 == 0))


def to_sqlite(table, file):
    with closing(sqlite3.connect(file)) as database:
        table.to_sql('raw "rows"', database, index=False)
        database.executescript('CREATE VIEW Cases AS SELECT * FROM "raw ""rows"""; CREATE TABLE notes (specimen)')


def with_value_labels(write):
    codes = {1: "red", 2: "green", 3: "blue"}
    coded = lambda table: table.assign(colour=table.colour.map({name: code for code, name in codes.items()}))  # noqa: E731
    return lambda table, file: write(coded(table), file, variable_value_labels={"colour": codes})


WRITERS = {
    "new.xpt": pyreadstat.write_xport,
    "new.dta": with_value_labels(pyreadstat.write_dta),
    "new.SAV": with_value_labels(pyreadstat.write_sav),
    "new.sqlite": to_sqlite,
}


def predict(run, file, *options, output="o.csv"):
    return "predict", "--ckpt_path", run / "alma.ckpt", "--input", file, "--output", output, *options


@pytest.mark.parametrize("file", WRITERS)
def test_each_format_gives_the_decisions_of_the_table_in_memory(run, file):
    WRITERS[file](NEW, file)
    succeeds(*predict(run, file, "--sheet", "cases"))
    found, expected = pd.read_csv("o.csv", dtype={"id": "str"}), load(run / "alma.ckpt").decide(NEW)
    assert found.id.tolist() == expected.id.tolist()
    np.testing.assert_allclose(found.probability, expected.probability, rtol=1e-6)
    Path(file).write_bytes(Path(file).read_bytes()[:150])
    assert file in refusal(*predict(run, file))


def test_a_database_with_several_such_tables_asks_which(run):
    to_sqlite(NEW, "lims.db")
    assert '"raw "rows"", "Cases". Name one under `sheet`' in refusal(*predict(run, "lims.db"))
    assert 'has no sheet "x"' in refusal(*predict(run, "lims.db", "--sheet", "x"))


def test_cases_and_results_in_one_database():
    table = specimens(60)
    with closing(sqlite3.connect("lims.db")) as database:
        table[["specimen", "kind"]].to_sql("cases", database, index=False)
        table.melt("specimen", ["length", "weight"], "test").to_sql("lab", database, index=False)
    options = ["--label", "kind", "--sheet", "cases", "--results", "lims.db", "--results_sheet", "lab"]
    assert "120 of the 120 results" in succeeds("init", "lims.db", *options).out
    source = yaml.safe_load(Path("lims.yaml").read_text().replace("PRICE", "1"))["data"]["init_args"]
    assert TableDataModule(**source).read_cases().table.length.astype(float).tolist() == table.length.tolist()


def striped(number, form="PNG"):
    pixels = np.random.default_rng(number).integers(0, 40, (32, 32, 3)).astype(np.uint8)
    pixels[::4] = 255
    Image.fromarray(pixels.swapaxes(0, 1) if number % 2 else pixels).save(content := io.BytesIO(), form)
    return content.getvalue()


def test_pictures_in_folders_and_in_parquet_give_the_same_features():
    labels = np.resize(["banded", "striped"], 30)
    for number, label in enumerate(labels):
        Path("moths/train", label).mkdir(parents=True, exist_ok=True)
        Path("moths/train", label, f"{number:02}.PNG").write_bytes(striped(number))
    Path("moths/train/notes.txt").touch()
    Path("moths/.DS_Store").touch()
    order = labels.argsort(kind="stable").tolist()
    images = [{"bytes": striped(number), "path": "gone.png"} for number in order]
    pd.DataFrame({"photo": images, "label": labels[order]}).to_parquet("hub.parquet")
    assert 'no pictures, and were left out: "train/notes.txt".' in succeeds("init", "moths").err
    succeeds("init", "hub.parquet", "--label", "label")
    features, photo = [], Modality("photo", 1, ["photo"], "image", size=32, training="scratch")
    for name in ("moths", "hub"):
        source = yaml.safe_load(Path(f"{name}.yaml").read_text())["data"]["init_args"]
        assert [each["kind"] for each in source["modalities"]] == ["image"]
        cases = TableDataModule(**source | {"modalities": [photo], "cache": "cache"}).read_cases()
        assert cases.labels.tolist() == [0] * 15 + [1] * 15
        encoder = features[0][0] if features else encoder_of(cases.table, photo)
        features.append(
            (encoder, next(encoder.encode_cases(cases, [torch.arange(30)])), encoded(encoder, cases.written))
        )
    for other in (*features[0][2:], *features[1][1:]):
        np.testing.assert_allclose(other, features[0][1], atol=1e-4)


def test_heic(monkeypatch):
    Path("a.png").write_bytes(striped(0))
    Path("b.png").write_bytes(striped(1))
    pillow_heif.from_pillow(Image.open("a.png")).save("IMG_0001.HEIC", quality=95)
    table = pd.DataFrame({"photo": ["a.png", "b.png", "IMG_0001.HEIC"]})
    encoder = encoder_of(table[:2], Modality("photo", 1, ["photo"], "image", size=32, training="scratch"))
    same, other, found = encoded(encoder, table)
    assert (found - same).norm() < (found - other).norm() / 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r'pip install "\.\[heic\]"'):
        encoded(encoder, table)


def test_the_real_workbooks_footer_is_no_case(real):
    with pytest.warns(AlmaWarning, match="rows 784, 785: only numbers, where the cases have words"):
        table = read_table(real.folder() / "appendicitis" / "app_data.xlsx", ["Diagnosis", "Age"], "All cases")
    assert len(table) == 781 and set(text(table["Diagnosis"])) == {"appendicitis", "no appendicitis", ""}


def test_a_price_list_can_name_a_column_with_a_comma():
    specimens().rename(columns={"weight": "Influenza A, rapid test"}).to_csv("cases.csv", index=False)
    Path("prices.csv").write_text('test,columns,price\nswab,"length, influenza a, rapid test; gene_*",9\n')
    succeeds("init", "cases.csv", "--label", "kind", "--prices", "prices.csv")
    swab = yaml.safe_load(Path("cases.yaml").read_text())["data"]["init_args"]["modalities"][0]
    assert swab["columns"] == ["length", "Influenza A, rapid test", "gene_a", "gene_b"]


@pytest.mark.parametrize("output", ["o.csv", "o.xlsx", "o.parquet"])
def test_a_header_alone_gives_an_empty_table_which_a_later_run_replaces(run, output):
    for count in (0, 3):
        NEW.head(count).to_csv("new.csv", index=False)
        succeeds(*predict(run, "new.csv", output=output))
        assert len(read_table(Path(output), ["id", "decision"])) == count


def test_a_bar_in_a_name_is_refused():
    assert 'cannot stand in "a|b"' in refusal("fit", "--config", config(specimens().replace({"bee": "a|b"})))
    assert "x|y" in refusal("fit", "--config", config(modalities=[{"name": "x|y", "cost": 1, "columns": ["length"]}]))


def test_a_requests_case_is_read_alike_whatever_comes_with_it(run):
    service = Service(load(run / "alma.ckpt"), Path("log.sqlite"))
    cells = [5.125, "5,125", "5.125", "5,5", "5.5", "5125", "x", 5, "1,234.5", "1.234,5", None]
    cases = [
        (f"c{n}", {"length": cell, "colour": "red"} if cell else {"colour": "red"}) for n, cell in enumerate(cells)
    ]
    alone = [service.post({f"alone {name}": cells}).decisions[0] for name, cells in cases]
    for first in range(0, len(cases) - 3):
        request = {f"{first} {name}": cells for name, cells in cases[first : first + 4]}
        for together, own in zip(service.post(request).decisions, alone[first:], strict=False):
            assert (together["decision"], together["note"]) == (own["decision"], own["note"])
            assert (together["probability"] or 0) == pytest.approx(own["probability"] or 0, abs=1e-6)
    assert alone[0]["probability"] == alone[1]["probability"] == alone[2]["probability"]


def test_a_later_table_is_read_by_the_types_of_the_fit():
    table = specimens().assign(length=lambda t: [f"{1 + n % 28}/03/2024" for n in t.index])
    succeeds("fit", "--config", config(table))
    specimens(100, 1).assign(length="04/03/2024").to_csv("later.csv", index=False)
    succeeds("test", "--config", "job.yaml", "--ckpt_path", "out/alma.ckpt", "--data.path", "later.csv")
    dates = load("out/alma.ckpt").encoders[0].read(Table(pd.read_csv("later.csv"))).cells.length
    assert set(dates) == {(pd.Timestamp("2024-03-04") - pd.Timestamp(0)).days}


def test_each_limit(monkeypatch):
    monkeypatch.setattr(opening, "MOST_LETTERS", 10**6)
    monkeypatch.setattr(opening, "_ALWAYS_UNPACKED", 2**22)
    Path("line.csv").write_text("a,b\n1," + "2" * 10**6)
    Path("wide.csv").write_text(",".join(f"c{number}" for number in range(100_001)) + "\n1,2\n")
    Path("bomb.csv.gz").write_bytes(gzip.compress(b"a,b\n" + b"1,2\n" * 2**21))
    book = Workbook()
    book.active.append(["a", "b"])
    book.active["Z1048576"] = "x"
    book.save("stray.xlsx")
    with ZipFile("stray.ods", "w") as archive:
        rows = '<table-row t:number-rows-repeated="1000000"/><table-row><table-cell t:number-columns-repeated="25"/>'
        space = workbooks._ODS.strip("{}")
        content = f'<table xmlns="{space}" xmlns:t="{space}">{rows}<table-cell><p/></table-cell></table-row></table>'
        archive.writestr("content.xml", content)
    for file, words in {
        "line.csv": "row 2 passes the limit of 1,000,000 letters",
        "wide.csv": "limit of 100,000 columns",
        "bomb.csv.gz": "at over 250 times its size",
        "stray.xlsx": "1,048,576 rows and 26 columns, past the limit",
        "stray.ods": "1,000,001 rows and 26 columns, past the limit",
    }.items():
        with pytest.raises(InputError, match=f"{file}.*{words}"):
            read_table(Path(file), ["a", "b"])
    monkeypatch.setattr(workbooks, "_MOST_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more than the limit"):
        read_table(Path("stray.xlsx"), ["a"])


@pytest.mark.slow
def test_a_full_disk_gets_one_line_and_leaves_only_whole_pieces(run):
    NEW.to_csv("new.csv", index=False)
    for size in (6000, 12_000):
        full = lambda size=size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))  # noqa: E731
        done = program(*predict(run, "new.csv", output="o.xlsx"), preexec_fn=full)
        assert done.returncode == 1 and done.stderr.count("\n") == 1 and "Cannot write o.xlsx" in done.stderr
        assert {file.name for file in Path().rglob("*")} <= {"new.csv", "o.xlsx.parts", "000001.parquet"}
    succeeds(*predict(run, "new.csv", output="o.xlsx"))
    assert {file.name for file in Path().iterdir()} == {"new.csv", "o.xlsx"}


@pytest.mark.slow
def test_sigterm_leaves_no_draft(run):
    specimens(200_000).to_csv("new.csv", index=False)
    with subprocess.Popen([sys.executable, "-m", "alma_lightning", *map(str, predict(run, "new.csv"))]) as process:
        while process.poll() is None and not list(Path().glob(".*draft*")):
            time.sleep(0.01)
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM and not list(Path().rglob(".*"))


@pytest.mark.slow
def test_a_locale_that_is_not_utf_8():
    """As on Windows. Here it is ASCII, which lacks these letters too."""
    specimens().rename(columns={"weight": "β-hCG µg/L"}).replace({"bee": "β"}).to_csv("cases.csv", index=False)
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert program("init", "cases.csv", "--label", "kind", env=locale).returncode == 0
    Path("cases.yaml").write_text(Path("cases.yaml").read_text("utf-8").replace("PRICE", "1"), "utf-8")
    done = program("fit", "--config", "cases.yaml", "--trainer.max_epochs", 2, env=locale)
    assert done.returncode == 0 and "\\u03b2" in done.stdout, done.stderr
