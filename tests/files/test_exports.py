"""Generated files as other programs export them, which could be misread without a sign."""

import json
import warnings
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from openpyxl import Workbook
from PIL import Image

from alma_lightning import AlmaWarning, InputError, Modality
from alma_lightning.files import pictures
from alma_lightning.files.cells import text
from alma_lightning.files.labels import check_labels
from alma_lightning.files.readers import read_table
from alma_lightning.modalities.kinds.text import TextEncoder
from tests.support import column_type, config, refusal, specimens, succeeds


def read(name, wanted=("*",)):
    with warnings.catch_warnings(record=True, action="always") as caught:
        table = read_table(Path(name), list(wanted)).cells
    return table, " ".join(str(each.message) for each in caught if each.category is AlmaWarning)


def workbook(rows, merged=()):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save("book.xlsx")
    return "book.xlsx"


def test_a_merged_cell_fills_its_range_and_a_heading_is_no_case():
    rows = [["Visits"], ["id", "label", "a"], ["Ward 1"], [1, "sick", 5], [2, None, 6], [3, None, 7], [4, "well", 8]]
    table, said = read(workbook(rows, ["A1:C1", "A3:C3", "B4:B6"]), ["id", "label"])
    assert table.label.tolist() == ["sick", "sick", "sick", "well"] and "row 3 is one merged cell" in said


def test_errors_and_formulas_without_a_value_are_named_where_they_are_read():
    rows = [["id", "glucose", "remark"], [1, "#DIV/0!", "#REF!"], [2, "=1+1", ""], [3, "#N/A", ""], [4, 90, "=1"]]
    table, said = read(workbook(rows), ["id", "glucose"])
    assert table.glucose.tolist() == ["", "", "", "90"] and 'cell "B2", "B3": an error' in said


def test_a_merged_cell_of_an_ods_file_fills_its_range():
    def row(*cells):
        return f"<table:table-row>{''.join(cells)}</table:table-row>"

    def cell(value, span=""):
        return f'<table:table-cell office:value-type="string" {span}><text:p>{value}</text:p></table:table-cell>'

    covered = "<table:covered-table-cell/>"
    rows = [
        row(cell("id"), cell("site"), cell("left"), cell("right")),
        row(cell("a"), cell("north", 'table:number-rows-spanned="2"'), cell("x"), cell("y")),
        row(cell("b"), covered, cell("both", 'table:number-columns-spanned="2"'), covered),
    ]
    spaces = " ".join(
        f'xmlns:{own}="urn:oasis:names:tc:opendocument:xmlns:{own}:1.0"' for own in ("office", "table", "text")
    )
    sheet = f'<office:spreadsheet><table:table table:name="S">{"".join(rows)}</table:table></office:spreadsheet>'
    with ZipFile("merged.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml",
            f"<office:document-content {spaces}><office:body>{sheet}</office:body></office:document-content>",
        )
    table, said = read("merged.ods", ["id", "site", "left", "right"])
    assert table.to_numpy().tolist() == [["a", "north", "x", "y"], ["b", "north", "both", "both"]] and not said


def test_comments_are_no_cases_in_qiime_metadata_alone():
    Path("meta.tsv").write_text("id\tsite\n#q2:types\tcategorical\n#S9\tskin\nS1\tgut\n")
    table, said = read("meta.tsv")
    assert table.site.tolist() == ["gut"] and "rows 2, 3" in said
    Path("trays.csv").write_text("id,site\n#9,skin\n10,gut\n11,gut\n")
    assert read("trays.csv")[0].id.tolist() == ["#9", "10", "11"]


def test_a_first_row_of_dashes_is_named():
    Path("units.csv").write_text("id,age,glucose\n,-,-\nP1,39,5.5\nP2,-,-\n")
    table, said = read("units.csv")
    assert table.id.tolist() == ["P1", "P2"] and "row 2 holds only dashes" in said


