"""Results that a case has and did not ask for. Calibration never saw them, so they may only widen a set."""

import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import quote
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.measurements import Measurements
from alma_lightning.policy import Cohort, Reading
from alma_lightning.predictors.base import Predictor

_AGAINST = "Results on hand that it did not ask for speak for"
NEW_BY_RESULTS = f"{_AGAINST} a class that training lacks."
UNWEIGHED = "It has results on hand that the flowchart cannot weigh."


def unread_results(measured: Measurements, routes: Routes) -> Tensor:
    """The modalities (rows, modalities) that finished cases have on hand, and did not buy."""
    unread = torch.zeros_like(routes.bought)
    finished = ((routes.awaiting == NOTHING) & routes.bought.any(1) & ~routes.bought.all(1)).nonzero()[:, 0]
    if len(finished):
        unread[finished] = measured.on_hand(finished)
    return unread & ~routes.bought & ~routes.failed


def second_opinions(
    predictor: Predictor, guarantee: Guarantee, measured: Measurements, cohort: Cohort, routes: Routes, unread: Tensor
) -> tuple[Tensor, Tensor]:
    """The cases that have more to go by, and the classes (2, those cases) that all of it favours.

    One is the class that the guarantee would answer. Unless errors are priced, the other is the likeliest.
    """
    known, (cases, modalities) = routes.bought.clone(), unread.nonzero().T
    known[unread] = measured.read(cases, modalities, asked=False) == Reading.PRESENT
    rows = (known != routes.bought).any(1).nonzero()[:, 0]
    ordered = None if cohort.available is None else cohort.available | known
    belief = predictor.believer(cohort.features, None, ordered)(
        rows, predictor.telling(cohort.features, rows, known[rows])
    )
    favoured = belief.classes_at(guarantee.scores(belief.probabilities).argmin(1, keepdim=True))[:, 0]
    return rows, torch.stack([favoured, favoured if guarantee.terms.error_costs else belief.likeliest])


def unrecognised_by(known: Tensor, cohort: Cohort, routes: Routes, end: Outcome) -> Tensor:
    """The cases (rows,) that were recognised, and are not by all that is `known` (rows, modalities) of them."""
    if not cohort.recognise:
        return torch.zeros_like(end.answered)
    strangers = (known != routes.bought).any(1) & ~routes.set_aside[end.step, torch.arange(len(known))]
    rows = strangers.nonzero()[:, 0]
    return strangers.index_put((rows,), ~cohort.recognise(rows, known[rows], routes.failed[rows])[0])


def widened(
    routes: Routes, end: Outcome, rows: Tensor, favoured: Tensor, classes: list[str]
) -> tuple[Outcome, dict[str, Tensor]]:
    """Add the `favoured` classes (any, rows) to the sets of these `rows`, with a remark where a set lacked one."""
    sets, belief = end.sets.clone(), routes.beliefs_at(end).take(rows)
    remarks: dict[str, Tensor] = {}
    for labels in favoured:
        places = belief.place_of(labels)
        lacking = ~sets[rows, places]
        sets[rows, places] = True
        for label in labels[lacking].unique().tolist():
            noted = remarks.setdefault(f"{_AGAINST} {quote(classes[label])}.", torch.zeros_like(end.answered))
            noted[rows[lacking & (labels == label)]] = True
    answered = end.answered & (sets == end.sets).all(1)
    return Outcome(end.step, end.stage, end.cost, sets, answered, end.covered), remarks
