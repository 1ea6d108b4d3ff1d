"""The cost and the error beside every baseline, and each guarantee with skipping on. Real data, 20 splits."""

import sys
from collections import defaultdict
from itertools import combinations

import numpy as np
import torch

from alma_lightning import DeepEnsemble, Rows
from alma_lightning.cases import Split
from alma_lightning.conformal.scores import aps, threshold
from alma_lightning.guarantees import guarantee_for
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.walking import walk
from alma_lightning.training.together import fit_together
from benchmarks import data
from benchmarks.common import fit, on_test, spread, table, without_verdict

SPLITS = 20
PAPER_ALPHAS = np.geomspace(0.002, 0.06, 16)


def row(covered, answered, cost, full):
    """Coverage, share answered, wrong answers among all cases, and the cost as a share of buying everything."""
    return [float(part.double().mean()) for part in (covered, answered, answered & ~covered, cost / full)]


def one_stage(calibration, test, labels, cost, full, alpha):
    """A conformal set from a single model."""
    limit = threshold(aps(calibration)[range(len(calibration)), labels[Split.CALIBRATION]], alpha)
    sets = aps(test) <= limit
    return row(sets[range(len(sets)), labels[Split.TEST]], sets.sum(1) == 1, torch.tensor(float(cost)), full)


def best_subset(store, costs, labels, alpha):
    """The cheapest set of modalities on which the same ensemble errs by at most alpha on validation rows."""
    every = [s for size in range(1, len(costs) + 1) for s in combinations(range(len(costs)), size)]
    for subset in sorted(every, key=lambda subset: costs[list(subset)].sum()):
        joined = torch.cat([store.features[modality] for modality in subset], 1)
        part = {split: Rows(joined[store.held_out(split)], labels[split]) for split in labels}
        model = DeepEnsemble()
        model.begin(part[Split.TRAIN], part[Split.VALIDATION])
        fit_together([model])
        belief = {split: model.predict(rows.features).probabilities for split, rows in part.items()}
        if (belief[Split.VALIDATION].argmax(1) != labels[Split.VALIDATION]).double().mean() <= alpha:
            break
    return one_stage(
        belief[Split.CALIBRATION], belief[Split.TEST], labels, costs[list(subset)].sum(), costs.sum(), alpha
    )


def confidence_cascade(beliefs, labels, costs, alpha):
    """A confidence threshold for each stage, searched on validation and calibration rows. It guarantees nothing."""

    def run(limits, splits):
        confidence, guess = torch.cat([beliefs[split] for split in splits], 1).max(2)
        stage = (confidence >= limits[..., None]).byte().argmax(-2)
        return guess[stage, torch.arange(guess.shape[1])] == torch.cat([labels[s] for s in splits]), costs.cumsum(0)[
            stage
        ]

    def pick(candidates):
        candidates[:, -1] = 0
        right, cost = run(candidates, [Split.VALIDATION, Split.CALIBRATION])
        return candidates[(cost.mean(1) + 1e6 * (1 - right.double().mean(1) - alpha).clamp_min(0)).argmin()]

    grid = 1 - torch.logspace(-0.15, -4, 100, dtype=torch.float64)
    limits = pick(grid[torch.randint(100, (3000, len(costs)), generator=torch.Generator().manual_seed(0))])
    for stage in [*range(len(costs) - 1)] * 3:
        limits = pick(torch.where(torch.arange(len(costs)) == stage, grid[:, None], limits))
    right, cost = run(limits, [Split.TEST])
    return row(right, right | True, cost, costs.sum())


