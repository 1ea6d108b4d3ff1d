"""People as the oracle: the sheets that they are given, and what they write on them."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.request import pathname2url

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.errors import InputError, quote, some, suggest, warn
from alma_lightning.files.cells import fold, positions, text
from alma_lightning.files.problems import Problems
from alma_lightning.files.readers import EXCEL, read_table
from alma_lightning.files.sheets import Link, write_table
from alma_lightning.labelling.answers import read_answers
from alma_lightning.labelling.oracles import Reply, Request, cannot_tell, read_classes
from alma_lightning.policy import Prices

ROUND, START = "round", "start"  # sheets of chosen cases, and of random ones, whose labels count as the table's
_OF_A_SHEET = ("id", "label", "measure", "why")


class Waiting(Exception):
    """A person has the sheet. The message says what to do."""


class Sheets:
    """One spreadsheet a round. ALMA never rewrites or removes one, so nothing typed into it can be lost."""

    def __init__(self, folder: Path, cases: Cases) -> None:
        self.folder, self.cases = folder, cases

    def named(self) -> tuple[dict[str, dict[int, str]], dict[str, dict[str, str]]]:
        """What the table is to take, by column and row position: the labels and the measurements of random cases, and
        all coarser taxa. And the classes that any sheet adds, with the taxa above them.
        """
        labels: dict[str, dict[int, str]] = {}
        added: dict[str, tuple[str, dict[str, str]]] = {}
        for file in self._files():
            ids, written = self._cells(file)
            answers = read_answers(written, self.cases)
            names = pd.Series([answer.name for answer in answers], dtype="str")
            are_taken = np.zeros(len(names), bool)
            if file.name.startswith(START):
                classes = [*self.cases.classes, *(answer.name for answer in answers if answer.is_new)]
                are_taken = _name_a_class(names, classes, file)
                for column, cells in self._measured(file, ids):
                    labels.setdefault(column, {}).update(cells)
            for row, (name, is_new, above), is_taken in zip(self._rows(ids).tolist(), answers, are_taken, strict=True):
                if is_new:
                    added.setdefault(fold(name), (name, {}))[1].update(above)
                taxa = {self.cases.layout.label: name} if name and is_taken else {} if name else above
                for column, cell in taxa.items() if row >= 0 else ():
                    labels.setdefault(column, {})[row] = cell
        return labels, dict(sorted(added.values(), key=lambda entry: entry[0]))

    def drawn(self) -> tuple[Tensor, Path | None]:
        """The rows on the sheets of random cases, and the latest of those if a row of it is still empty."""
        read = [self._read(file) for file in self._files() if file.name.startswith(START)]
        if not read:
            return torch.empty(0, dtype=torch.long), None
        listed = pd.concat(read)
        open_rows = listed[~listed.case.isin(listed.case[listed.filled])]
        return torch.tensor(listed.case.unique()), Path(open_rows.file.iloc[-1]) if len(open_rows) else None

    def read(self) -> tuple[Reply, Tensor, Path | None]:
        """Every answer so far, every row on a sheet, and the latest sheet if nobody has begun it."""
        if not (files := self._files()):
            return Reply(*torch.empty(2, 0, dtype=torch.long)), torch.empty(0, dtype=torch.long), None
        listed = pd.concat(map(self._read, files))
        answers = listed[listed.filled].sort_values("label", ascending=False)
        self._require_agreement(answers[answers.label != UNLABELLED])
        answers = answers.drop_duplicates("case")
        latest = max(self.folder.glob("round-???.xlsx"), default=None)
        begun = latest is None or listed.case[listed.file == str(latest)].isin(answers.case).any()
        reply = Reply(torch.tensor(answers.case.to_numpy()), torch.tensor(answers.label.to_numpy()))
        return reply, torch.tensor(listed.case.unique()), None if begun else latest

    def price_of_measuring(self) -> dict[str, float]:
        """For each case on a sheet, by its id: that of the modalities which it was to have measured."""
        prices, found = Prices(self.cases.modalities), {}
        for file in self._files():
            table = read_table(file, ["id", "measure"])
            asked = ", " + text(table["measure"]) + ", " if "measure" in table else pd.Series("", table.cells.index)
            masks = np.stack([asked.str.contains(f", {name}, ", regex=False) for name in prices.names], 1)
            rows = self._rows(text(table.column("id", "a label sheet")))
            for row, price in zip(rows, prices.total(torch.from_numpy(masks)).tolist(), strict=True):
                if row >= 0 and price:
                    found[self.cases.ids.iloc[row]] = price
        return found

    def count(self, kind: str = ROUND) -> int:
        return max((int(file.name[6:9]) for file in self.folder.glob(f"{kind}-[0-9][0-9][0-9]*")), default=0)

    def write(self, request: Request, kind: str, columns: dict[str, Any]) -> Path:
        """`columns` are added to the sheet, or fill its `label`."""
        cases, rows, first = self.cases, request.rows, self.cases.modalities[0]
        sheet = pd.DataFrame({"id": cases.ids.iloc[rows.numpy()].to_numpy(), "label": ""})
        if any(request.measure):
            sheet["measure"] = request.measure
        sheet = sheet.assign(**columns | ({"why": list(request.why)} if request.why else {}))
        for modality in cases.modalities:
            if pictures := modality.encoder_class.picture_files(cases.cells(modality, rows)):
                links = [self._link(pictures[place]) if place in pictures else "" for place in range(len(rows))]
                sheet[f"open {modality.name}"] = pd.Series(links, dtype=object)
        context = (
            cases.table[[] if cases.feed else first.columns[:20]].iloc[rows.numpy()].apply(text).reset_index(drop=True)
        )
        path = self.folder / f"{kind}-{self.count(kind) + 1:03}.xlsx"
        write_table(path, [sheet.join(context.rename(columns=lambda name: f"{name} ({first.name})"))], cases.mode)
        return path

    def waiting(self, sheet: Path) -> Waiting:
        classes = f'one of {some(self.cases.classes, 20)}, "new: NAME" for a class that is not among them,'
        classes += " a coarser taxon," * bool(self.cases.taxonomy)
        return Waiting(
            f"Waiting for labels. Open {sheet}, fill in the column `label` and save it.\n"
            f'Write {"its class" if sheet.name.startswith(START) else classes} or "can\'t tell". '
            "Rows left empty can be filled in later.\n"
            "If it has a column `measure`, add those measurements to your table. Then run the same command again."
        )

    def _files(self) -> list[Path]:
        if not (self.count() or self.count(START)):
            return []
        return [file for file in sorted(self.folder.glob("[!.~]*")) if file.suffix.lower() in (*EXCEL, ".csv", ".tsv")]

    def _link(self, picture: Path) -> Link | str:
        """Relative, so that it works wherever the folders are mounted. Only a picture is linked: a click opens it."""
        if picture.suffix.lower() not in Image.registered_extensions():
            return picture.name
        return Link(picture.name, "./" + pathname2url(os.path.relpath(picture, self.folder)))

    def _cells(self, file: Path) -> tuple[pd.Series, pd.Series]:
        table = read_table(file, ["id", "label"])
        ids, names = (text(table.column(name, "a label sheet")) for name in ("id", "label"))
        return ids, names

    def _measured(self, file: Path, ids: pd.Series) -> Iterator[tuple[str, dict[int, str]]]:
        """Each measured column that the sheet has, with its filled cells by row position."""
        columns = [name for modality in self.cases.modalities for name in modality.columns if name not in _OF_A_SHEET]
        table, rows = read_table(file, [*_OF_A_SHEET, *columns]), self._rows(ids)
        for column in (name for name in columns if name in table):
            cells = zip(rows.tolist(), text(table[column]), strict=True)
            yield column, {row: cell for row, cell in cells if row >= 0 and cell}

    def _read(self, file: Path) -> pd.DataFrame:
        ids, names = self._cells(file)
        rows = self._rows(ids)
        of_classes = pd.Series([answer.name for answer in read_answers(names, self.cases)], names.index, dtype="str")
        labels, strange = read_classes(of_classes, self.cases.classes)
        with Problems() as problems:
            for line, case in ids[(rows < 0) & (names != "").to_numpy()].items():
                problems.add(f"{file}, row {line}: no case has the id {quote(case)}. Correct it or clear its label.")
            for line, name in strange.items():
                remedy = 'Correct it or write "can\'t tell". For a new class, write "new: NAME".'
                hint = suggest(name, self.cases.classes)
                problems.add(f"{file}, row {line}: {quote(name)} is not a class.{hint} {remedy}")
        labels = np.where(labels == UNLABELLED, self.cases.labels.numpy()[rows], labels)  # or typed into the table
        filled = (names != "").to_numpy() | (labels != UNLABELLED)
        read = {"case": rows, "label": labels, "filled": filled, "file": str(file), "line": ids.index}
        return pd.DataFrame(read)[rows >= 0]

    def _rows(self, ids: pd.Series) -> np.ndarray:
        rows = pd.Index(self.cases.ids).get_indexer(ids)
        if (rows < 0).any():  # a spreadsheet drops leading zeros
            loose = self.cases.ids.reset_index(drop=True).map(fold).str.lstrip("0").drop_duplicates(keep=False)
            found = ids.map(fold).str.lstrip("0").map(pd.Series(loose.index, loose.to_numpy())).where(ids != "")
            rows = np.where(rows < 0, found.fillna(-1).to_numpy(np.int64), rows)
        return rows

    def _require_agreement(self, answers: pd.DataFrame) -> None:
        in_table = self.cases.labels.numpy()[answers.case]
        first = answers.groupby("case").label.transform("first").to_numpy()
        other = np.where(in_table == UNLABELLED, first, in_table)
        for answer, other_label in zip(answers.itertuples(), other, strict=True):
            if answer.label != other_label:
                case, classes = quote(self.cases.ids.iloc[answer.case]), self.cases.classes
                found = f"{answer.file}, row {answer.line}: case {case} is {quote(classes[answer.label])} here"
                elsewhere = f"{quote(classes[other_label])} in the table or in another row of the sheets"
                raise InputError(f"{found} and {elsewhere}. Keep one.")


def _name_a_class(names: pd.Series, classes: list[str], file: Path) -> np.ndarray:
    """(rows,) On the first sheets any word may be a class, and so may NA, as in a table."""
    is_class = ~cannot_tell(names) | (names == "NA").to_numpy() | (positions(names, classes) != UNLABELLED)
    if len(doubtful := names[~is_class & names.str.isalpha()]):
        found = f'{file}: {len(doubtful):,} rows say {some(doubtful.unique())}, which is read as "can\'t tell".'
        warn(f'{found} If it is a class, write "new: {doubtful.iloc[0]}" in one of them.')
    return is_class
