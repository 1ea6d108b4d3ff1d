"""Tables as people save them. Each row becomes a case or is named, and what has two readings is asked about."""

import csv
import io
import re
from pathlib import Path
from warnings import catch_warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alma_lightning import AlmaWarning, InputError, Modality, load
from alma_lightning.files.columns import describe
from alma_lightning.files.numbers import lone_number
from alma_lightning.files.readers import read_table
from alma_lightning.files.table import Table
from tests.support import (
    column_type,
    config,
    days,
    encoded,
    encoder_of,
    numbers,
    read_values,
    refusal,
    specimens,
    succeeds,
)

pytestmark = pytest.mark.filterwarnings("error::alma_lightning.AlmaWarning")
WANTED = ["id", "weight", "note"]


def read(content, **options):
    Path("t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(Path("t.csv"), WANTED, **options).cells


def cells(*values):
    return pd.Series(values, dtype="str", name="x")


def tab_separated(notes, order):
    table = pd.DataFrame({"id": list("abcd"), "weight": ["1", "2", "3", "4"], "note": notes})[order]
    return table, "".join("\t".join(row) + "\n" for row in [order, *table.to_numpy()])


@pytest.mark.parametrize("notes", [['"', "ok", '"', '5" vial'], ["ok", '"open', "ok", "ok"]])
@pytest.mark.parametrize("order", [["id", "weight", "note"], ["id", "note", "weight"]])
def test_a_stray_quote_swallows_no_row(notes, order):
    table, content = tab_separated(notes, order)
    assert read(content).to_dict("list") == table.to_dict("list")


@pytest.mark.parametrize("notes", [['"', '"', "ok", "ok"], ['"big', "ok", '5"', "ok"]])
@pytest.mark.parametrize("order", [["id", "weight", "note"], ["id", "note", "weight"]])
def test_quotes_that_have_two_readings_are_refused_with_their_row(notes, order):
    with pytest.raises(InputError, match="row 2: a quote may be a letter or open a cell"):
        read(tab_separated(notes, order)[1])


@given(st.lists(st.sampled_from(['"', "ok", '5" vial', '"a', 'b"', ""]), min_size=1, max_size=8))
@settings(max_examples=300)
def test_whatever_the_quotes_every_row_is_a_case_unless_the_standard_joins_it(notes):
    content = "id,weight,note\n" + "".join(f"c{row},{row},{note}\n" for row, note in enumerate(notes))
    cell = r'(?:[^",\n]*|"(?:[^"]|"")*")'
    standard = list(csv.reader(io.StringIO(content)))[1:]
    if re.fullmatch(rf"(?:{cell},{cell},{cell}\n)*", content) and len(standard) < len(notes):
        with pytest.warns(AlmaWarning, match="read as one cell"):
            assert read(content).id.tolist() == [row[0] for row in standard]
    else:
        assert numbers(read(content).weight).tolist() == list(range(len(notes)))


CELLS = st.text('ab1 ,;|\t"\n\r\x1f\x00\u2028é', max_size=9).map(lambda cell: re.sub("\r+\n", "\n", f"x{cell}x"))


@given(
    st.lists(st.tuples(CELLS, CELLS, CELLS | st.sampled_from(["", '"', '""'])), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
@settings(max_examples=400)
@pytest.mark.filterwarnings("ignore:.*read as one cell")
def test_whatever_a_standard_writer_writes_is_read_back_whole(rows, separator, quoting):
    content = io.StringIO()
    csv.writer(content, delimiter=separator, quoting=quoting).writerows([WANTED, *rows])
    assert list(read(content.getvalue()).itertuples(index=False, name=None)) == rows


@pytest.mark.parametrize(("second_line", "warnings"), [("on ward 2, 14 days later, no pain", 0), ("c,3,like a row", 1)])
def test_a_note_whose_second_line_could_be_a_row_stays_one_cell(second_line, warnings):
    with catch_warnings(record=True, action="always") as caught:
        table = read(f'id,weight,note\na,1,fine\nb,2,"since day 3\n{second_line}"\nd,4,none\n')
    assert table.note.to_dict() == {2: "fine", 3: f"since day 3\n{second_line}", 4: "none"}
    assert ["row 3: a quoted cell" in str(each.message) for each in caught] == [True] * warnings


def test_an_inch_mark_elsewhere_makes_no_case_of_a_notes_second_line():
    with pytest.warns(AlmaWarning, match="row 2: a quoted cell"):
        table = read('id,weight,note\n1,2,"Seen Monday\nred, swollen, warm"\n2,3,5" wide\n')
    assert table.note.tolist() == ["Seen Monday\nred, swollen, warm", '5" wide']


def test_a_cell_may_be_long():
    note = "a line\n" * 50_000 + "and its end"
    assert read(f'id,weight,note\na,1,"{note}"\n').note.tolist() == [note]


@pytest.mark.parametrize(
    ("line", "cells"),
    [
        ('"a" , "1" ,"x, y" ', ["a", "1", "x, y"]),
        ('"a",1,"open', ["a", "1", '"open']),
        ('a,","', ["a", '"', '"']),
        ('"a, b" ,1,"x\ny" ', ["a, b", "1", "x\ny"]),
        ('a,1,"x\ny",', ["a", "1", "x\ny"]),
        ('"a, b",1,5" vial', ["a, b", "1", '5" vial']),
    ],
)
def test_a_line_that_breaks_the_standard_keeps_its_cells(line, cells):
    assert read(f"id,weight,note\n{line}\nb,2,y\n").to_numpy().tolist() == [cells, ["b", "2", "y"]]


def test_a_quoted_cell_may_hold_lines_separators_and_quotes():
    table = read('id,weight,note\r\na,1,"one,\r\n\r\nsoft, warm, ""big"""\r\nb,2,\r\n')
    assert table.note.to_dict() == {2: 'one,\n\nsoft, warm, "big"', 3: ""}


@pytest.mark.parametrize("content", ["id\tweight\r\tnote\na\t1\r\tx\nb\t2\r\ty\n", "id,weight,note\ra,1,x\rb,2,y\r"])
def test_carriage_returns_in_cells_and_as_line_ends(content):
    assert read(content).to_numpy().tolist() == [["a", "1", "x"], ["b", "2", "y"]]


def test_broken_rows_are_refused_together():
    with pytest.raises(
        InputError, match=r"more cells than the header in rows 2, 4.* Also: .*cut short: row 5 has 2 of 3"
    ):
        read("id,weight,note\na,1,5,x\nb,2,x\nc,3,5,x\nd,17")


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ([",g,", "a,1,x", "b,2,y"], "row 2 holds units"),
        (["unit,[mg/dL],-", "a,1,x", "b,2,y"], "row 2 holds units"),
        (["a,1,x", "b,2,y", "", "Average,1.5,"], "row 5 sums up"),
        (["a,1,x", "b,2,y", "Total:,3,", "Max,2,"], "row [45] sums up"),
        (["a,1,x", "id,weight,note", "b,2,y"], "row 3: the header once more"),
        (["a,1,x", "b,2,y", "2 rows exported"], "row 4: a line of text"),
        (["a,1", "b,2,y"], "row 2: fewer cells"),
    ],
)
def test_a_row_that_is_left_out_or_padded_is_named(lines, named):
    with pytest.warns(AlmaWarning, match=named):
        assert read("\n".join(["id,weight,note", *lines, ""])).id.tolist() == ["a", "b"]


def test_cases_that_only_resemble_other_rows_stay():
    assert read("id,weight,note\nRex,not done,m\nBo,2,average\nMax,3,average\n").id.tolist() == ["Rex", "Bo", "Max"]


def test_rows_keep_their_numbers_across_chunks(monkeypatch):
    monkeypatch.setattr("alma_lightning.files.delimited.CHUNK_CELLS", 1)
    with pytest.warns(AlmaWarning, match="row 2003 sums up"):
        table = read("Title\nid,weight,note\n" + "".join(f"c{row},{row},\n" for row in range(3, 2003)) + "Total,9,\n")
    assert numbers(table.weight).tolist() == table.index.tolist() == list(range(3, 2003))


@pytest.mark.parametrize("charset", ["cp1252", "utf-16"])
def test_a_charset_is_named_and_never_guessed(charset):
    content = "id,weight,note\nZoë,1,µ\n".encode(charset)
    assert read(content, charset=charset).id.tolist() == ["Zoë"]
    with pytest.raises(InputError, match="--charset"):
        read(content)


def test_of_two_tables_in_a_workbook_the_user_names_one(run):
    with pd.ExcelWriter("new.xlsx") as book:
        pd.DataFrame({"specimen": ["see the other sheets"]}).to_excel(book, sheet_name="notes", index=False)
        specimens(3, 1)[["specimen", "length", "colour"]].to_excel(book, sheet_name="today", index=False)
        specimens(9, 2).to_excel(book, sheet_name="archive", index=False)
    command = ["predict", "--ckpt_path", run / "alma.ckpt", "--input", "new.xlsx", "--output", "d.csv"]
    assert '"today", "archive". Name one under `sheet` (--sheet)' in refusal(*command)
    assert 'no sheet "monday"' in refusal(*command, "--sheet", "monday")
    assert succeeds(*command, "--sheet", "Today").out.startswith("3 cases")


def test_a_renamed_column_gets_a_hint(run):
    specimens(40, 1).rename(columns=lambda name: name.replace("gene_a", "gene_a result")).drop(columns="gene_b").to_csv(
        "new.csv"
    )
    result = succeeds("predict", "--ckpt_path", run / "alma.ckpt", "--input", "new.csv", "--output", "d.csv")
    assert "Measure lab" in result.out and 'no column "gene_a", but has "gene_a result"' in result.err


@pytest.mark.parametrize(
    ("column", "words", "values"),
    [
        (cells("12 mg", "3.5mg", "n/a", "4"), "numbers in mg", [12, 3.5, np.nan, 4]),
        (cells("$1,200.50", "-$3", "($4.00)"), "numbers in $", [1200.5, -3, -4]),
        (cells("1.200,50 €", "3 €"), "numbers in €", [1200.5, 3]),
        (cells("90 mL/min/1.73m2", ">60 mL/min/1.73m2"), "numbers in mL/min/1.73m2", [90, 60.00006]),
        (cells("<0.02", "<0.02", "< 0.02", "0.02"), "numbers", [0.01999998] * 3 + [0.02]),
        (cells("01/02/70", "01/13/70"), "dates, month first", [1, 12]),
        (cells("2 Jan 1970", "Jan 3, 1970", "04-JAN-70", "05.01.1970 12:00"), "dates", [1, 2, 3, 4.5]),
        (cells("1970-01-01/1970-01-09", "1970-01-03/05", "1970-01-01T12:00+06:00"), "dates", [4, 3, 0.25]),
    ],
)
def test_a_columns_type_and_values(column, words, values):
    assert describe(column_type(column)) == words
    np.testing.assert_allclose(read_values(column, column_type(column)), values, rtol=1e-12)


def test_what_is_no_amount_stays_a_category():
    for column in (cells("1st", "2nd", "3rd"), cells("<18", "18-25", "26-40", "41-65", ">65"), cells("A1", "B2")):
        assert describe(column_type(column)) == "categories"
    with pytest.warns(AlmaWarning, match="numbers among its words"):
        assert describe(column_type(cells(*["none"] * 9, "1", "2"))) == "categories"


def test_a_column_of_measurements_stays_one_however_many_were_not_done():
    column = cells(*["not done"] * 90, *map(str, range(10)))
    with pytest.raises(InputError, match=r'"not done" is not a number.*`empty`'):
        read_values(column, column_type(column))


def test_another_unit_is_refused():
    for cell, unit in (("5 g", "mg"), ("5 mg", ""), ("0.12", "%")):
        with pytest.raises(InputError, match="one unit"):
            numbers(cells(cell), unit)
    with pytest.raises(InputError, match="is not a date"):
        days(cells("31/02/2024"))


@pytest.mark.parametrize("separator", [";", ",", "\t"])
def test_a_thousands_point_is_never_read_as_a_decimal_one(separator):
    weight = read("id,weight\na,2.488\nb,950\n".replace(",", separator)).weight
    for known_range in (None, (900, 2600)):
        with pytest.raises(InputError, match=r'"2.488" may have a thousands point'):
            numbers(weight, known_range=known_range)
    assert numbers(weight[:1], known_range=(1, 5)).tolist() == [2.488]


def test_all_codes_come_in_one_message_and_empty_takes_them():
    table = specimens().astype({"weight": object, "gene_a": object})
    table.loc[[3, 50, 399], "weight"], table.loc[9, "gene_a"], table.loc[11:15, "length"] = (
        ["UNK", "NI", "NASK"],
        "NI",
        -999,
    )
    message = refusal("fit", "--config", config(table))
    assert all(words in message for words in ('"UNK"', '"NI"', '"NASK"', 'row 11 (case "00009"), column "gene_a"'))
    out = succeeds("fit", "--config", config(table, empty=["unk", "NI", "NASK", -999])).out
    assert 'Categories: "colour"' in out and 'Numbers: "length", "weight", "gene_a" and 1 more' in out
    clean, model = table.replace(["UNK", "NI", "NASK", -999], np.nan), load("out/alma.ckpt")
    assert model.decide(table).equals(model.decide(clean))


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"workers": -1}, "workers must be 0 or more"),
        ({"label": "kin*"}, "Name one column as the label"),
        ({"path": "reads.fq"}, "reads.fq is empty"),
        ({"path": "blank.xlsx"}, "blank.xlsx is empty"),
        ({"path": "tray{1.tar"}, "There is no file"),
    ],
)
def test_an_odd_source_gets_one_line(settings, words):
    Path("reads.fq").touch()
    pd.DataFrame([[" ", "\N{NO-BREAK SPACE}"]]).to_excel("blank.xlsx", index=False, header=False)
    assert words in refusal("fit", "--config", config(**settings))


