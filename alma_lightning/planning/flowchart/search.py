"""The tree that suits the terms best, and the policy that follows a tree."""

import numpy as np
import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING
from alma_lightning.guarantees import Guarantee
from alma_lightning.planning.candidates import Trials
from alma_lightning.planning.flowchart.choices import explore
from alma_lightning.planning.flowchart.lessons import lessons_from
from alma_lightning.planning.flowchart.pruning import cheapest_trees
from alma_lightning.planning.flowchart.splits import Splitter
from alma_lightning.planning.flowchart.stakes import Stakes
from alma_lightning.policy import Cohort, FlowchartPolicy, Prices, walk
from alma_lightning.predictors.base import Predictor, TrainingData
from alma_lightning.predictors.flowchart import WAS_ORDERED, FlowchartPredictor, Tree

_ERROR_PRICES = np.geomspace(0.1, 100, 19)  # that trees are grown for, as shares of buying everything
_CRITICAL_PRICES = np.geomspace(1e-4, 1e8, 6000)
_MOST_ROWS_WALKED = 6000


def grow(predictor: FlowchartPredictor, guarantee: Guarantee, prices: Prices, data: TrainingData) -> None:
    """Give the predictor its tree. A guarantee implies a price of an error, which is found by trying several."""
    lessons, most_questions = lessons_from(data, predictor), predictor.settings["max_questions"]
    rows = Cohort.of(predictor, lessons.rows).first(_MOST_ROWS_WALKED)
    guarantee, budget = guarantee.for_comparing(rows.labels), guarantee.terms.mean_cost
    stakes = Stakes.of(guarantee, prices)
    splitter = Splitter(lessons, predictor, stakes.weights**0.5)
    root = explore(splitter, prices, stakes.weights, predictor.sees_orders, most_questions)
    error_prices = _ERROR_PRICES * (prices.full or 1)
    if not guarantee.calibrates:
        error_prices = guarantee.terms.error_prices.mean()[None].numpy()

    def shortcoming(tree: Tree) -> tuple[float, float]:
        predictor.plant(tree)
        tried = Trials(rows).walked(policy_for(tree, stakes, prices), guarantee)
        if not budget:
            return 0, tried.bill
        excess = max(tried.routes.spent.amax(0).mean().item() - budget, 0)
        return excess, (tried.routes.label_score[tried.routes.is_last].isfinite().sum().item())

    def questions(tree: Tree) -> str:
        return str([part.tolist() for part in (tree.modality, tree.feature, tree.cut, tree.if_empty)])

    trees = {questions(tree): tree for tree in cheapest_trees(root, stakes, error_prices, most_questions)}
    predictor.plant(min(trees.values(), key=shortcoming))


def choose_flowchart_policy(
    guarantee: Guarantee, prices: Prices, tuning: Cohort, predictor: Predictor
) -> tuple[FlowchartPolicy, Guarantee]:
    assert isinstance(predictor, FlowchartPredictor)
    guarantee = guarantee.for_comparing(tuning.labels)
    policy = policy_for(predictor.tree, Stakes.of(guarantee, prices), prices)
    return policy, guarantee.tune_sets(walk(tuning, policy, guarantee))


def policy_for(tree: Tree, stakes: Stakes, prices: Prices) -> FlowchartPolicy:
    needs, bought = torch.zeros(2, len(tree.modality), len(prices), dtype=torch.bool)
    further, asked = torch.full_like(tree.modality, NOTHING), torch.eye(len(prices), dtype=torch.bool)[tree.modality]
    wanted = prices.with_prerequisites(asked & ((tree.modality != NOTHING) & (tree.feature != WAS_ORDERED))[:, None])
    for node, path in enumerate(tree.paths()):
        unordered = [tree.modality[above] for above, yes in path if tree.feature[above] == WAS_ORDERED and not yes]
        bought[node] = prices.given | needs[[above for above, _ in path]].any(0)
        needs[node] = wanted[node] & ~bought[node]
        needs[node, torch.tensor(unordered, dtype=torch.long)] = False
        needs[node] &= prices.within_cap((bought[node] | needs[node])[None])
        further[node] = unordered[0] if unordered else NOTHING
    blocked = wanted.any(1) & ~((bought | needs) & asked).any(1)  # by a cap that is lower than at the fit
    purchases = prices.total(bought | needs) - prices.total(bought) + prices.negligible * needs.any(1)
    offsets = _offsets(tree, stakes, _CRITICAL_PRICES * (prices.full or 1), purchases, bought.any(1), blocked)
    return FlowchartPolicy(prices, list(tree), needs, offsets, further)


def _offsets(
    tree: Tree, stakes: Stakes, error_prices: np.ndarray, purchases: Tensor, measured: Tensor, blocked: Tensor
) -> Tensor:
    """Going on from a node pays above one price of an error. The offsets (nodes,) make its log the node's confidence.

    So each threshold cuts the tree where some price of an error would, and no other cut is cheaper for its errors.
    """
    bills, offsets = np.zeros((len(purchases), len(error_prices))), np.full(len(purchases), np.log(stakes.abstaining))
    for node in reversed(range(len(purchases))):
        shares, branches = tree.shares[node].numpy(), tree.branches[node].numpy()
        if tree.modality[node] == NOTHING or blocked[node]:
            bills[node] = stakes.ending(shares, error_prices, bool(measured[node]))
            continue
        sizes = tree.rows.numpy()[branches] + 1e-9
        bills[node] = purchases[node].item() + sizes @ bills[branches] / sizes.sum()
        if purchases[node] > 0 and measured[node]:
            answering = error_prices * stakes.risk(shares)
            offsets[node] = np.log(bills[node, min((answering < bills[node]).sum(), len(error_prices) - 1)])
            bills[node] = np.minimum(bills[node], answering)
    return torch.from_numpy(offsets)
