from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning import InputError
from alma_lightning.files import columns
from alma_lightning.files.cells import text
from alma_lightning.files.fasta import Fasta
from alma_lightning.files.readers import read_table
from alma_lightning.files.sheets import write_table
from alma_lightning.files.table import Table
from tests.support import column_type, days, numbers, read_values

words = st.text("ab01 ,;\t\"'=+-@é\n|", min_size=1, max_size=8).map(lambda word: f"{word.strip()}x")


@given(
    st.lists(st.tuples(words, st.floats(-1e9, 1e9).map(lambda x: round(x, 2))), min_size=1, max_size=9),
    st.sampled_from(",;\t"),
)
def test_any_text_and_number_survives_any_separator(rows, separator):
    table = pd.DataFrame(rows, columns=["name", "value"]).replace("^'+", "", regex=True)  # a guard is taken off
    table["name"] = table.name.str.strip()
    table.to_csv("t.csv", index=False, sep=separator, decimal="," if separator == ";" else ".", float_format="%.2f")
    read = read_table(Path("t.csv"), ["name", "value"]).cells
    assert read.name.tolist() == table.name.tolist()
    np.testing.assert_allclose(numbers(read.value), table.value)


awkward = st.text("'=+-@/|A1b \"\t\n,;µ", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(
    st.lists(st.tuples(words | awkward, st.floats(allow_infinity=False), st.integers(-(2**53), 2**53)), max_size=5),
    st.sampled_from(["t.csv", "t.csv.gz", "t.xlsx", "t.parquet", "t.tsv"]),
)
def test_what_is_written_comes_back_and_is_never_a_formula(rows, file):
    table = pd.DataFrame([("=x", 1.234, 0), *rows], columns=["-a/b", "share", "count"]).assign(id=lambda t: t.index)
    write_table(Path(file), [table[:2], table[2:]])
    read = read_table(Path(file), list(table))
    assert text(read["-a/b"]).tolist() == table["-a/b"].tolist()
    for name in ("share", "count"):
        found = columns.read_values(read, name, {"kind": "number"}).checked()
        np.testing.assert_allclose(found, table[name], rtol=1e-15)
    if file == "t.csv":
        assert not pd.read_csv(file, dtype="str").iloc[:, 0].str.match("[=@]").any()


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1.234,5", "2,25"], [1234.5, 2.25]),
        (["1,234.5", "n/a"], [1234.5, np.nan]),
        (["\u22123", "1 200", "1e3"], [-3, 1200, 1000]),
    ],
)
def test_numbers_in_regional_spellings(cells, values):
    np.testing.assert_array_equal(numbers(pd.Series(cells, dtype="str")), values)


def test_what_is_ambiguous_is_named():
    with pytest.raises(InputError, match="decimals or thousands"):
        numbers(pd.Series(["1,234"], dtype="str"))
    with pytest.raises(InputError, match="day or its month first"):
        days(pd.Series(["01/02/2024"], dtype="str"))
    assert days(pd.Series(["02/01/1970", "13/01/1970", "1970-01-05"], dtype="str")).tolist() == [1, 12, 4]


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "is empty"), (b"a,b\n1,2,3,4\n", "broken row"), (b"a,b\n\xe9,1\n", "UTF-8")]
)
def test_a_broken_file_is_named(content, message):
    Path("t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_table(Path("t.csv"), ["a", "b"])


def test_fasta_records_find_their_cases():
    Path("r.fa").write_text(">a|COI|x\r\nacg\r\nTT\r\n\r\n>b some words\nGG\n>z\nA\n")
    fasta = Fasta(Path("r.fa"), None, "id", "dna")
    assert fasta.fill(Table(pd.DataFrame({"id": ["b", "c", "a"]})))["dna"].tolist() == ["GG", "", "ACGTT"]
    with pytest.warns(UserWarning, match='"z"'):
        fasta.warn_of_unmatched()


@pytest.mark.parametrize("header", ["MN123456.1", "gb|MN123456.1|", "MN123456;size=42;", "MN123456.2 Apis mellifera"])
def test_fasta_headers_as_databases_write_them(header):
    Path("r.fa").write_text(f">{header}\nACGT\n>MN1234567.1\nGG\n")
    assert Fasta(Path("r.fa"), None, "id", "dna").fill(Table(pd.DataFrame({"id": ["MN123456"]})))["dna"].tolist() == [
        "ACGT"
    ]


def lengths_beside(other):
    return columns.read_values(read_table(Path("t.csv"), ["length", other]), "length", {"kind": "number"}).checked()


def test_another_column_never_multiplies_a_value_by_a_thousand():
    Path("t.csv").write_text('length,notes,weight\n5.012,"1,2",\n6.120,see above,\n7.100,lost,"0,5"\n')
    assert lengths_beside("notes").tolist() == [5.012, 6.12, 7.1]
    with pytest.raises(InputError, match="thousands point"):
        lengths_beside("weight")


def test_only_what_could_run_is_guarded():
    write_table(Path("t.csv"), [pd.DataFrame({"set": ["-1|0", "+ve", "-cmd|x", "+A(1)", "-A1+B1"]}, dtype="str")])
    assert Path("t.csv").read_text().split() == ["set", "-1|0", "+ve", "'-cmd|x", "'+A(1)", "'-A1+B1"]
    with pytest.raises(InputError, match="must end in"):
        write_table(Path("t.xls"), [])


def through_parquet(cells, kind):
    pq.write_table(pa.table({"x": pa.array(cells, kind)}), "t.parquet")
    return read_table(Path("t.parquet"), ["x"]).cells.x


@pytest.mark.parametrize(("kind", "first"), [(pa.int64(), 2**62), (pa.uint64(), 2**63)])
def test_long_ids_stay_apart_beside_a_missing_one(kind, first):
    assert text(through_parquet([first, first + 1, None], kind)).tolist() == [str(first), str(first + 1), ""]


def test_durations_are_numbers_of_days():
    column = through_parquet([6 * 3600, 48 * 3600, None], pa.duration("s"))
    np.testing.assert_array_equal(read_values(column, column_type(column)), [0.25, 2, np.nan])


def test_bytes_are_text_or_get_one_line():
    assert text(through_parquet(["café".encode(), None], pa.binary())).tolist() == ["café", ""]
    with pytest.raises(InputError, match='Column "x" holds bytes that are not UTF-8'):
        column_type(through_parquet(["café".encode("latin-1")], pa.binary()))


def test_a_lack_of_memory_is_not_blamed_on_the_file(monkeypatch):
    def exhausted(*_):
        raise pa.ArrowMemoryError("realloc of size 131072 failed")

    monkeypatch.setattr(pq.ParquetFile, "iter_batches", exhausted)
    with pytest.raises(InputError, match=r"Memory ran out while reading t\.parquet"):
        through_parquet([1, 2], pa.int64())
