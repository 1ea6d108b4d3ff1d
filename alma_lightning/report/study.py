"""A study's figures and its page."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from alma_lightning.errors import plain
from alma_lightning.files.atomic import ANYONE, replacing, write_text
from alma_lightning.report.drawing import BLACK, BLUE, GREEN, GREY, ORANGE, RED, data_url, styled
from alma_lightning.report.templates import fill


def write_page(folder: Path, tables: dict[str, pd.DataFrame], notes: list[str], config: str) -> None:
    stages, cases = tables["stages"], tables["uncertainty"]
    methods = []
    for number, (method, of_method) in enumerate(stages.groupby("method", sort=False), 1):
        drawn: dict[str, Any] = {"accuracy": (_accuracy, of_method)}
        if len(cases) and len(kept := cases[cases.method == method]):
            drawn |= {"rejections": (_rejections, kept), "trace": (_traces, kept)}
        figures = {}
        for kind, (draw, rows) in drawn.items():
            name = re.sub(r"[^a-z0-9]+", "-", method.lower())[:40].strip("-")
            path = folder / "figures" / f"{number}-{name}-{kind}.png"
            with styled(), replacing(path, ANYONE) as draft:
                draw(rows).savefig(draft, dpi=100)
            figures[kind] = data_url(path.read_bytes(), "png")
        recall = _mean_recall(tables["recall"], method)
        methods.append({"name": method, "figures": figures, "recall": recall})
    largest = stages[stages["size"] == stages["size"].max()]
    cascades = tables["cascades"][tables["cascades"]["size"] == stages["size"].max()]
    summary = {
        "stages": list(stages.stage.unique()),
        "size": stages["size"].max(),
        "rows": largest.rows.mean(),
        "repeats": stages.repeat.nunique(),
        "counts": _nested(largest, "stage", ["right", "rows", "reliable", "rejected_eu", "rejected_au"]),
        "cascades": _nested(cascades, "guarantee", ["coverage", "answered", "mean_cost"]),
    }
    write_text(folder / "study.html", fill("study.html", methods=methods, notes=notes, config=config, **summary))


def _nested(table: pd.DataFrame, inner: str, values: list[str]) -> dict[str, Any]:
    groups = table.groupby("method", sort=False)
    return {
        method: of_method.groupby(inner, sort=False)[values].mean().to_dict("index") for method, of_method in groups
    }


def _mean_recall(recall: pd.DataFrame, method: str) -> dict[str, Any]:
    of_method = recall[recall.method == method]
    wide = of_method[of_method["size"] == of_method["size"].max()].groupby(["class", "stage"]).recall.mean().unstack()
    return wide.astype(object).where(wide.notna(), None).to_dict("index")


def _grid(rows: int, columns: int, height: float, **sharing: Any) -> tuple[Figure, np.ndarray]:
    figure = Figure((max(2.5 * columns, 5), height * rows + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **sharing)


def _accuracy(stages: pd.DataFrame) -> Figure:
    """Accuracy against training size; below, the reliable answers, each bar topped by their accuracy."""
    figure, axes = _grid(2, stages.stage.nunique(), 2, sharex=True, sharey="row")
    for (top, bottom), (stage, at_stage) in zip(axes.T, stages.groupby("stage", sort=False), strict=True):
        by_size = at_stage.assign(accuracy=at_stage.right / at_stage.rows).groupby("size")
        means, sizes = by_size.mean(numeric_only=True), [f"{size:,}" for size in by_size.groups]
        top.errorbar(sizes, means.accuracy, by_size.accuracy.sem().fillna(0), color=BLUE, marker="o")
        top.set_title(plain(stage))
        top.yaxis.set_major_formatter(PercentFormatter(1, 0))
        answers = zip(means.reliable_right, means.reliable, strict=True)
        right = [f"{hits / count:.0%}" if count else "" for hits, count in answers]
        bottom.bar_label(bottom.bar(sizes, means.reliable, color=BLUE), right, fontsize=8)
        bottom.set(xlabel="Training labels", ylim=(0, 1.12 * at_stage.rows.max()))
        bottom.tick_params("x", labelsize=7)
    axes[0, 0].set_ylabel("Accuracy")
    axes[1, 0].set_ylabel("Reliable answers")
    return figure


def _rejections(cases: pd.DataFrame) -> Figure:
    figure, axes = _grid(cases.stage.nunique(), cases["size"].nunique(), 1.7, sharex=True, sharey="row")
    for row, (stage, at_stage) in zip(axes, cases.groupby("stage", sort=False), strict=True):
        for panel, (size, at_size) in zip(row, at_stage.groupby("size"), strict=True):
            reliable, epistemic = at_size.set_size == 1, at_size.epistemic >= at_size.aleatoric
            kinds = {
                "reliable": (reliable, ".", BLACK),
                "rejected, EU": (~reliable & epistemic, "^", GREEN),
                "rejected, AU": (~reliable & ~epistemic, "x", RED),
            }
            for label, (chosen, mark, colour) in kinds.items():
                panel.plot(
                    at_size.aleatoric[chosen], at_size.epistemic[chosen], mark, color=colour, markersize=3, label=label
                )
            panel.set_title(f"{plain(stage)}, {size:,} labels", fontsize=9)
    figure.supxlabel("Aleatoric (AU)", fontsize=9)
    figure.supylabel("Epistemic (EU)", fontsize=9)
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=3, markerscale=2)
    return figure


def _path(case: pd.DataFrame) -> pd.DataFrame:
    """Algorithm 1 on the study's grid, where more labels means the next training size."""
    stages, sizes, steps = list(case.stage.unique()), sorted(case["size"].unique()), []
    grid = {(step["stage"], step["size"]): step for step in case.to_dict("records")}
    while True:
        steps.append(step := grid[stages[0], sizes[0]])
        if step["set_size"] == 1 or len(stages) == 1:
            return pd.DataFrame(steps)
        (sizes if step["epistemic"] >= step["aleatoric"] and len(sizes) > 1 else stages).pop(0)


def _traces(cases: pd.DataFrame) -> Figure:
    paths = [_path(case) for _, case in list(cases.groupby("id", sort=False))[:60]]
    paths.sort(key=lambda path: (path.set_size.iloc[-1] == 1, len(path)), reverse=True)
    shorter = next((path for path in paths if len(path) < len(paths[0])), paths[-1])
    figure = Figure((9, 2.9), layout="constrained")
    for panel, path in zip(figure.subplots(1, 2, sharey=True), (paths[0], shorter), strict=True):
        places = np.arange(len(path))
        panel.bar(places - 0.2, path.aleatoric, 0.4, color=ORANGE, label="AU")
        panel.bar(places + 0.2, path.epistemic, 0.4, color=BLUE, edgecolor=GREY, label="EU")
        names = [f"{plain(s['stage'])}\n{s['size']:,} labels\nset of {s['set_size']}" for s in path.to_dict("records")]
        panel.set_xticks(places, names, fontsize=8)
        panel.set_title(f"A case that ends at {plain(path.stage.iloc[-1])[:30]}")
    panel.legend()
    return figure