def test_a_limit_is_taken_for_a_value_only_where_that_is_safe():
    troponin = ["<0.01"] * 30 + [f"{value:.2f}" for value in np.linspace(0.02, 2, 70)]
    encoder = encoder_of(pd.DataFrame({"x": troponin}), Modality("troponin", 1, ["x"]))
    below = pd.DataFrame({"x": ["<0.01", "<0.003", "0", "<0.02", ">2"]})
    assert encoder.measure(encoder.read(Table.of(below)), np.arange(5))[1] == {}
    assert encoded(encoder, below[:3]).unique().numel() == 1
    for vague in ("<0.9", ">0.01"):
        with pytest.raises(InputError, match="is a limit that training never had"):
            encoded(encoder, pd.DataFrame({"x": [vague]}))


def test_a_lone_number_may_have_a_thousands_point_only_where_training_saw_thousands():
    assert lone_number("1.234", "", (0.005, 530)) == 1.234 and lone_number(8.501, "", (6, 9000)) == 8.501
    with pytest.raises(InputError, match="thousands point"):
        lone_number("8.500", "", (6, 9000))


def test_a_charset_that_the_file_contradicts_is_named():
    with pytest.raises(InputError, match="is UTF-8 text, and `charset` says cp1252"):
        read("id,weight,note\na,1,µ\n".encode("utf-8-sig"), charset="cp1252")


def test_slips_in_a_setting_are_named():
    Path("job.yaml").write_text("data:\n  init_args:\n    modalities:\n      - {name: a, cost: 2,50, columns: [a]}\n")
    assert "line 4: write the cost with a decimal point" in refusal("fit", "--config", "job.yaml")
    assert "a space after each colon" in refusal("fit", "--config", "wine", "--model.alpha", "{class_0:0.02}")