def test_a_redcap_form_that_nobody_opened_is_empty():
    Path("form.csv").write_text("id,age,sign___1,sign___2,exam_complete\n1,50,0,0,2\n2,60,0,0,0\n3,70,1,0,0\n")
    table, said = read("form.csv", ["id", "sign___*"])
    assert 'row 3: no box is ticked and "exam_complete" is 0' in said and text(table.sign___1).tolist() == [
        "0",
        "",
        "1",
    ]
    Path("opened.csv").write_text("id,sign___1,pulse,exam_complete\n1,0,70,0\n2,0,,0\n")
    assert text(read("opened.csv", ["id", "sign___*"])[0].sign___1).tolist() == ["0", ""]
    assert not read("form.csv", ["id", "age"])[1]


@pytest.mark.parametrize(
    ("cells", "kind", "said"),
    [
        (["0420", "420", "389"], "category", "read as codes"),
        (["042.0", "42.0", "V10"], "category", "read as codes"),
        (["02134", "90210"], "number", "If they are codes"),
        (["08", "11", "100"], "number", ""),
        (["0", "0.5", "10"], "number", ""),
    ],
)
def test_leading_zeros(cells, kind, said):
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert column_type(pd.Series(cells, name="code", dtype="str"))["kind"] == kind
    assert [said in str(each.message) for each in caught] == [True] * bool(said)


def test_a_sign_after_a_word_counts_and_a_hyphen_does_not():
    notes = pd.DataFrame({"note": ["HER2+", "HER2-", "HER2\u2212.", "well-known", "well known"] * 3})
    plus, minus, typeset, hyphen, space = TextEncoder.fit(Modality("n", 1, ["note"], "text"), notes)(notes)[:5]
    assert (plus - minus).norm() > 1 and torch.equal(minus, typeset) and torch.equal(hyphen, space)


def test_images_that_may_be_misread_are_refused():
    Image.fromarray(np.full((8, 8), 4095, np.uint16)).save("twelve.png")
    Image.fromarray(np.full((8, 8), 60_000, np.uint16)).save("sixteen.png")
    Image.new("L", (8, 8)).save("pages.tiff", save_all=True, append_images=[Image.new("L", (8, 8), 200)])
    Image.new("L", (8, 8), 90).save("preview.tiff", save_all=True, append_images=[Image.new("L", (2, 2), 200)])
    for name, cause in {"twelve.png": "at most 14 of its 16 bits", "pages.tiff": "several pages"}.items():
        with pytest.raises(InputError, match=cause):
            pictures.pack(Path(name), 8)
    shades = [pictures.unpack(pictures.pack(Path(name), 8)).mean() for name in ("sixteen.png", "preview.tiff")]
    assert shades == pytest.approx([60_000 / 257, 90], abs=1)


def test_fit_says_that_na_is_a_class_and_its_remedy_works():
    assert 'The label "NA" counts as a class' in succeeds("fit", "--config", config()).err
    succeeds("fit", "--config", config(empty=["NA"]))
    assert [each["name"] for each in json.loads(Path("out/metrics.json").read_text())["classes"]] == ["1", "bee"]


def test_a_label_of_amounts_is_refused_and_many_codes_are_not():
    table = specimens().assign(kind=lambda own: own.length)
    assert "ALMA classifies. If they are amounts, cut them" in refusal("fit", "--config", config(table))
    codes = list(map(str, range(50)))
    with pytest.warns(AlmaWarning):
        check_labels("taxon", codes, 100, rare_classes=True)
    with pytest.raises(InputError):
        check_labels("taxon", codes, 100, rare_classes=False)


def test_init_writes_any_column_name_so_that_it_reads_back():
    names = {"length": "doctor \U0001f469\u200d\u2695\ufe0f", "weight": 'a "b": \\c \x85d'}
    specimens().rename(columns=names).to_csv("odd.csv", index=False)
    succeeds("init", "odd.csv", "--label", "kind")
    modalities = yaml.safe_load(Path("odd.yaml").read_text())["data"]["init_args"]["modalities"]
    assert set(names.values()) < {each["columns"][0] for each in modalities}
