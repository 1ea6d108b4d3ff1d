"""Labels or a modality? Each rule reads the rounds so far, and says how much each stage wants labels."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.listed_search import onward_prices, plain_policy
from alma_lightning.policy import Cohort, prefixes, walk
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData

Routing = Literal["payoff", "paper"]
Round = dict[str, Any]
_WINDOW = 2  # rounds; one round's saving is mostly noise
_MOST_TRAINING_ROWS = 1000
_MOST_OPEN_ROWS = 3000


class Assessment(NamedTuple):
    figures: Round
    unresolved: Tensor  # (stages, rows) the tuning rows that each stage leaves open
    epistemic: Tensor  # (stages, rows) those among them with EU >= AU


def assess(model: FittedModel, rows: CompleteRows) -> Assessment:
    """The rows buy every modality in turn, so that one round compares with the next whatever policy is chosen."""
    guarantee, prices, subsets = guarantee_for(model.terms), model.prices, prefixes(len(model.names))
    tuning = Cohort.of(model.predictor, rows, tuning=True).remembering()
    as_in_use = Cohort.of(model.predictor, rows)  # one fold alone has no epistemic uncertainty
    routes = walk(tuning, plain_policy(guarantee, prices, tuning.classes), guarantee)
    end = guarantee.rehearse(routes, model.terms.alpha)
    answered_later = end.stage > torch.arange(len(subsets))[:, None]
    unresolved = routes.bought.T & (answered_later | ~end.answered)
    epistemic = torch.zeros_like(unresolved)
    for stage, subset in enumerate(subsets):
        open_rows = unresolved[stage].nonzero()[:_MOST_OPEN_ROWS, 0]
        belief = as_in_use.take(open_rows).believe_all(subset)
        epistemic[stage, open_rows] = belief.epistemic >= belief.aleatoric
    figures = {
        "bill": guarantee.bills(routes).mean().item(),
        "accuracy": list(map(tuning.accuracy, subsets)),
        "waste": (unresolved.double().mean(1) * onward_prices(guarantee, prices)).tolist(),
        "epistemic": epistemic.double().mean(1).tolist(),
    }
    return Assessment(figures, unresolved, epistemic)


def training_accuracy(predictor: Predictor, data: TrainingData) -> list[float]:
    """Measure each stage on a sample of its own training rows."""
    accuracy = []
    for subset in prefixes(len(data.features)):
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
    accuracies = zip(before["accuracy"], now["accuracy"], strict=True)
    gains = [max(new - old, 0) / max(1 - old, 1e-9) for old, new in accuracies]
    return [(waste + 1e-9) * (gain + 0.02) for waste, gain in zip(now["waste"], gains, strict=True)]


def apportion(count: int, wants: list[float]) -> list[int]:
    edges = (torch.tensor([0.0, *wants], dtype=torch.float64).cumsum(0) / sum(wants) * count).round()
    return edges.diff().long().tolist()
