"""report.html: one file, made from the metrics alone."""

import shlex
from datetime import date
from importlib.metadata import version
from itertools import islice
from platform import python_version
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from alma_lightning.errors import plain
from alma_lightning.judging.metrics import Metrics
from alma_lightning.report import verdict, words
from alma_lightning.report.drawing import BLUE, GREY, ORANGE, PALETTE, RED, embedded, styled
from alma_lightning.report.templates import fill

_MOST_STAGES_DRAWN = 8


def render(metrics: Metrics, config: str) -> str:
    tested, learnt = metrics.test.rows, len(metrics.rounds) > 1 and metrics.forecast.validation_rows
    ends = {(point["error"], point["mean_cost"], point["answered"]) for point in metrics.forecast.frontier}
    with styled():
        figures = {
            "comparison": metrics.savings and embedded(_comparison(metrics)),
            "frontier": len(ends) > 1 and embedded(_frontier(metrics)),
            "reliability": tested and embedded(_reliability(metrics)),
            "uncertainty": tested and not metrics.charts and embedded(_uncertainty(metrics)),
            "curves": [embedded(draw(metrics)) for draw in (_accuracy_curves, _cost_curve) if learnt],
        }
    versions = {name: version(name) for name in ("alma-lightning", "torch", "lightning")} | {"Python": python_version()}
    return fill("report.html", m=metrics, config=config, versions=versions, **figures)


def render_protocol(metrics: Metrics, purpose: str) -> str:
    checkpoint = shlex.quote(metrics.checkpoint or "alma.ckpt")
    command = f"alma predict --ckpt_path {checkpoint} --input cases.csv --output decisions.csv"
    written = {"version": version("alma-lightning"), "today": date.today()}
    return fill("protocol.html", m=metrics, purpose=purpose, command=command, **written)


def _axes(x: str, y: str, legend_lines: int = 0) -> tuple[Figure, Any]:
    """With fixed margins, in inches: an automatic layout would draw everything twice."""
    width, bottom = 3.8, 0.48 + 0.19 * legend_lines
    figure = Figure((width, height := bottom + 2.42))
    axes = figure.add_axes((0.8 / width, bottom / height, 2.82 / width, 2.15 / height), xlabel=x, ylabel=y)
    axes.locator_params(nbins=5)
    return figure, axes


def _comparison(metrics: Metrics) -> Figure:
    assert metrics.savings
    cascade, baselines = metrics.savings.cascade, verdict.shown(metrics.savings, words.everything(metrics))
    figure, axes = _axes("Cases with a wrong answer", "Cost of tests a case", legend_lines=len(baselines) + 1)
    styles = [{"marker": "*", "markersize": 15, "color": BLUE}]
    styles += [
        {"marker": mark, "color": colour, "fillstyle": "none"}
        for mark, colour in zip("osD^vPX", PALETTE[1:], strict=True)
    ]
    for (name, plan), style in zip([("ALMA", cascade), *baselines], styles, strict=False):
        label, style = (
            f"{name}, {words.share(1 - plan.answered)} referred",
            {"markersize": 8, "markeredgewidth": 1.6} | style,
        )
        axes.plot(plan.wrong, plan.mean_cost, linestyle="", clip_on=False, label=label, **style)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlim=(0, max(axes.get_xlim()[1], 0.01)), ylim=(0, 1.05 * axes.get_ylim()[1]))
    figure.legend(loc="lower left", borderaxespad=0, handletextpad=0.2)
    return figure


def _frontier(metrics: Metrics) -> Figure:
    figure, axes = _axes("Cases whose set misses the class", "Cost a case")
    points, test = metrics.forecast.frontier, metrics.test
    errors, costs = ([point[name] for point in points] for name in ("error", "mean_cost"))
    axes.plot(errors, costs, color=BLUE, label="tuning rows")
    if test.rows:
        axes.plot(1 - test.coverage, test.mean_cost, "*", color=RED, markersize=13, label="test rows")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, handletextpad=0.2, columnspacing=0.5)
    return figure


def _reliability(metrics: Metrics) -> Figure:
    figure, axes = _axes("Probability given", "Share that came true")
    bins = (metrics.calibration or {})["bins"]
    given, right = (np.array([point[name] for point in bins]) for name in ("probability", "right"))
    low, high = np.array([point["interval"] for point in bins]).T
    axes.axline((1, 1), slope=1, color=GREY, linestyle=":", marker="")
    axes.errorbar(given, right, np.abs([right - low, high - right]), color=BLUE, marker="o", linestyle="")
    axes.set(xlim=(min(given.min() - 0.05, 0.5), 1.02), ylim=(0, 1.03))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    return figure


def _uncertainty(metrics: Metrics) -> Figure:
    figure, axes = _axes("Aleatoric (AU)", "Epistemic (EU)")
    aleatoric, epistemic, right = map(np.array, metrics.scatter)
    for chosen, mark, colour, label in ((right == 1, ".", BLUE, "right"), (right == 0, "x", ORANGE, "wrong")):
        axes.plot(aleatoric[chosen], epistemic[chosen], mark, color=colour, alpha=0.75, label=label)
    axes.axline((0, 0), slope=1, color=GREY, linestyle=":", marker="")
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, handletextpad=0, columnspacing=0.5)
    return figure


def _accuracy_curves(metrics: Metrics) -> Figure:
    figure, axes = _axes("Labels", "Accuracy on tuning rows")
    rounds, stages = metrics.rounds, dict(islice(words.advised_stages(metrics).items(), _MOST_STAGES_DRAWN))
    lines = []
    for stage in stages:  # a round in which the stage followed other purchases is left out
        alike = [round_ for round_ in rounds if round_["subsets"][stage] == rounds[-1]["subsets"][stage]]
        lines += axes.plot([round_["labels"] for round_ in alike], [round_["accuracy"][stage] for round_ in alike])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.legend(lines, [plain(metrics.stages[stage].name)[:20] for stage in stages], ncols=2, fontsize=8)
    return figure


def _cost_curve(metrics: Metrics) -> Figure:
    figure, axes = _axes("Labels", "Cost a case, with referrals")
    axes.plot(*zip(*((round_["labels"], round_["bill"]) for round_ in metrics.rounds), strict=True))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    return figure
