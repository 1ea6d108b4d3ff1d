"""A lab's price list: a row for each test, with its price and the columns that it gives."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

from alma_lightning.errors import quote, require, some
from alma_lightning.files.cells import names_in, text
from alma_lightning.files.columns import column_type
from alma_lightning.files.headers import match
from alma_lightning.files.numbers import numbers
from alma_lightning.files.problems import CellError
from alma_lightning.files.readers import read_table
from alma_lightning.files.table import Table

_PRICE, _COLUMNS, _NAME = ("price", "cost"), ("columns", "column"), ("modality", "test", "name")


class Priced(NamedTuple):
    name: str
    columns: list[str]
    price: float | None


def read_prices(path: Path, table: Table, charset: str | None) -> list[Priced]:
    """Rows of one name make one modality. If they repeat one price, it is the whole test's; else they add up."""
    listed = read_table(path, [*_PRICE, *_COLUMNS, *_NAME, "price*", "cost*"], charset=charset)
    price = next((name for name in listed if name.casefold().startswith(_PRICE)), None)
    columns = next((name for name in (*_COLUMNS, *_NAME) if name in listed), None)
    needed = "a column `price`, and a column `columns` or `test` that names what is priced"
    require(price and columns, f"{path} needs {needed}.")
    names = text(listed[next((name for name in _NAME if name in listed), columns)])
    with listed.naming_cases():
        unit = column_type(listed, str(price)).get("unit", "")
        prices = pd.Series(numbers(listed[price], listed.notation, unit).checked(), listed.cells.index)
        if (prices < 0).any():
            raise CellError(listed[price], (prices < 0).to_numpy(), "is below 0. Correct it.")
    cells, found = text(listed[columns]), []
    cells = cells.mask((cells == "") & names.map(lambda name: bool(name and match(list(table), [name]))), names)
    for name, rows in cells[cells != ""].groupby(names.mask(names == "", cells), sort=False):
        covered = [column for row, cell in rows.items() for column in _columns_named(cell, table, f"{path}, row {row}")]
        given = prices[rows.index].dropna()
        total = None if given.empty else given.iloc[0] if given.nunique() == 1 else given.sum()
        found.append(Priced(str(name), list(dict.fromkeys(covered)), None if total is None else round(float(total), 9)))
    every = pd.Index([column for modality in found for column in modality.columns])
    require(every.is_unique, f"{path} prices {some(every[every.duplicated()])} under two names. Keep one.")
    return found


def _columns_named(cell: str, table: Table, where: str) -> list[str]:
    header = list(table)
    parts = list(filter(None, names_in(cell, ",;|+\n", lambda run: run and match(header, [run]))))
    for part in parts:
        table.select([part]).expand(part, f"{where} prices {quote(part)}")
    return [header[place] for part in parts for place in match(header, [part])]
