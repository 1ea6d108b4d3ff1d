"""An order of modalities learnt from validation rows."""

import warnings

import torch
from torch import Tensor

from alma_lightning.errors import require
from alma_lightning.estimators.plain import Rows
from alma_lightning.policy import Prices
from alma_lightning.predictors.base import CompleteRows

_MOST_ROWS = 5000


def cheapest_order(prices: Prices, alpha: float, train: CompleteRows, validation: CompleteRows) -> list[int]:
    """Greedy: next comes the modality that settles the most further cases for its price, under a quick linear model."""
    require(len(validation.labels), "`reorder` needs validation rows. Raise `validation`.")
    order: list[int] = []
    settled = 0.0
    bought, failed = torch.zeros(2, 1, len(prices), dtype=torch.bool)
    while left := prices.allowed(bought, failed)[0].nonzero()[:, 0].tolist():
        shares, costs = {}, prices.marginal(bought)[0].tolist()
        for modality in left:
            seen = [*order, modality]
            shares[modality] = _settled(*_joined(train, seen), *_joined(validation, seen), alpha)
        order.append(max(left, key=lambda m: max(shares[m] - settled, 1e-3) / max(costs[m], 1e-9)))
        settled, bought[0, order[-1]] = max(settled, shares[order[-1]]), True
    return order


def _joined(rows: CompleteRows, modalities: list[int]) -> Rows:
    features = torch.cat([rows.features[modality][:_MOST_ROWS] for modality in modalities], 1)
    return Rows(features, rows.labels[:_MOST_ROWS])


def _settled(train: Tensor, labels: Tensor, validation: Tensor, truth: Tensor, alpha: float) -> float:
    """The share of cases that can be answered, surest first, with at most alpha / 2 of all cases wrong."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    with warnings.catch_warnings(action="ignore"):
        model = LogisticRegression(max_iter=60).fit(train.numpy(), labels.numpy())
    confidence, likeliest = torch.from_numpy(model.predict_proba(validation.numpy())).max(1)
    wrong = (torch.from_numpy(model.classes_)[likeliest] != truth)[confidence.argsort(descending=True, stable=True)]
    return (wrong.cumsum(0) <= alpha / 2 * len(truth)).float().mean().item()
