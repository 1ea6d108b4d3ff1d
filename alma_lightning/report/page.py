"""report.html: one file, made from the metrics alone."""

from datetime import date
from importlib.metadata import version
from itertools import islice
from platform import python_version
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alma_lightning.errors import plain
from alma_lightning.judging.metrics import Metrics, Stage
from alma_lightning.report import words
from alma_lightning.report.drawing import BLUE, GREY, ORANGE, RED, embedded, fill, styled

_MOST_STAGES_DRAWN = 8


def render(metrics: Metrics, config: str) -> str:
    stages = metrics.stages[:_MOST_STAGES_DRAWN] if metrics.test.rows else []
    learnt = len(metrics.rounds) > 1 and metrics.forecast.validation_rows
    with styled():
        figures = {
            "frontier": embedded(_frontier(metrics)) if metrics.forecast.frontier else None,
            "reliability": embedded(_reliability(metrics)) if stages else None,
            "scatters": [(stage.name, embedded(_scatter(stage))) for stage in stages if not metrics.charts],
            "curves": [embedded(draw(metrics)) for draw in (_accuracy_curves, _bill_curve) if learnt],
        }
    versions = {name: version(name) for name in ("alma-lightning", "torch", "lightning")} | {"Python": python_version()}
    return fill("report.html", m=metrics, config=config, versions=versions, **figures)


def render_protocol(metrics: Metrics, purpose: str) -> str:
    return fill("protocol.html", m=metrics, purpose=purpose, version=version("alma-lightning"), today=date.today())


def _axes(x: str, y: str, size: tuple[float, float] = (3.8, 2.9)) -> tuple[Figure, Any]:
    figure = Figure(size)
    width, height = size  # fixed margins: an automatic layout would draw everything twice
    axes = figure.add_axes((0.8 / width, 0.48 / height, 1 - 0.98 / width, 1 - 0.75 / height), xlabel=x, ylabel=y)
    axes.locator_params(nbins=5)
    return figure, axes


def _frontier(metrics: Metrics) -> Figure:
    figure, axes = _axes("Cases whose set misses the class", "Cost a case")
    points, test = metrics.forecast.frontier, metrics.test
    errors, costs = ([point[name] for point in points] for name in ("error", "mean_cost"))
    axes.plot(errors, costs, color=BLUE, label="validation")
    if test.rows:
        axes.plot(1 - test.coverage, test.mean_cost, "*", color=RED, markersize=13, label="this run's test")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, handletextpad=0.2, columnspacing=0.5)
    return figure


def _reliability(metrics: Metrics) -> Figure:
    figure, axes = _axes("Probability given", "Share that came true")
    bins = (metrics.calibration or {})["bins"]
    given, right = (np.array([each[name] for each in bins]) for name in ("probability", "right"))
    low, high = np.array([each["interval"] for each in bins]).T
    axes.axline((1, 1), slope=1, color=GREY, linestyle=":", marker="")
    axes.errorbar(given, right, np.abs([right - low, high - right]), color=BLUE, marker="o", linestyle="")
    axes.set(xlim=(min(given.min() - 0.05, 0.5), 1.02), ylim=(0, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return figure


def _scatter(stage: Stage) -> Figure:
    figure, axes = _axes("Aleatoric (AU)", "Epistemic (EU)", (3.2, 2.7))
    aleatoric, epistemic, right = map(np.array, stage.scatter)
    for chosen, mark, colour, label in ((right == 1, ".", BLUE, "right"), (right == 0, "x", ORANGE, "wrong")):
        axes.plot(aleatoric[chosen], epistemic[chosen], mark, color=colour, alpha=0.75, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linestyle=":", marker="")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, handletextpad=0, columnspacing=0.5)
    return figure


def _accuracy_curves(metrics: Metrics) -> Figure:
    figure, axes = _axes("Labels", "Validation accuracy")
    rounds, stages = metrics.rounds, dict(islice(words.advised_stages(metrics).items(), _MOST_STAGES_DRAWN))
    lines = []
    for stage in stages:  # a round in which the stage followed other purchases is left out
        alike = [each for each in rounds if each["subsets"][stage] == rounds[-1]["subsets"][stage]]
        lines += axes.plot([each["labels"] for each in alike], [each["accuracy"][stage] for each in alike])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(lines, [plain(metrics.stages[stage].name)[:20] for stage in stages], ncols=2, fontsize=8)
    return figure


def _bill_curve(metrics: Metrics) -> Figure:
    figure, axes = _axes("Labels", "Bill a case, with abstentions")
    axes.plot(*zip(*((each["labels"], each["bill"]) for each in metrics.rounds), strict=True))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return figure
