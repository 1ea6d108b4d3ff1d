"""What the cascade saves on test rows, against what a lab might do instead under the same promise."""

from typing import Any

import torch
from torch import Tensor

from alma_lightning.inference.calibrating import backtests, thresholds_of
from alma_lightning.inference.intervals import mean_interval
from alma_lightning.inference.model import FittedModel
from alma_lightning.policy.adaptive_search import rival_panels
from alma_lightning.policy.backtest import Backtest, Outcome, outcome
from alma_lightning.policy.terms import Terms

_MOST_TEST_ROWS = 20_000


def savings(model: FittedModel, test: Backtest, end: Outcome) -> dict[str, Any] | None:
    """Tuning rows choose the best panel, and calibration rows set each rival's thresholds. None without those."""
    if not (model.held_out and len(model.held_out.tuning.labels) > 1) or model.terms.guarantee == "stage":
        return None
    tuning, calibration, strata = backtests(model, model.held_out, model.layout.strata)
    terms = model.terms.aimed(model.classes, len(calibration.groups.unique()) // len(strata or [None]))
    test = test.first(_MOST_TEST_ROWS)
    ours, abstaining = end.take(torch.arange(len(test))), terms.price_of_abstaining(model.prices.full)
    if terms.guarantee == "none" and not terms.abstention_cost:  # only a novel case goes without an answer
        abstaining = terms.error_prices.mean().item()

    def totals(own: Outcome) -> Tensor:
        return own.cost + abstaining * ~own.answered + _error_costs(terms, own, test.labels)

    def figures(own: Outcome) -> dict[str, Any]:
        shares = {
            "mean_cost": own.cost,
            "answered": own.answered,
            "wrong": own.answered & ~own.covered,
            "total": totals(own),
        }
        return {name: values.double().mean().item() for name, values in shares.items()}

    rivals = {}
    for name, policy in rival_panels(terms, model.prices, tuning).items():
        assert policy.panel is not None
        theirs = outcome(test.routes(policy), thresholds_of(policy, terms, tuning, calibration, strata))
        saved = totals(theirs) - totals(ours)
        rivals[name] = figures(theirs) | {"saved": saved.mean().item(), "interval": mean_interval(saved, test.groups)}
        rivals[name]["modalities"] = [model.names[modality] for modality in policy.panel.nonzero()[:, 0]]
    return {"cascade": figures(ours), "rivals": rivals, "abstention_cost": abstaining}


def _error_costs(terms: Terms, end: Outcome, labels: Tensor) -> Tensor | float:
    return terms.error_prices[labels] * (end.answered & ~end.covered) if terms.error_costs else 0.0
