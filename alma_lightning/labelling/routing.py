"""Labels or a modality? Each rule reads the rounds so far, and says how much each stage wants labels.

A stage is named after a modality: it is the steps of the plan at which that modality was bought last.
"""

from itertools import compress
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import Cohort, Policy, prefixes, walk
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData
from alma_lightning.predictors.masks import distinct_subsets

Routing = Literal["payoff", "paper"]
Round = dict[str, Any]
_WINDOW = 2  # rounds; one round's saving is mostly noise
_MOST_TRAINING_ROWS = 1000
_MOST_OPEN_ROWS = 3000
_MOST_STEPS_WALKED = 100_000  # rows times modalities


class Assessment(NamedTuple):
    figures: Round
    subsets: Tensor  # (stages, modalities) what most cases have bought at each stage
    unresolved: Tensor  # (stages, rows) the tuning rows that each stage leaves open
    epistemic: Tensor  # (stages, rows) those among them with EU >= AU


def assess(predictor: Predictor, rows: CompleteRows, policy: Policy, guarantee: Guarantee) -> Assessment:
    """The tuning rows follow the plan that would run, under thresholds that they set themselves."""
    most = _MOST_STEPS_WALKED // len(policy.prices)
    tuning = Cohort.of(predictor, rows, tuning=True).first(most)
    as_in_use = Cohort.of(predictor, rows)  # one fold alone has no epistemic uncertainty
    routes = walk(tuning, policy, guarantee)
    end = guarantee.rehearse(routes, guarantee.terms.alpha)
    steps = torch.arange(len(routes.stage))[:, None]
    left_open = (steps < end.step) | ((steps == end.step) & ~end.answered)  # (steps, rows)
    abstaining = guarantee.price_of_abstaining(policy.prices.full)
    going_on = (routes.spent.roll(-1, 0) - routes.spent).masked_fill(steps == end.step, abstaining)
    subsets = prefixes(len(policy.prices))  # a stage that no case reaches keeps its prefix of the list
    unresolved, epistemic = torch.zeros(2, len(subsets), len(rows.labels), dtype=torch.bool)
    reached, waste = [], []
    for stage in range(len(subsets)):
        here = (routes.stage == stage) & (steps <= end.step)
        reaching, bought = here.any(0).nonzero()[:, 0], routes.bought_up_to(stage)
        if len(reaching):
            distinct, which = distinct_subsets(bought[reaching])
            subsets[stage] = distinct[which.bincount().argmax()]
        open_rows = (here & left_open).any(0).nonzero()[:, 0]
        unresolved[stage, open_rows], open_rows = True, open_rows[:_MOST_OPEN_ROWS]
        belief = as_in_use.believe(open_rows, bought[open_rows])
        epistemic[stage, open_rows] = belief.epistemic >= belief.aleatoric
        reached.append(len(reaching) / len(tuning))
        waste.append(going_on[here & left_open].sum().item() / len(tuning))
    figures = {
        "bill": guarantee.bills(routes).mean().item(),
        "subsets": [list(compress(predictor.names, subset)) for subset in subsets.tolist()],
        "reached": reached,
        "accuracy": [tuning.able_to_buy(subset).accuracy(subset) for subset in subsets],
        "waste": waste,
        "epistemic": (epistemic.sum(1).double() / len(tuning)).tolist(),
    }
    return Assessment(figures, subsets, unresolved, epistemic)


def training_accuracy(predictor: Predictor, data: TrainingData, subsets: Tensor) -> list[float]:
    """Measure each stage on a sample of its own training rows."""
    accuracy = []
    for subset in subsets:
        rows = (data.labelled & data.present[:, predictor.needs(subset)].all(1)).nonzero()[:, 0]
        sample = data.complete_rows(rows[:: len(rows) // _MOST_TRAINING_ROWS + 1])
        accuracy.append(Cohort.of(predictor, sample).accuracy(subset))
    return accuracy


def payoff(rounds: list[Round], future_cases: int) -> list[float]:
    """Go on while the latest rounds saved more on future cases than their labels cost.

    A stage's share is what its open cases cost downstream, times how fast its error has been falling.
    """
    now, before = rounds[-1], rounds[max(len(rounds) - 1 - _WINDOW, 0)]
    if len(rounds) > _WINDOW and max(before["bill"] - now["bill"], 0) * future_cases < now["spent"] - before["spent"]:
        return [0.0] * len(now["waste"])
    wants = []
    for stage, waste in enumerate(now["waste"]):
        old, new = before["accuracy"][stage], now["accuracy"][stage]
        is_comparable = before["subsets"][stage] == now["subsets"][stage]
        gain = max(new - old, 0) / max(1 - old, 1e-9) if is_comparable else 0
        wants.append((waste + 1e-9 * now["reached"][stage]) * (gain + 0.02))
    return wants


def apportion(count: int, wants: list[float]) -> list[int]:
    edges = (torch.tensor([0.0, *wants], dtype=torch.float64).cumsum(0) / sum(wants) * count).round()
    return edges.diff().long().tolist()
