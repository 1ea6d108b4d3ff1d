"""Forward selection: the order in which modalities tell most for their price, for all cases or for each branch."""

from typing import cast

import torch
from torch import Tensor

from alma_lightning.policy import BranchingPolicy, Cohort, FixedPolicy, Prices
from alma_lightning.policy.branching import branch_of

_MOST_ROWS = 3000
_MOST_PROBABILITIES = 100_000  # rows times classes
_SCREENING_ROWS = 200
_RIVALS = 5  # that are tried on all rows
_FRESH_TURNS, _TRIED_TURNS = 12, 24  # in which all are screened anew; after which the last figures rank the rest
_ONWARD_ROWS = 600
_MOST_BRANCHES, _ROWS_A_BRANCH = 8, 150
_STANDARD_ERRORS = 4  # by which a switch must tell more beside the others than alone


def greedy_order(prices: Prices, tuning: Cohort, start: Tensor | None = None) -> Tensor:
    """(modalities,) After the `start` (modalities,), next comes the one that lowers the Brier score most for its price.

    How far a modality moves the probabilities needs no label and is far less noisy, so a few rows screen by that.
    """
    rows = tuning.first(min(_MOST_ROWS, max(_MOST_PROBABILITIES // tuning.classes, 500)))
    unlimited = prices.without_cap()
    screening, alone = rows.first(_SCREENING_ROWS), torch.eye(len(prices), dtype=torch.bool)
    bought, order = torch.zeros(1, len(prices), dtype=torch.bool), list[int]()
    loss, moved, before = _loss_of_the_prior(rows), torch.zeros(len(prices), dtype=torch.float64), None
    while (allowed := unlimited.allowed(bought, torch.zeros_like(bought))[0]).any():
        if start is not None and (allowed & start).any():
            allowed = allowed & start
        rivals, price = allowed.nonzero()[:, 0], prices.marginal(bought)[0] + prices.negligible
        if len(rivals) > _RIVALS and len(order) < _FRESH_TURNS:
            after = screening.believe_each(bought | alone[rivals]).probabilities
            moved[rivals] = (
                (after - (after.mean(1, keepdim=True) if before is None else before)).square().sum(2).mean(1)
            )
        rivals = rivals[(moved / price)[rivals].argsort(descending=True, stable=True)[:_RIVALS]]
        best = 0
        if len(order) < _TRIED_TURNS and len(order) + 1 < len(prices):
            losses = _brier_scores(rows, bought | alone[rivals]).mean(1)
            best = int(((loss - losses) / price[rivals]).argmax())
            moved[rivals], loss = (loss - losses).clamp_min(0), losses[best]
        order.append(int(rivals[best]))
        bought[0, order[-1]] = True
        if len(order) < _FRESH_TURNS and len(prices) > _RIVALS:
            before = screening.believe_all(bought[0]).probabilities
    return torch.tensor(order)


def forward_policy(prices: Prices, order: Tensor, abstaining: float, tuning: Cohort) -> FixedPolicy:
    """It looks ahead: going on costs what it takes to remove the doubt, at the best rate of any later step."""
    rows, starts = tuning.first(_ONWARD_ROWS), order.argsort() < torch.arange(1, len(prices) + 1)[:, None]
    doubt = (1 - rows.believe_each(starts).probabilities.square().sum(2)).mean(1).clamp_min(1e-9)
    spent = prices.total(starts)
    removed = (1 - doubt / doubt[:, None]).triu(1).clamp_min(1e-9)  # (from, to)
    rates = ((spent - spent[:, None]).clamp_min(prices.negligible) / removed).amin(1).clamp_max(abstaining)
    return FixedPolicy(prices, order, None, abstaining, rates.roll(1)[order.argsort()])


def branching_policies(prices: Prices, abstaining: float, tuning: Cohort) -> list[BranchingPolicy]:
    """One, if some modality tells little alone and much beside the others. No single purchase would lead to it."""
    rows, alone = tuning.first(_ONWARD_ROWS), torch.eye(len(prices), dtype=torch.bool)
    if not tuning.features or len(tuning) < 2 * _ROWS_A_BRANCH:
        return []
    lost = _brier_scores(rows, ~alone) - _brier_scores(rows, torch.ones_like(alone[:1]))  # (modalities, rows)
    synergy = lost - 2 * (_loss_of_the_prior(rows) - _brier_scores(rows, alone).mean(1, keepdim=True)).clamp_min(0)
    clearness, switch = (synergy.mean(1) / (synergy.std(1) + 1e-9) * len(rows) ** 0.5).max(0)
    if clearness < _STANDARD_ERRORS:
        return []
    centres, start = _centres(tuning.features[switch]), prices.with_prerequisites(alone[switch][None])[0]
    branch = branch_of(tuning.features[switch], centres)
    branches = [tuning.take((branch == number).nonzero()[:, 0]) for number in range(len(centres))]
    paths = [forward_policy(prices, greedy_order(prices, rows, start), abstaining, rows) for rows in branches]
    turns = torch.stack([path.order.argsort() for path in paths])
    onward = torch.stack([cast(Tensor, path.onward) for path in paths])
    return [BranchingPolicy(prices, int(switch), centres, turns, onward, abstaining)]


def _centres(features: Tensor) -> Tensor:
    from sklearn.cluster import KMeans  # slow to import

    count = min(_MOST_BRANCHES, len(features) // _ROWS_A_BRANCH, len(features.unique(dim=0)))
    clusters = KMeans(count, n_init=3, random_state=0).fit(features.double().numpy())
    centres = torch.from_numpy(clusters.cluster_centers_)
    sizes = branch_of(features, centres).bincount(minlength=count)
    return centres[sizes >= _ROWS_A_BRANCH // 5]  # a centre of a few rows would give those away


def _brier_scores(rows: Cohort, subsets: Tensor) -> Tensor:
    """(subsets, rows)"""
    belief = rows.believe_each(subsets)
    right = belief.probabilities.gather(2, belief.place_of(rows.labels)[..., None])[..., 0]
    return belief.probabilities.square().sum(2) - 2 * right + 1


def _loss_of_the_prior(rows: Cohort) -> Tensor:
    return 1 - (rows.labels.bincount().double() / len(rows)).square().sum()
