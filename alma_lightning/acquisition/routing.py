"""Labels or a modality? Each rule reads the rounds so far, and says how much each stage wants labels."""

from typing import Any, Literal

import torch
from torch import Tensor

from alma_lightning.acquisition.calibration import Sample, rehearse
from alma_lightning.acquisition.economy import bills, onward_costs
from alma_lightning.acquisition.policy import Policy, Terms, walk

Routing = Literal["payoff", "paper"]
Round = dict[str, Any]
_WINDOW = 2  # rounds; one round's saving is mostly noise


def assess(terms: Terms, costs: Tensor, classes: int, validation: Sample) -> tuple[Round, Tensor, Tensor]:
    """A round's figures, the validation rows that each stage leaves open, and those among them with EU >= AU."""
    journey = walk(Policy.plain(terms.guarantee, costs, classes), len(validation.labels), validation.believe)
    policy = Policy.plain(terms.guarantee, costs, classes, terms.max_cost)
    routes = validation.routes(policy)
    end = rehearse(policy, routes, terms.alpha)
    unresolved = routes.visited & ((end.stage > torch.arange(len(costs))[:, None]) | ~end.answered)  # (stages, rows)
    epistemic = unresolved & (journey.epistemic >= journey.aleatoric)
    figures = {
        "bill": bills(terms, policy, routes).mean().item(),
        "accuracy": (journey.probabilities.argmax(2) == validation.labels).double().mean(1).tolist(),
        "waste": (unresolved.double().mean(1) * onward_costs(terms, costs)).tolist(),
        "epistemic": epistemic.double().mean(1).tolist(),
    }
    return figures, unresolved, epistemic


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
