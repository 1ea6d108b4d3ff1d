"""A policy that picks each case's next modality by what it is expected to cost from there on.

With an error priced at L, stopping costs L times the risk. Q(state, modality) is the modality's price, plus the
expected least of stopping, abstaining and going on once it is bought. A case always heads for the lowest Q.
Where requests are limited, the items of a menu stand in place of single modalities.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import linear

from alma_lightning.policy.base import Advice, Policy, Situation
from alma_lightning.policy.digest import digest
from alma_lightning.policy.prices import Prices

_MOST_NAMED_CLASSES = 32  # with more, the state has only the highest probabilities, in falling order
_LIKELIEST = 8


@dataclass
class LearntPolicy(Policy):
    layers: list[Tensor]  # each layer's weight, then its bias
    error_price: float  # as a share of buying everything, as the network's outputs are
    abstaining: float
    weights: Tensor | None  # (classes,) how much an error on each counts
    sees_orders: bool = False  # what a case may still buy bears on the cost from there on
    menu: Tensor | None = None  # (items, modalities) the requests that it chooses among. None has each modality alone
    order: Tensor | None = None  # (modalities,) in which those of one request are read
    projections: list[Tensor] = field(default_factory=list)  # for each modality, if it follows the results themselves

    def advise(self, situation: Situation) -> Advice:
        risk = risk_of(situation.probabilities, self.weights)
        state = state_of(situation, risk, self.sees_orders, self.prices.max_requests)
        results = digest(self.projections, situation.measured, situation.bought)
        outputs = perceptron(self.layers, torch.cat([state, results], 1))
        onward = (self.prices.full or 1.0) * (outputs + log_scale(self.error_price * risk)[:, None]).exp()
        bills = prices_of_items(self.prices, self.menu, situation) + onward
        lowest, item = bills.min(1)
        request = self.request_by(situation, bills) if self.menu is None else self.menu[item]
        return Advice(request & lowest.isfinite()[:, None], lowest.clamp_max(self.abstaining).log())

    @property
    def sequence(self) -> Tensor:
        return super().sequence if self.order is None else self.order

    def describe_choice(self) -> tuple[str, list[int]]:
        return "learnt", []


def prices_of_items(prices: Prices, menu: Tensor | None, situation: Situation) -> Tensor:
    """(rows, items) Infinite for what a case may not ask for."""
    if menu is None:
        return (prices.marginal(situation.paid) + prices.negligible).masked_fill(~situation.allowed, math.inf)
    added = prices.of_requests(menu, situation.paid, situation.untried) + prices.negligible
    return added.where(situation.allowed.any(1, keepdim=True), math.inf)


def risk_of(probabilities: Tensor, weights: Tensor | None) -> Tensor:
    """(rows,) The weighted chance that the best answer is wrong."""
    if weights is None:
        return (1 - probabilities.amax(1)).clamp_min(1e-7)
    weighted = probabilities * weights
    return (weighted.sum(1) - weighted.amax(1)).clamp_min(1e-7)


def state_of(situation: Situation, risk: Tensor, sees_orders: bool, max_requests: int | None) -> Tensor:
    """(rows, width) on a scale of about 1."""
    probabilities = situation.probabilities
    if probabilities.shape[1] > _MOST_NAMED_CLASSES:
        probabilities = probabilities.topk(_LIKELIEST).values
    logs = torch.cat([probabilities, risk[:, None]], 1).clamp_min(1e-6).log()
    parts = [situation.bought, 2 * probabilities, logs / 4 + 0.5, *[situation.untried] * sees_orders]
    if max_requests:
        parts.append(2 / (max_requests - situation.requests[:, None]).clamp_min(1))
    return torch.cat(parts, 1)


def log_scale(stopping: Tensor) -> Tensor:
    """A first guess at the log of the cost from there on, which the network corrects. It is below that of stopping."""
    return (stopping / (1 + 2 * stopping)).log()


def perceptron(layers: list[Tensor], inputs: Tensor) -> Tensor:
    for place in range(0, len(layers), 2):
        inputs = linear(inputs.relu() if place else inputs, layers[place], layers[place + 1])
    return inputs.clamp(-12, 6)
