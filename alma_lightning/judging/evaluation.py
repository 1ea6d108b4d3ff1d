"""How a calibrated cascade does on labelled rows whose walks finish."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from alma_lightning.beliefs import MOST_CLASSES_IN_FULL, set_sizes
from alma_lightning.conformal.routes import NOTHING, Routes
from alma_lightning.conformal.scores import group_weights
from alma_lightning.guarantees import Part
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.output import NamedOutcome
from alma_lightning.judging.charts import drawn_charts
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.judging.intervals import interval, mean, weighted_mean
from alma_lightning.judging.metrics import Metrics, Stage, Table, Totals
from alma_lightning.policy import Cohort, prefixes

_SCATTER_ROWS = 400
_MOST_CLASSES_LISTED = 200  # beyond 1,000: those with the most test rows
_MOST_ROUTES = 8
_WORTH_ROWS = 2000
_CALIBRATION_EDGES = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.01)


def evaluate(model: FittedModel, test: Cohort, routes: Routes, end: NamedOutcome, present: Tensor) -> Metrics:
    """`present` (rows, modalities) says which modalities each row has."""
    metrics = untested_metrics(model)
    if not len(test):
        metrics.charts = drawn_charts(model, None)
        return metrics
    tested = _Test(model, test, routes, end, present)
    metrics.charts = drawn_charts(model, (test, routes, end))
    metrics.test = tested.totals("", slice(None))
    metrics.test.full_cost = model.prices.full if test.available is None else mean(model.prices.total(test.available))
    metrics.stages = list(map(tested.stage, range(len(model.names))))
    metrics.classes = list(map(tested.of_class, tested.listed_classes))
    if metrics.guarantee.by_class:
        metrics.parts = list(map(tested.of_part, metrics.guarantee.stated_parts()))
    metrics.confused, metrics.routes = tested.confused(), tested.commonest_routes()
    metrics.requests = (routes.requests.bincount().double() / len(test)).tolist()
    metrics.calibration, metrics.scatter = tested.calibration(), tested.scatter()
    if tested.at_hand.all() and not metrics.charts:  # a chart asks nothing of a modality alone
        _add_worth(metrics.stages, test.first(_WORTH_ROWS))
    if strata := model.calibrated.strata:
        metrics.strata = [tested.totals(name, routes.strata == place) for place, name in enumerate(strata)]
    if model.taxonomy:
        metrics.ranks = tested.ranks(model.taxonomy.ranks, model.taxonomy.lineage)
    if model.expects_new_classes:
        metrics.test.novel = mean(end.novel)
    return metrics


def validation_figures(model: FittedModel, rows: Cohort) -> dict[str, float]:
    """The loss and the accuracy are with every modality bought."""
    belief = rows.believe_all(torch.ones(len(model.names), dtype=torch.bool))
    _, end = model.decider().walk(rows, None)
    return {
        "val_loss": -mean(belief.probability_of(rows.labels).clamp_min(1e-9).log()),
        "val_accuracy": mean(belief.likeliest == rows.labels),
        "val_coverage": mean(end.covered),
        "val_answered": mean(end.answered),
        "val_mean_cost": mean(end.cost),
    }


def scalars(metrics: dict[str, Any]) -> dict[str, float]:
    """The figures of metrics.json that a logger can take."""
    if not metrics["test"]["rows"]:
        return {}
    parts = {"test": metrics["test"]}
    parts |= {f"stage/{stage['name']}": stage for stage in metrics["stages"]}
    parts |= {f"class/{totals['name']}": totals for totals in metrics["classes"]}
    figures = {f"{prefix}/{name}": value for prefix, part in parts.items() for name, value in part.items()}
    return {name: float(value) for name, value in figures.items() if isinstance(value, int | float)}


class _Test:
    """The test rows, once they have taken the walk that `decide` takes."""

    def __init__(self, model: FittedModel, rows: Cohort, routes: Routes, end: NamedOutcome, present: Tensor) -> None:
        self.model, self.rows, self.routes, self.end = model, rows, routes, end
        needed = rows.within_reach(torch.ones(len(model.names), dtype=torch.bool))
        self.at_hand = present | ~needed  # (rows, modalities)
        self.listed_classes = list(range(rows.classes))
        if rows.classes > MOST_CLASSES_IN_FULL:
            tested, counts = rows.labels.unique(return_counts=True)
            self.listed_classes = tested[_commonest(counts, _MOST_CLASSES_LISTED)].tolist()

    def totals(self, name: str, rows: Tensor | slice) -> Totals:
        """What is guaranteed is about a random row of a new group, so there each group counts once."""
        end, groups = self.end.take(rows), self.rows.groups[rows]
        wrong, weights = ~end.covered[end.answered], group_weights(groups)
        return Totals(
            name=name,
            rows=len(groups),
            groups=len(groups.unique()),
            missed=int((~end.covered).sum()),
            coverage=weighted_mean(end.covered, weights),
            coverage_interval=interval(end.covered, groups, weights),
            answered=mean(end.answered),
            wrong=int(wrong.sum()),
            error_among_answered=weighted_mean(wrong, weights[end.answered]) if len(wrong) else 0.0,
            error_interval=interval(wrong, groups[end.answered], weights[end.answered]),
            mean_cost=mean(end.cost),
            unanswered_set_size=mean(set_sizes(end.sets, self.rows.classes)[~end.answered]),
        )

    def of_part(self, part: Part) -> Totals:
        return replace(
            self.totals(part.name, torch.isin(self.rows.labels, torch.tensor(part.classes))), alpha=part.alpha
        )

    def of_class(self, label: int) -> Totals:
        """Sensitivity and the like are shares of the answered cases, and `found` is a share of all.

        Under `rank` an answer is a taxon, so the former are those of the class's taxon.
        """
        has = is_of_class = self.rows.labels == label
        taxon, kin = label, self.model.terms.kin
        if kin is not None:
            taxon, has = int(kin[label]), kin[self.rows.labels] == kin[label]
        called, totals = self.end.taxon == taxon, self.totals(self.model.classes[label], is_of_class)
        shares = {"sensitivity": (called, has), "specificity": (~called, ~has)}
        shares |= {"ppv": (has, called), "npv": (~has, ~called)}
        for name, (hits, among) in shares.items():
            rows = among & self.end.answered
            totals.diagnostics[name] = mean(hits[rows])
            totals.diagnostics[f"{name}_interval"] = interval(hits[rows], self.rows.groups[rows])
        found = (called & self.end.answered)[is_of_class]
        totals.diagnostics |= {"found": mean(found), "found_interval": interval(found, self.rows.groups[is_of_class])}
        return totals

    def stage(self, stage: int) -> Stage:
        model, prefix = self.model, prefixes(len(self.model.names))[stage]
        having = self.rows.take(self.at_hand[:, prefix].all(1).nonzero()[:, 0])
        belief = having.believe_all(prefix)
        right = belief.likeliest == having.labels
        hits = having.labels[right].bincount(minlength=having.classes).tolist()
        rows = having.labels.bincount(minlength=having.classes).tolist()
        return Stage(
            name=model.names[stage],
            cost=model.modalities[stage].cost,
            accuracy=mean(right),
            reached=mean(self.routes.bought[:, stage]),
            answered=mean(self.end.answered & (self.end.stage == stage)),
            wrong=int((self.end.wrong & (self.end.stage == stage)).sum()),
            recall={model.classes[k]: hits[k] / rows[k] if rows[k] else None for k in self.listed_classes},
        )

    def commonest_routes(self) -> Table:
        routes, which, counts = self.routes.purchases.unique(dim=0, return_inverse=True, return_counts=True)
        table = []
        for number in _commonest(counts, _MOST_ROUTES):
            end = self.end.take(which == number)
            names = [self.model.names[modality] for modality in routes[number] if modality != NOTHING]
            share = mean(which == number)
            table.append({"modalities": names, "share": share, "cost": mean(end.cost), "answered": mean(end.answered)})
        return table

    def calibration(self) -> dict[str, Any]:
        """Does a case's likeliest class, where it stops, come true as often as its probability says?"""
        belief = self.routes.beliefs_at(self.end)
        probability, right = belief.probabilities.amax(1), belief.likeliest == self.rows.labels
        bins = torch.bucketize(probability, torch.tensor(_CALIBRATION_EDGES).double(), right=True)
        points = []
        for in_bin in (bins == number for number in bins.unique()):
            point = {"rows": int(in_bin.sum()), "probability": mean(probability[in_bin]), "right": mean(right[in_bin])}
            points.append(point | {"interval": interval(right[in_bin], self.rows.groups[in_bin])})
        error = binary_calibration_error(probability.clamp(0, 1), right.long(), n_bins=10)
        return {"bins": points, "error": error.item()}

    def scatter(self) -> list[list[float]]:
        belief = self.routes.beliefs_at(self.end)
        parts = belief.aleatoric, belief.epistemic, belief.likeliest == self.rows.labels
        return [[float(f"{value:.3g}") for value in part[:_SCATTER_ROWS].tolist()] for part in parts]

    def ranks(self, names: list[str], lineage: Tensor) -> Table:
        right = self.end.taxon[:, None] == lineage[self.rows.labels]  # (rows, ranks)
        given = self.end.rank[:, None] == torch.arange(len(names))
        parts = zip(names, given.T, (given & ~right).T, strict=True)
        return [{"name": name, "answered": mean(at_rank), "wrong": int(wrong.sum())} for name, at_rank, wrong in parts]

    def confused(self) -> Table:
        classes = self.model.classes
        pairs, counts = (self.rows.labels * len(classes) + self.end.taxon)[self.end.wrong].unique(return_counts=True)
        named = [(*divmod(int(pairs[place]), len(classes)), int(counts[place])) for place in _commonest(counts, 10)]
        answers = self.model.taxonomy.names[self.model.terms.depth] if self.model.taxonomy else classes
        return [{"class": classes[truth], "answer": answers[answer], "rows": rows} for truth, answer, rows in named]


def _commonest(counts: Tensor, most: int) -> list[int]:
    return counts.argsort(descending=True, stable=True)[:most].tolist()


def _add_worth(stages: list[Stage], sample: Cohort) -> None:
    """Measure each modality's accuracy alone, and what leaving it out of everything loses."""
    whole = sample.accuracy(torch.ones(len(stages), dtype=torch.bool))
    for stage, alone in zip(stages, torch.eye(len(stages), dtype=torch.bool), strict=True):
        lost = whole - sample.accuracy(~alone) if len(stages) > 1 else None
        stage.worth = {"alone": sample.accuracy(alone), "lost": lost}
