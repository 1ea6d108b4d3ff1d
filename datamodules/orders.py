"""What was ordered for each row of a table that is fitted or tested."""

import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require
from alma_lightning.files.orders import ORDERED, read_orders
from alma_lightning.files.problems import rows_named
from alma_lightning.files.table import Table
from alma_lightning.policy import Prices


def orders_of(cases: Cases, stated: Table, later: Tensor) -> tuple[Tensor, list[str]]:
    """What each case may buy (cases, modalities), and notes on that. `stated` has the column of orders, if any.

    A past record has all the results that it will ever get. A `later` one has only those that the model asked for.
    """
    present, source = torch.stack(list(cases.present.values()), 1), cases.written.source
    if ORDERED not in stated:
        found = f"{source} needs the column {quote(ORDERED)}: the modalities that were ordered, joined by |."
        require(
            not later.any(), f"{found} Later cases have only the results that were asked for, so those do not tell."
        )
        return Prices(cases.modalities).orderable(present), []
    with cases.naming_bad_cells():
        named, added, blank = map(torch.from_numpy, read_orders(stated[ORDERED], list(cases.present)))
    given = torch.tensor([modality.given for modality in cases.modalities])
    unsaid = cases.table.index[(later & blank & (present & ~given).any(1)).numpy()]
    require(
        unsaid.empty, f"{source}, {rows_named(unsaid)}: {quote(ORDERED)} is empty, though there are results. Fill it."
    )
    orderable = Prices(cases.modalities).orderable
    past = orderable(present & ((named & ~added) | given | blank[:, None]))  # an added test gives results away
    counted = {
        "lack a result that was ordered. They count as if it had not been": (named & ~present).any(1) & ~later,
        "have a result that was not ordered at the start. It trains the model, and is never bought": (
            present & ~past
        ).any(1)
        & ~later,
    }
    notes = [f"{int(rows.sum()):,} rows {words}." for words, rows in counted.items() if rows.any()]
    return orderable(named | given).where(later[:, None], past), notes
