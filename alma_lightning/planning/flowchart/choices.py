"""Many trees in one: each node has several questions to choose from, and each of those has nodes below it.

The nodes with most at stake are opened first, and those below a less promising question later. Nothing here depends on
the price of an error, so one search serves every price.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import count
from typing import NamedTuple

import numpy as np
import torch

from alma_lightning.planning.flowchart.splits import Split, Splitter
from alma_lightning.policy import Prices
from alma_lightning.predictors.flowchart import WAS_ORDERED

_MOST_NODES_OPENED = 1200
_MOST_WORK = 600_000_000
_CHOICES_A_NODE, _CHOICES_AT_THE_ROOT = 6, 12
_DISCOUNT = 0.55  # of a node's turn, for each question that looked better
_DEEPEST = 8
_LEAST_AT_STAKE = 0.5  # wrong answers
_PRICE_OF_ASKING = 0.15  # as a share of a usual modality's, so that a free question does not always look best

Modalities = frozenset[int]


class Choice(NamedTuple):
    split: Split
    price: float  # for all the rows that buy
    below: list["Node | None"]  # for each side of the split that a case can take


@dataclass
class Node:
    rows: Callable[[], np.ndarray]  # found only if it is opened
    size: float  # in rows
    shares: np.ndarray  # (classes,) shrunk by one row towards those above
    bought: Modalities
    ordered: Modalities  # those that are known to be
    ruled_out: Modalities
    depth: int
    choices: list[Choice] = field(default_factory=list)


def explore(splitter: Splitter, prices: Prices, weights: np.ndarray, within_orders: bool, most_questions: int) -> Node:
    """Returns the root."""
    counts, given = splitter.counts.sum(0), frozenset(prices.given.nonzero()[:, 0].tolist())
    ordered = given if within_orders else frozenset(range(len(prices)))
    rows, shares = partial(np.arange, len(splitter.counts)), (counts + 0.5) / (counts + 0.5).sum()
    root = Node(rows, counts.sum(), shares, given, ordered, frozenset(), 0)
    opener, turns, work = _Opener(splitter, prices), count(), 0
    waiting = [(0.0, next(turns), 1.0, root)]
    for _ in range(_MOST_NODES_OPENED):
        if not waiting or work > _MOST_WORK:
            break
        *_, promise, node = heapq.heappop(waiting)
        work += opener.open(node)
        for rank, choice in enumerate(node.choices if node.depth + 1 < min(most_questions, _DEEPEST) else []):
            for below in filter(None, choice.below):
                weighted, promise_below = below.shares * weights, promise * _DISCOUNT**rank
                at_stake = below.size * (weighted.sum() - weighted.max() * bool(below.bought)) / weights.min()
                if at_stake >= _LEAST_AT_STAKE:
                    heapq.heappush(waiting, (-promise_below * at_stake**0.5, next(turns), promise_below, below))
    return root


class _Opener:
    def __init__(self, splitter: Splitter, prices: Prices) -> None:
        self._splitter, self._prices = splitter, prices
        self._purchases = cache(self._purchases_after)
        self._needs = prices.with_prerequisites(torch.eye(len(prices), dtype=torch.bool))
        self._asking = _PRICE_OF_ASKING * prices.full / len(prices) + prices.negligible

    def open(self, node: Node) -> int:
        """Give the node its choices, the most promising first. Returns the work that this took."""
        rows, ranked = node.rows(), []
        for split in self._splitter.best(rows):
            if split.feature == WAS_ORDERED:
                bought, price, possible = node.bought, 0.0, split.modality not in node.ordered
            else:
                bought, price, possible = self._purchases(node.bought, node.ruled_out)[split.modality]
            if possible:
                ranked.append((split.gain / (price + self._asking) ** 0.5, split, bought, price))
        ranked.sort(key=lambda candidate: -candidate[0])
        for _, split, bought, price in ranked[: _CHOICES_A_NODE if node.depth else _CHOICES_AT_THE_ROOT]:
            below = [self._below(node, rows, split, side, bought) for side in range(3)]
            node.choices.append(Choice(split, price * split.counts[:2].sum(), below))
        return self._splitter.work(len(rows))

    def _below(self, node: Node, rows: np.ndarray, split: Split, side: int, bought: Modalities) -> Node | None:
        if (side == 0 and split.feature == WAS_ORDERED) or (side == 2 and split.modality in node.ordered):
            return None
        counts = np.maximum(split.counts[side], 0)
        known = bought, node.ordered | {split.modality}, node.ruled_out
        if side == 2:
            known = node.bought, node.ordered, node.ruled_out | {split.modality}
        side_rows, size = partial(self._splitter.rows_of, split, side, rows), counts.sum()
        return Node(side_rows, size, (counts + node.shares) / (size + 1), *known, node.depth + 1)

    def _purchases_after(self, bought: Modalities, ruled_out: Modalities) -> list[tuple[Modalities, float, bool]]:
        """For each modality: what a case then has, what that adds to its cost, and whether it stays within the cap."""
        has, lacks = (
            torch.tensor([modality in subset for modality in range(len(self._prices))])
            for subset in (bought, ruled_out)
        )
        after = has | (self._needs & ~lacks)
        totals = self._prices.total(after)
        subsets = [frozenset(np.flatnonzero(mask).tolist()) for mask in after.numpy()]
        added = totals - self._prices.total(has[None])
        return list(zip(subsets, added.tolist(), self._prices.within_cap(after).tolist(), strict=True))
