"""What a lab might do in place of ALMA, under the same terms: a fixed panel, a reflex rule or forward selection."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.errors import InputError
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.adaptive_search import ready_to_search, sample_of, striding
from alma_lightning.planning.baselines import best_reflex_rules, tried_panels
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.planning.candidates import Candidate, Trials, cheapest
from alma_lightning.planning.forward import forward_policy, greedy_order
from alma_lightning.planning.orders import ORDERS
from alma_lightning.planning.panels import candidate_panels
from alma_lightning.policy import Cohort, FixedPolicy, Policy, Prices
from alma_lightning.policy.storing import own_candidates
from alma_lightning.predictors.base import Predictor, TrainingData
from alma_lightning.predictors.panel import FOLDS, PanelPredictor

_MOST_TUNING_ROWS = 3000
STEPWISE = ("reflex", "forward", "own")


class Baseline(NamedTuple):
    name: str  # the same from one fit to the next, whichever panel it is
    kind: str  # panel, current, everything or cheapest; or one of STEPWISE
    policy: Policy
    guarantee: Guarantee
    predictor: Predictor | PanelPredictor
    thresholds: Tensor


def baselines_of(model: FittedModel, held_out: HeldOutCohorts, data: TrainingData) -> Iterator[Baseline]:
    """Each panel is evaluated with two predictors: the model's, and one that is fitted on that panel alone."""
    guarantee, classes = held_out.guarantee(model.terms), len(model.classes)
    members = FOLDS if model.layout.cross else 1
    # Out of fold, all get the margin that the model's own plan has.
    guarantee = replace(guarantee.for_comparing(held_out.tuning.labels), optimism=model.calibrated.guarantee.optimism)
    trials, tried = _tried_panels(guarantee, model.prices, held_out.tuning)
    for kind, plan in _stepwise(model, guarantee, trials, tried, held_out.tuning):
        tuned = trials.tuned(trials.rescored(plan, guarantee)).guarantee
        yield Baseline(kind, kind, plan, tuned, model.predictor, held_out.thresholds(plan, tuned))
    panels = _panels(model, guarantee, tried[0].policy, data)
    guarantee = trials.rescored(tried[0].policy, guarantee).guarantee
    calibrated: dict[str, list[tuple[str, Predictor | PanelPredictor, Tensor]]] = {}
    for name, policy in panels.items():
        assert policy.panel is not None
        if (key := str(policy.describe_choice())) not in calibrated:
            calibrated[key] = [("the model's", model.predictor, held_out.thresholds(policy, guarantee))]
            if _has_own_predictor(model, data, policy.panel):
                panel_predictor = PanelPredictor(data, policy.panel, classes, members, boosted=True)
                calibration = believed_by(panel_predictor, held_out.calibration, out_of_fold=model.layout.cross)
                cohorts = held_out._replace(tuning=_left_out(panel_predictor, data, members), calibration=calibration)
                calibrated[key].append(("its own", panel_predictor, cohorts.thresholds(policy, guarantee)))
        for whose, predictor, thresholds in calibrated[key]:
            yield Baseline(f"{name}, {whose} predictor", name.split()[0], policy, guarantee, predictor, thresholds)


def without_the_limit(model: FittedModel, held_out: HeldOutCohorts) -> Baseline:
    """The cascade as it would be, if a case could ask as often as it liked."""
    prices, terms = Prices(model.modalities, model.terms.max_cost), replace(model.terms, max_requests=None)
    policy, guarantee = ORDERS[model.order].choose_policy(
        held_out.guarantee(terms), prices, held_out.tuning, model.predictor
    )
    return Baseline(
        "unlimited", "unlimited", policy, guarantee, model.predictor, held_out.thresholds(policy, guarantee)
    )


def believed_by(predictor: Predictor | PanelPredictor, rows: Cohort, out_of_fold: bool = False) -> Cohort:
    """The same rows, under another predictor."""
    return replace(
        rows, believe=predictor.believer(rows.features, rows.groups if out_of_fold else None, rows.available)
    )


def _tried_panels(guarantee: Guarantee, prices: Prices, tuning: Cohort) -> tuple[Trials, list[Candidate]]:
    tuning = ready_to_search(prices, tuning)
    trials = Trials(sample_of(prices, tuning))
    return trials, tried_panels(trials, guarantee, prices, greedy_order(prices, tuning))


def _stepwise(
    model: FittedModel, guarantee: Guarantee, trials: Trials, panels: list[Candidate], tuning: Cohort
) -> Iterator[tuple[str, Policy]]:
    """They ask the model's predictor about any subset, which only that of the adaptive order has learnt."""
    best, prices = panels[0].policy, model.prices
    if model.order != "adaptive" or prices.max_requests:
        return
    yield from (("reflex", rule.policy) for rule in best_reflex_rules(trials, guarantee, panels))
    yield "forward", striding(forward_policy(prices, best.order, best.abstaining, tuning))
    with suppress(InputError):  # a checkpoint is tested without the class of a policy that has lost
        if policies := own_candidates(model.terms.policy, prices, tuning):
            yield "own", cheapest(trials.walked(policy, guarantee) for policy in policies).policy


def _panels(model: FittedModel, guarantee: Guarantee, best: FixedPolicy, data: TrainingData) -> dict[str, FixedPolicy]:
    """No calibration or test row has a say in them. All but today's keep the cap on the cost."""
    prices, classes, everything = model.prices, len(model.classes), torch.ones(len(model.names), dtype=torch.bool)
    panels = {"panel": best}
    if _has_own_predictor(model, data, everything):  # the model's predictor may misjudge a subset that it never saw
        linear = PanelPredictor(data, everything, classes, members=FOLDS, boosted=False)
        if len(rows := _left_out(linear, data, FOLDS)) > 1:
            panels["panel by a linear model"] = _tried_panels(guarantee, prices, rows)[1][0].policy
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
    tuning_rows = data.complete_rows(
        rows[torch.randperm(len(rows), generator=seeds.generator("rivals"))[:_MOST_TUNING_ROWS]]
    )
    return Cohort.of(predictor, tuning_rows, tuning=True)
