"""The fixed panels and the fixed order that are worth trying."""

from itertools import product

import torch
from torch import Tensor

from alma_lightning.policy import Cohort, Prices

MOST_MODALITIES_FOR_ALL_PANELS = 7
PANEL_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50)
_RANKING_ROWS = 500
_RIVALS = 4  # tried again at each turn. What a modality adds seldom grows, so an old figure bounds the rest


def greedy_order(prices: Prices, tuning: Cohort) -> Tensor:
    """(modalities,) Next comes the one that lowers the Brier score most for its price."""
    sample = tuning.first(_RANKING_ROWS)
    shares = sample.labels.bincount().double() / len(sample)
    unlimited, bought = prices.without_cap(), torch.zeros(1, len(prices), dtype=torch.bool)
    loss, worth = 1 - shares.square().sum(), torch.full((len(prices),), torch.inf, dtype=torch.float64)
    order: list[int] = []
    while (allowed := unlimited.allowed(bought, torch.zeros_like(bought))[0]).any():
        ranked = worth.masked_fill(~allowed, -torch.inf).argsort(descending=True, stable=True)
        rivals = ranked[: min(max(_RIVALS, int((worth.isinf() & allowed).sum())), int(allowed.sum()))]
        subsets = (bought | torch.eye(len(prices), dtype=torch.bool)[rivals]).repeat_interleave(len(sample), 0)
        rows = torch.arange(len(sample)).repeat(len(rivals))
        belief = sample.believe(rows, subsets)
        right = belief.probability_of(sample.labels[rows])
        losses = (belief.probabilities.square().sum(1) - 2 * right + 1).view(len(rivals), -1).mean(1)
        worth[rivals] = (loss - losses) / (prices.marginal(bought)[0, rivals] + prices.negligible)
        best = int(worth[rivals].argmax())
        order.append(int(rivals[best]))
        bought[0, order[-1]], loss = True, losses[best]
    return torch.tensor(order)


def candidate_panels(prices: Prices, order: Tensor) -> Tensor:
    """(panels, modalities), cheapest first: all that can be bought or, among many modalities, starts of the order."""
    if len(prices) <= MOST_MODALITIES_FOR_ALL_PANELS:
        panels = torch.tensor(list(product([False, True], repeat=len(prices))))
    else:
        sizes = [size for size in PANEL_SIZES if size < len(prices)] + [len(prices), int(prices.given.sum())]
        alone = torch.eye(len(prices), dtype=torch.bool)[prices.costs.argmin()] | prices.given
        panels = torch.cat([order.argsort() < torch.tensor(sizes)[:, None], alone[None]])
    panels = panels[prices.can_buy(panels)]
    return panels[prices.total(panels).argsort(stable=True)]
