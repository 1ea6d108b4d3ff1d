"""The fixed panels that are worth trying."""

from itertools import product

import torch
from torch import Tensor

from alma_lightning.policy import Prices

MOST_MODALITIES_FOR_ALL_PANELS = 7
PANEL_SIZES = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 25, 32, 40, 50, 70, 100, 140, 200)


def candidate_panels(prices: Prices, order: Tensor) -> Tensor:
    """(panels, modalities), cheapest first: all that can be bought or, among many modalities, starts of the order."""
    if len(prices) <= MOST_MODALITIES_FOR_ALL_PANELS:
        panels = torch.tensor(list(product([False, True], repeat=len(prices))))
    else:
        sizes = [size for size in PANEL_SIZES if size < len(prices)] + [len(prices), int(prices.given.sum())]
        alone = torch.eye(len(prices), dtype=torch.bool) | prices.given
        cheapest = prices.marginal(prices.given[None])[0].where(prices.can_buy(alone), torch.inf).argmin()
        panels = torch.cat([order.argsort() < torch.tensor(sizes)[:, None], alone[cheapest, None]])
    panels = panels[prices.can_buy(panels)]
    return panels[prices.total(panels).argsort(stable=True)]
