"""Photos, titles and attributes of real fashion products, and joint training. Defaults were tuned on seeds from 100."""

import sys
import time
from collections import defaultdict

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from alma_lightning import TableDataModule
from alma_lightning.cases import Split
from alma_lightning.policy import Cohort, prefixes
from benchmarks import data
from benchmarks.common import fit, spread, table, without_verdict
from benchmarks.estimators import KINDS
from benchmarks.modalities import Convolution
from benchmarks.panels import parts


def accuracy_with_everything(model, store):
    everything = torch.ones(len(store.encoders), dtype=torch.bool)
    return 100 * Cohort.of(model.fitted.predictor, store.complete_rows(Split.TEST)).accuracy(everything)


def bill_with_open_cases(model):
    test = model.results.test
    return test.mean_cost / test.full_cost + 2 * (1 - test.answered)


def probe(store, prices, alpha=0.05):
    """Logistic regression on each prefix: its accuracy with everything, and its calibrated cascade's cost."""
    stages = [parts(store, subset) for subset in prefixes(len(prices))]
    models = [LogisticRegression(max_iter=500).fit(*rows["learn"]) for rows in stages]
    beliefs = {
        part: np.stack([model.predict_proba(rows[part][0]) for model, rows in zip(models, stages, strict=True)])
        for part in ("calibration", "test")
    }

    def run(part, least):
        """A set holds the likeliest class, and those with at least that probability."""
        sets = (beliefs[part] >= least) | (beliefs[part] == beliefs[part].max(2, keepdims=True))
        stops, rows = sets.sum(2) == 1, np.arange(sets.shape[1])
        stage = np.where(stops.any(0), stops.argmax(0), len(sets) - 1)
        bill = prices.total(prefixes(len(prices))).numpy()[stage] / prices.full + 2 * ~stops.any(0)
        return ~sets[stage, rows, stages[0][part][1]], bill.mean()

    least = 0
    for candidate in np.unique(beliefs["calibration"]):
        missed, _ = run("calibration", candidate)
        if missed.sum() + 1 > alpha * (len(missed) + 1):
            break
        least = candidate
    missed, bill = run("test", least)
    return [100 * models[-1].score(*stages[-1]["test"]), 1 - missed.mean(), bill]


def fashion(splits=range(20)):
    found = defaultdict(list)
    for seed in splits:
        for order in ("listed", "adaptive"):
            with without_verdict():
                model, store = fit(data.fashion(), seed, order=order)
            figures = accuracy_with_everything(model, store), model.results.test.coverage, bill_with_open_cases(model)
            found[order].append(figures)
        found["linear probe"].append(probe(store, model.fitted.prices))
    for order in ("listed", "adaptive"):
        found[f"{order}, less the probe"] = np.subtract(found[order], found["linear probe"])
    rows = [[name, *map(spread, np.transpose(own), (1, 3, 3))] for name, own in found.items()]
    table("Fashion", ["method", "% right with everything", "coverage", "bill"], rows)


def spam(splits=range(20)):
    found = []
    for seed in splits:
        with without_verdict():
            model, store = fit(data.spam(), seed)
        rows = parts(store, [True] * len(store.encoders))
        boosting = HistGradientBoostingClassifier(random_state=seed).fit(*rows["learn"]).score(*rows["test"])
        found.append([accuracy_with_everything(model, store), 100 * boosting])
    ours, theirs = np.transpose(found)
    row = [spread(own, 2) for own in (ours, theirs, ours - theirs)]
    table("Spam, % right with everything", ["ALMA", "boosting", "difference"], [row])


def photo_alone(seed, **photo):
    """The accuracy on the test rows, and whether a tuned backbone was kept."""
    with without_verdict():
        model, store = fit(data.fashion(["photo"], photo=photo), seed)
    return accuracy_with_everything(model, store), model.fitted.encoders[0].fitted.get("tuned", False)


def fine_tuning(splits=range(10), **settings):
    start = time.process_time()
    frozen, _ = np.transpose([photo_alone(seed) for seed in splits])
    tuned, kept = np.transpose([photo_alone(seed, training="finetune", **settings) for seed in splits])
    row = [*(spread(own, 1) for own in (frozen, tuned, tuned - frozen)), f"{kept.sum():.0f} of {len(splits)}"]
    row.append(f"{(time.process_time() - start) / len(splits):.0f}")
    table("% right from the photo", ["frozen", "fine-tuned", "difference", "kept", "seconds"], [row])


def watch(splits=range(10)):
    with without_verdict():
        separate, joint = (
            np.array(
                [accuracy_with_everything(*fit(data.watch(Convolution), seed, alpha=0.1, joint=own)) for seed in splits]
            )
            for own in (False, True)
        )
    row = [spread(own, 1) for own in (separate, joint, joint - separate)]
    table("Watch, % right with everything", ["separate", "joint", "difference"], [row])


def left_out(splits=range(6)):
    """Split s leaves out the two classes s and s + 6. All their products stand against the test rows of the others."""
    source, found = data.fashion(), defaultdict(list)
    products = source.read_columns(
        ["id", source.label, *(name for each in source.modalities for name in each.columns)]
    ).cells
    classes = sorted(products[source.label].unique())
    for seed in splits:
        is_new = products[source.label].isin(classes[seed % 6 :: 6])
        for kind in KINDS:
            known = TableDataModule(products[~is_new], source.label, source.modalities, id="id", cache=source.cache)
            with without_verdict():
                model, store = fit(known, seed, estimator=kind())
            tested = products.id.astype(str).isin(store.cases.ids.iloc[store.cases.rows(Split.TEST).numpy()])
            epistemic = model.beliefs(products[tested | is_new]).epistemic
            area = roc_auc_score(is_new[tested | is_new], epistemic)
            found[kind.__name__].append([accuracy_with_everything(model, store), area])
    rows = [[name, *map(spread, np.transpose(own), (1, 2))] for name, own in found.items()]
    table("Fashion classes that were left out", ["estimator", "% right on the others", "AUROC of EU"], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["fashion", "spam", "fine_tuning", "watch", "left_out"]:
        globals()[part]()
