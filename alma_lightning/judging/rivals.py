"""What a lab might do in place of ALMA: buy one fixed panel for every case, under the same terms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.adaptive_search import best_panel
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.planning.orders import ORDERS
from alma_lightning.planning.panels import candidate_panels
from alma_lightning.policy import Cohort, FixedPolicy, Policy, Prices
from alma_lightning.predictors.base import Predictor, TrainingData
from alma_lightning.predictors.panel import FOLDS, PanelPredictor

_MOST_TUNING_ROWS = 3000


class Rival(NamedTuple):
    name: str  # the same from one fit to the next, whichever panel it is
    kind: str  # panel, current, everything or cheapest
    policy: Policy
    guarantee: Guarantee
    predictor: Predictor | PanelPredictor
    thresholds: Tensor


def rivals_of(model: FittedModel, held_out: HeldOutCohorts, data: TrainingData) -> Iterator[Rival]:
    """Each panel stands twice: with the model's predictor, and with one that is fitted on that panel alone."""
    guarantee, classes = held_out.guarantee(model.terms), len(model.classes)
    members = FOLDS if model.layout.cross else 1
    panels = _panels(model, guarantee, held_out.tuning, data)
    guarantee = guarantee.for_comparing(held_out.tuning.labels)
    calibrated: dict[str, list[tuple[str, Predictor | PanelPredictor, Tensor]]] = {}
    for name, policy in panels.items():
        assert policy.panel is not None
        if (key := str(policy.describe_choice())) not in calibrated:
            calibrated[key] = [("the model's", model.predictor, held_out.thresholds(policy, guarantee))]
            if _has_own_predictor(model, data, policy.panel):
                own = PanelPredictor(data, policy.panel, classes, members, boosted=True)
                calibration = believed_by(own, held_out.calibration, out_of_fold=model.layout.cross)
                cohorts = held_out._replace(tuning=_left_out(own, data, members), calibration=calibration)
                calibrated[key].append(("its own", own, cohorts.thresholds(policy, guarantee)))
        for whose, predictor, thresholds in calibrated[key]:
            yield Rival(f"{name}, {whose} predictor", name.split()[0], policy, guarantee, predictor, thresholds)


def without_the_limit(model: FittedModel, held_out: HeldOutCohorts) -> Rival:
    """The cascade as it would be, if a case could ask as often as it liked."""
    prices, terms = Prices(model.modalities, model.terms.max_cost), replace(model.terms, max_requests=None)
    policy, guarantee = ORDERS[model.order].choose_policy(
        held_out.guarantee(terms), prices, held_out.tuning, model.predictor
    )
    return Rival("unlimited", "unlimited", policy, guarantee, model.predictor, held_out.thresholds(policy, guarantee))


def believed_by(predictor: Predictor | PanelPredictor, rows: Cohort, out_of_fold: bool = False) -> Cohort:
    """The same rows, under another predictor."""
    return replace(
        rows, believe=predictor.believer(rows.features, rows.groups if out_of_fold else None, rows.available)
    )


def _panels(model: FittedModel, guarantee: Guarantee, tuning: Cohort, data: TrainingData) -> dict[str, FixedPolicy]:
    """No calibration or test row has a say in them. All but today's keep the cap on the cost."""
    prices, classes, everything = model.prices, len(model.classes), torch.ones(len(model.names), dtype=torch.bool)
    best = best_panel(guarantee, prices, tuning)
    panels = {"panel": best}
    if _has_own_predictor(model, data, everything):  # the model's predictor may misjudge a subset that it never saw
        linear = PanelPredictor(data, everything, classes, members=FOLDS, boosted=False)
        if len(rows := _left_out(linear, data, FOLDS)) > 1:
            panels["panel by a linear model"] = best_panel(guarantee, prices, rows)
    if model.terms.current:
        in_use = torch.tensor([name in model.terms.current for name in model.names])
        panels["current"] = replace(best, panel=in_use | prices.given)
    if prices.can_buy(everything[None]):
        panels["everything"] = replace(best, panel=everything)
    return panels | {"cheapest": replace(best, panel=candidate_panels(prices, best.order)[0])}


def _has_own_predictor(model: FittedModel, data: TrainingData, panel: Tensor) -> bool:
    """A search for nearest references treats each modality by itself already."""
    return not model.predictor.searches_references and PanelPredictor.can_learn(data, panel, len(model.classes))


def _left_out(predictor: PanelPredictor, data: TrainingData, members: int) -> Cohort:
    """The predictor's own tuning rows, in random order."""
    rows = torch.cat([data.fair_rows(), data.validation])
    rows = rows[data.groups[rows] % FOLDS < members]
    own = data.complete_rows(rows[torch.randperm(len(rows), generator=seeds.generator("rivals"))[:_MOST_TUNING_ROWS]])
    return Cohort.of(predictor, own, tuning=True)
