"""The columns that are no measurements: the id, the group, the date and the order."""

import pandas as pd

from alma_lightning.drafts.columns import Guess, own_date
from alma_lightning.drafts.results import Long
from alma_lightning.errors import some
from alma_lightning.files.headers import wanted_as
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.related import named_as_an_owner

_FEWEST_RESULTS = 0.02  # of the cases. A laboratory has hundreds of tests that are seldom ordered


def roles_of(table: pd.DataFrame, guesses: dict[str, Guess], long: Long | None) -> dict[str, str | None]:
    """Name the column for each role, and correct the guesses to match."""
    date = long.date if long else own_date(table[list(guesses)])
    if date:
        guesses[date] = Guess("date", "each case's own date")
    for name in (name for name in guesses if wanted_as(name, [ORDERED])):
        guesses[name] = Guess("useless", "what was ordered, which `within_orders` reads")
    for name, units in long.units.items() if long else ():
        if len(units) > 1:
            guesses[name] = Guess("useless", f"a test with the units {some(units)}. Convert them to one")
        elif (table[name] != "").mean() < _FEWEST_RESULTS:
            guesses[name] = Guess("rare", f"a result in only {(table[name] != '').sum():,} of the cases")
        elif guesses[name].role in ("id", "group"):
            guesses[name] = Guess("input", "results")
    owners_first = sorted(guesses, key=lambda name: not named_as_an_owner(name))
    first_id = next((name for name in guesses if guesses[name].role == "id"), None)
    group = next((name for name in owners_first if guesses[name].role == "group"), None)
    if long:
        guesses[long.id_column] = Guess("id", "the id that the results name")
    return {"id": long.id_column if long else first_id, "group": group, "date": date}