def one_split(source, seed, alphas, results):
    model, store = fit(source, seed)
    fitted, costs = model.fitted, model.fitted.prices.costs
    labels = {split: store.labels[store.held_out(split)] for split in list(Split)[:4]}
    plain, scoring = ListedPolicy.plain(fitted.prices, len(fitted.classes)), guarantee_for(Terms(guarantee="stage"))
    samples = {split: Cohort.of(fitted.predictor, store.complete_rows(split)) for split in list(Split)[1:4]}
    routes = {split: walk(own, plain, scoring) for split, own in samples.items()}
    beliefs = {split: own.beliefs.probabilities for split, own in routes.items()}
    calibration = routes[Split.CALIBRATION]

    def paper(alpha):
        end = routes[Split.TEST].outcome(guarantee_for(Terms(alpha, "stage")).calibrate(calibration, None))
        return row(end.covered, end.answered, end.cost, costs.sum())

    for alpha in PAPER_ALPHAS[PAPER_ALPHAS * (len(calibration.labels) + 1) >= 1]:
        results["sweep"][alpha].append(paper(float(alpha)))
    for alpha in alphas:
        own = results[alpha]
        for name, stage in {"Buy everything": -1, "First modality alone": 0}.items():
            pair = beliefs[Split.CALIBRATION][stage], beliefs[Split.TEST][stage]
            own[name].append(one_stage(*pair, labels, costs.cumsum(0)[stage], costs.sum(), alpha))
        if alpha == 0.05:
            own["Best fixed subset"].append(best_subset(store, costs, labels, alpha))
        own["Tuned confidence cascade"].append(confidence_cascade(beliefs, labels, costs, alpha))
        own["Paper's algorithm (`stage`)"].append(paper(alpha))
        variants = {"`cascade`, `economise: false`": ("cascade", False), "`cascade`": ("cascade", True)}
        if alpha == 0.05 and len(calibration.labels) > 100:
            variants |= {"`classwise`": ("classwise", True), "`answers`": ("answers", True)}
        for name, (guarantee, economise) in variants.items():
            end, truth = on_test(model, store, alpha=alpha, guarantee=guarantee, economise=economise)
            own[name].append(row(end.covered, end.answered, end.cost, costs.sum()))
            results["classes"][alpha, name].append((truth.bincount(end.covered.double()) / truth.bincount()).tolist())
        if len(costs) < 6 and alpha == alphas[-1]:  # it trains anew; mfeat's views are in order of price already
            end, _ = on_test(*fit(source, seed, alpha=alpha, reorder=True))
            own["`cascade`, `reorder: true`"].append(row(end.covered, end.answered, end.cost, costs.sum()))


def main(name):
    alphas, results = [0.05, 0.015] if name == "thyroid" else [0.05], defaultdict(lambda: defaultdict(list))
    source = getattr(data, name)()
    for seed in range(SPLITS):
        one_split(source, seed, alphas, results)
    # The paper's algorithm at the alpha that, in hindsight, gives as many wrong answers.
    sweep = np.array(sorted((np.mean(rows, 0) for rows in results["sweep"].values()), key=lambda means: means[2]))
    for alpha in alphas:
        lines = []
        for method, rows in results[alpha].items():
            means, classes = np.mean(rows, 0), results["classes"].get((alpha, method))
            paper = [np.interp(means[2], sweep[:, 2], sweep[:, column], np.nan, np.nan) for column in (3, 1)]
            beside = f"{paper[0]:.3f} ({paper[1]:.1%} answered)" if method[0] == "`" and np.isfinite(paper[0]) else ""
            worst = f"{np.nanmean(classes, 0).min():.2f}" if classes else ""
            lines.append(
                [
                    method,
                    spread(np.array(rows)[:, 0]),
                    worst,
                    f"{means[1]:.3f}",
                    f"{means[2]:.3f}",
                    spread(np.array(rows)[:, 3]),
                    beside,
                ]
            )
        header = ["method", "coverage", "worst class", "answered", "wrong", "bill", "paper's cost at as many wrong"]
        table(f"{name}, alpha = {alpha}, {SPLITS} splits (real data)", header, lines)
    if answers := results[0.05].get("`answers`"):
        over = sum(wrong > 0.05 * answered for _, answered, wrong, _ in answers)
        print(f"`answers`: the test error among answers passed 0.05 in {over} of {SPLITS} splits, test noise included.")


if __name__ == "__main__":
    for name in sys.argv[1:] or ["wine", "mfeat", "thyroid"]:
        with without_verdict():
            main(name)
