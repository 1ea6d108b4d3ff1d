"""Subgroups in which a guarantee falls clearly short, such as the young among the sick. It holds only on average."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy.special import bdtrc
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.conformal.scores import first_of_each
from alma_lightning.errors import quote
from alma_lightning.files.parsed import Parsed
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.strata import strata_of, stratum_names
from alma_lightning.judging.metrics import Table

_BY_CHANCE = 0.05  # that any subgroup is named, if none falls short
_FAR_WORSE = 2  # times alpha, and times the others' share
_TAILS = (0.2, 1 / 3)
_FEWEST_ROWS, _MOST_VALUES, _MOST_COLUMNS, _MOST_PARTS, _MOST_NAMED = 5, 12, 50, 40, 3


def shortfalls(cases: Cases, guarantee: Guarantee, rows: Tensor, labels: Tensor, covered: Tensor) -> Table:
    """The clearest, one for each column, among these `rows` of the table. Each group's first row counts."""
    parts = guarantee.stated_parts()
    if not guarantee.promises or guarantee.about_answers or len(parts) > _MOST_PARTS or not len(rows):
        return []
    firsts = first_of_each(cases.groups[rows])
    rows, labels, missed = rows[firsts], labels[firsts], ~covered[firsts].numpy()
    members = [torch.isin(labels, torch.tensor(part.classes)).numpy() for part in parts]
    tried = []
    for name, parsed in _columns_known_at_the_start(cases).items():
        for words, within in _subgroups(cases.table[name].iloc[rows.numpy()], parsed, rows):
            for part, of_part in zip(parts, members, strict=True):
                count, misses = int((within & of_part).sum()), int((within & of_part & missed).sum())
                if count >= _FEWEST_ROWS:
                    found = {"part": part.name, "column": name, "where": words, "rows": count, "missed": misses}
                    # Where the rest are missed as often, the subgroup is not the cause.
                    usual = max(part.alpha, missed[of_part & ~within].sum() / max((of_part & ~within).sum(), 1))
                    is_far_worse = misses > _FAR_WORSE * usual * count
                    tried.append((bdtrc(misses - 1, count, usual) if is_far_worse else 1, found))
    clear = [found for chance, found in sorted(tried, key=lambda pair: pair[0]) if chance * len(tried) < _BY_CHANCE]
    return pd.DataFrame(clear).drop_duplicates("column").head(_MOST_NAMED).to_dict("records")


def _columns_known_at_the_start(cases: Cases) -> dict[str, Parsed]:
    """A test's own result parts the missed from the found by design, and says nothing new."""
    free = [modality for modality in cases.modalities if modality.given or not modality.cost]
    facts = [cases.parsed[modality.name] for modality in free if len(modality.columns) <= _MOST_COLUMNS]
    return {name: parsed for parsed in facts for name in parsed.types}


def _subgroups(column: pd.Series, parsed: Parsed, rows: Tensor) -> Iterator[tuple[str, np.ndarray]]:
    if column.nunique() <= _MOST_VALUES:
        places = strata_of(column, names := stratum_names(column)).numpy()
        yield from ((f"is {quote(name)}", places == place) for place, name in enumerate(names))
    elif "unit" in parsed.types[column.name]:
        values = parsed.cells[column.name].to_numpy(float)[rows.numpy()]
        for tail in _TAILS:
            low, high = (float(f"{cut:.2g}") for cut in np.nanquantile(values, [tail, 1 - tail]))
            yield from ((f"is below {low:g}", values < low), (f"is above {high:g}", values > high))
