"""Results that a case has and did not ask for. Calibration never saw them, so they may only widen a set."""

import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import quote, require
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.measurements import Measurements
from alma_lightning.policy import Cohort, Reading
from alma_lightning.predictors.base import Predictor

_AGAINST = "Results on hand that it did not ask for speak for"


def require_widening(guarantee: Guarantee) -> None:
    found = f"`guarantee: {guarantee.terms.guarantee}` has certified its answers, and --read_all would remove some."
    require(not guarantee.certifies_answers, f"{found} Go without it, or use another guarantee.")


def unread_results(measured: Measurements, routes: Routes) -> Tensor:
    """The modalities (rows, modalities) that finished cases have on hand, and did not buy."""
    unread = torch.zeros_like(routes.bought)
    finished = ((routes.awaiting == NOTHING) & routes.bought.any(1) & ~routes.bought.all(1)).nonzero()[:, 0]
    unread[finished] = measured.on_hand(finished)
    return unread & ~routes.bought & ~routes.failed


def second_opinion(
    predictor: Predictor, guarantee: Guarantee, measured: Measurements, cohort: Cohort, routes: Routes, unread: Tensor
) -> Tensor:
    """The class (rows,) that each case would get from all that it has; UNLABELLED where it has nothing more."""
    known = routes.bought.clone()
    if unread.any():
        known[unread] = measured.read(*unread.nonzero().T) == Reading.PRESENT
    favoured = torch.full([len(known)], UNLABELLED)
    if len(rows := (known != routes.bought).any(1).nonzero()[:, 0]):
        ordered = None if cohort.available is None else cohort.available | known
        belief = predictor.believer(cohort.features, None, ordered)(rows, known[rows])
        favoured[rows] = belief.classes_at(guarantee.scores(belief.probabilities).argmin(1, keepdim=True))[:, 0]
    return favoured


def widened(routes: Routes, end: Outcome, favoured: Tensor, classes: list[str]) -> tuple[Outcome, dict[str, Tensor]]:
    """Add each case's `favoured` class (rows,) to its set, with a remark where the set lacked it."""
    rows, places = torch.arange(len(favoured)), routes.beliefs_at(end).place_of(favoured.clamp_min(0))
    lacking = (favoured != UNLABELLED) & ~end.sets[rows, places]
    sets = end.sets.index_put((rows[lacking], places[lacking]), torch.tensor(True))
    labels = favoured[lacking].unique().tolist()
    remarks = {f"{_AGAINST} {quote(classes[label])}.": lacking & (favoured == label) for label in labels}
    return Outcome(end.step, end.stage, end.cost, sets, end.answered & ~lacking, end.covered), remarks
