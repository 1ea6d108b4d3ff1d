"""Among the choices, the tree with the lowest cost within a number of questions: a knapsack at each node."""

from functools import reduce
from typing import Any

import numpy as np
import torch

from alma_lightning.conformal.routes import NOTHING
from alma_lightning.planning.flowchart.choices import Choice, Node
from alma_lightning.planning.flowchart.stakes import Stakes
from alma_lightning.predictors.flowchart import WAS_ORDERED, Tree

_WORTH_OF_A_QUESTION = 1  # in wrong answers, which it must save on the training rows


def cheapest_trees(root: Node, stakes: Stakes, error_prices: np.ndarray, most_questions: int) -> list[Tree]:
    """One for each price of an error."""
    knapsack = _Knapsack(stakes, error_prices, most_questions)
    return [knapsack.tree(root, place) for place in range(len(error_prices))]


class _Knapsack:
    """Costs are arrays (prices, questions + 1): the least that a node's rows cost with at most so many questions."""

    def __init__(self, stakes: Stakes, error_prices: np.ndarray, most_questions: int) -> None:
        self._stakes, self._error_prices, self._most = stakes, error_prices, most_questions
        self._asking = _WORTH_OF_A_QUESTION * stakes.weights.min() * error_prices[:, None]
        self._known: dict[int, np.ndarray] = {}

    def tree(self, root: Node, price: int) -> Tree:
        nodes: list[list[Any]] = []

        def add(shares: np.ndarray, size: float, *question: Any) -> int:
            nodes.append([*(question or (NOTHING, 0, 0.0, False)), [0, 0], shares.tolist(), float(size)])
            return len(nodes) - 1

        def grow(node: Node, questions: int) -> int:
            if not (choice := self._best_choice(node, price, questions)):
                return add(node.shares, node.size)
            split, (no, yes, unordered) = choice.split, choice.below
            allowances = self._shared(list(filter(None, choice.below)), price, questions - 1)
            top = len(nodes)
            if unordered:
                add(node.shares, node.size, split.modality, WAS_ORDERED, 0.0, False)
            if no and yes:
                size = no.size + yes.size
                shares = (split.counts[:2].sum(0).clip(0) + node.shares) / (size + 1) if unordered else node.shares
                ordered = add(shares, size, *split[:4])
                nodes[ordered][4] = [grow(no, allowances[0]), grow(yes, allowances[1])]
            elif yes:
                ordered = grow(yes, allowances[0])
            if unordered:
                nodes[top][4] = [grow(unordered, allowances[-1]), ordered]
            return top

        grow(root, self._most)
        types = torch.long, torch.long, torch.float32, torch.bool, torch.long, torch.float64, torch.float64
        return Tree(
            *(torch.tensor(part, dtype=dtype) for part, dtype in zip(zip(*nodes, strict=True), types, strict=True))
        )

    def _bills(self, node: Node) -> np.ndarray:
        if id(node) not in self._known:
            bills = node.size * self._stakes.ending(node.shares, self._error_prices, bool(node.bought))[:, None]
            for choice in node.choices:
                asking = np.hstack([bills[:, :1], self._bills_of(choice)])
                width = max(bills.shape[1], asking.shape[1])
                bills = np.minimum(_widened(bills, width), _widened(asking, width))
            self._known[id(node)] = bills
        return self._known[id(node)]

    def _bills_of(self, choice: Choice) -> np.ndarray:
        """By the questions below it."""
        return choice.price + self._asking + self._together(list(filter(None, choice.below)))

    def _together(self, nodes: list[Node]) -> np.ndarray:
        return reduce(self._least_sums, map(self._bills, nodes))

    def _least_sums(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        short, long = (first, second) if first.shape[1] < second.shape[1] else (second, first)
        if short.shape[1] == 1:
            return (short + long)[:, : self._most]
        sums = np.full((len(short), short.shape[1] + long.shape[1] - 1), np.inf)
        for spent in range(short.shape[1]):
            window = sums[:, spent : spent + long.shape[1]]
            np.minimum(window, short[:, [spent]] + long, out=window)
        return sums[:, : self._most]

    def _best_choice(self, node: Node, price: int, questions: int) -> Choice | None:
        bills = [_within(self._bills_of(choice), price, questions - 1) for choice in node.choices if questions]
        worthwhile = bills and min(bills) < self._bills(node)[price, 0]
        return node.choices[int(np.argmin(bills))] if worthwhile else None

    def _shared(self, nodes: list[Node], price: int, questions: int) -> list[int]:
        """How many of these questions each node gets."""
        if len(nodes) == 1:
            return [questions]
        first, rest = self._bills(nodes[0]), self._together(nodes[1:])
        allowance = min(
            range(questions + 1), key=lambda n: _within(first, price, n) + _within(rest, price, questions - n)
        )
        return [allowance, *self._shared(nodes[1:], price, questions - allowance)]


def _within(bills: np.ndarray, price: int, questions: int) -> float:
    return bills[price, min(questions, bills.shape[1] - 1)]


def _widened(bills: np.ndarray, width: int) -> np.ndarray:
    """More questions than a node can use change nothing."""
    return bills if bills.shape[1] == width else bills[:, np.arange(width).clip(max=bills.shape[1] - 1)]
