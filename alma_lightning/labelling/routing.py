"""Labels or a modality? Each rule reads the rounds so far, and says how much each stage wants labels."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.bills import bills
from alma_lightning.policy.calibration import self_calibrated
from alma_lightning.policy.listed_search import onward_prices, plain_policy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.predictors.base import Predictor, TrainingData

Routing = Literal["payoff", "paper"]
Round = dict[str, Any]
_WINDOW = 2  # rounds; one round's saving is mostly noise
_MOST_TRAINING_ROWS = 1000
_MOST_OPEN_ROWS = 3000


class Assessment(NamedTuple):
    figures: Round
    unresolved: Tensor  # (stages, rows) the tuning rows that each stage leaves open
    epistemic: Tensor  # (stages, rows) those among them with EU >= AU


def assess(terms: Terms, prices: Prices, tuning: Backtest, as_in_use: Backtest) -> Assessment:
    """Every modality in turn, so that one round compares with the next whatever policy is chosen in the end.

    `as_in_use` has the same rows under the whole predictor, since one fold alone has no epistemic uncertainty.
    """
    stages, tuning = torch.arange(len(prices)), tuning.remembering()
    policy = plain_policy(terms, prices, tuning.classes)
    routes = tuning.routes(policy)
    end = self_calibrated(policy, routes, terms.alpha)
    on_route = (routes.modality == stages[:, None, None]).any(1)
    unresolved = on_route & ((end.stage > stages[:, None]) | ~end.answered)
    beliefs = [tuning.believe_all(stages <= stage) for stage in stages]
    epistemic = unresolved.clone()
    for stage in stages:
        rows = unresolved[stage].nonzero()[:_MOST_OPEN_ROWS, 0]
        belief = as_in_use.take(rows).believe_all(stages <= stage)
        epistemic[stage] = False
        epistemic[stage, rows] = belief.epistemic >= belief.aleatoric
    figures = {
        "bill": bills(terms, policy, routes).mean().item(),
        "accuracy": [(each.likeliest == tuning.labels).double().mean().item() for each in beliefs],
        "waste": (unresolved.double().mean(1) * onward_prices(terms, prices)).tolist(),
        "epistemic": epistemic.double().mean(1).tolist(),
    }
    return Assessment(figures, unresolved, epistemic)


def training_accuracy(predictor: Predictor, data: TrainingData) -> list[float]:
    """Each stage's, on a sample of its own training rows."""
    stages, accuracy = torch.arange(len(data.features)), []
    for stage in stages.tolist():
        rows = (data.labelled & data.present[:, predictor.needs(stage)].all(1)).nonzero()[:, 0]
        rows = rows[:: len(rows) // _MOST_TRAINING_ROWS + 1]
        guesses = Backtest.of(predictor, data.complete_rows(rows)).believe_all(stages <= stage).likeliest
        accuracy.append((guesses == data.labels[rows]).double().mean().item())
    return accuracy


def payoff(rounds: list[Round], future_cases: int) -> list[float]:
    """Go on while the latest rounds saved more on future cases than their labels cost.

    A stage's share is what its open cases cost downstream, times how fast its error has been falling.
    """
    now, before = rounds[-1], rounds[max(len(rounds) - 1 - _WINDOW, 0)]
    if len(rounds) > _WINDOW and max(before["bill"] - now["bill"], 0) * future_cases < now["spent"] - before["spent"]:
        return [0.0] * len(now["waste"])
    gains = [
        max(new - old, 0) / max(1 - old, 1e-9) for old, new in zip(before["accuracy"], now["accuracy"], strict=True)
    ]
    return [(waste + 1e-9) * (gain + 0.02) for waste, gain in zip(now["waste"], gains, strict=True)]


def apportion(count: int, wants: list[float]) -> list[int]:
    edges = (torch.tensor([0.0, *wants], dtype=torch.float64).cumsum(0) / sum(wants) * count).round()
    return edges.diff().long().tolist()
