"""What it costs to stop at a node, for each of several prices of an error."""

from typing import NamedTuple, Self

import numpy as np

from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import Prices


class Stakes(NamedTuple):
    weights: np.ndarray  # (classes,) how much an error on each counts
    abstaining: float
    min_probability: list[float]  # for each class

    @classmethod
    def of(cls, guarantee: Guarantee, prices: Prices) -> Self:
        terms = guarantee.terms
        weights = np.ones(len(terms.classes)) if guarantee.weights is None else guarantee.weights.numpy()
        return cls(weights, guarantee.price_of_abstaining(prices.full), guarantee.least_probabilities)

    def risk(self, shares: np.ndarray) -> float:
        """The weighted chance that the best answer is wrong. It is infinite where no answer may be given."""
        weighted = shares * self.weights
        allowed = shares[weighted.argmax()] >= self.min_probability[weighted.argmax()]
        return max(weighted.sum() - weighted.max(), 1e-9) if allowed else np.inf

    def ending(self, shares: np.ndarray, error_prices: np.ndarray, measured: bool) -> np.ndarray:
        """(prices,) The least of answering and referring. A case on which nothing was `measured` is referred."""
        return np.minimum(error_prices * (self.risk(shares) if measured else np.inf), self.abstaining)
