"""What a lab's analyst would build: the best fixed panel, and the best reflex rule."""

import torch
from torch import Tensor

from alma_lightning.guarantees import Guarantee
from alma_lightning.planning.candidates import Candidate, Trials, cheapest
from alma_lightning.planning.panels import candidate_panels
from alma_lightning.policy import FixedPolicy, Prices, ReflexPolicy

_SECOND_PANELS, _FIRST_PANELS = 2, 5  # that are tried
_SETTLED = 0.5  # of the doubt, by the second panel. The guarantee's tuning corrects this guess


def tried_panels(trials: Trials, guarantee: Guarantee, prices: Prices, order: Tensor) -> list[Candidate]:
    """The best first. One whose price alone passes the best cost is not tried."""
    abstaining, tried = guarantee.price_of_abstaining(prices.full), list[Candidate]()
    for panel in candidate_panels(prices, order):
        if not tried or prices.total(trials.rows.within_reach(panel)).mean() < cheapest(tried).bill:
            tried.append(trials.walked(FixedPolicy(prices, order, panel, abstaining), guarantee))
    return sorted(tried, key=lambda candidate: candidate.bill)


def best_reflex_rules(trials: Trials, guarantee: Guarantee, panels: list[Candidate]) -> list[Candidate]:
    """The best one, if there are two panels to make it of. The first is among the best of those within the second."""
    best, tried = panels[0].policy, list[Candidate]()
    prices, ranked = best.prices, torch.stack([candidate.policy.panel for candidate in panels])
    largest = candidate_panels(prices, best.order)[-1:]
    for second in torch.cat([ranked[:_SECOND_PANELS], largest]).unique(dim=0):
        within = ranked[(ranked <= second).all(1) & (ranked != second).any(1)]
        is_tried = torch.arange(len(within)) < _FIRST_PANELS - 1
        is_tried[prices.total(within).argsort(stable=True)[:1]] = True
        for first in within[is_tried]:
            added = prices.total(torch.stack([first, second])).diff().item() + prices.negligible
            rule = ReflexPolicy(prices, best.order, second, best.abstaining, first=first, reflexing=added / _SETTLED)
            tried = [cheapest([*tried, trials.walked(rule, guarantee)])]
    return tried
