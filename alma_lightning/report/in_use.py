"""A replay of a lab's history, for the terminal and in_use.html."""

import math
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from alma_lightning.errors import plain, quote
from alma_lightning.inference.model import FittedModel
from alma_lightning.report import audits
from alma_lightning.report.drawing import BLUE, GREY, ORANGE, embedded, styled
from alma_lightning.report.templates import fill
from alma_lightning.report.words import money, share

RUNS = {"in_use": "With audits", "left_alone": "Left alone"}
_MEANS = ["wrong", "answered", "audited", "labelled", "cost", "tests"]
_MOST_PERIODS, _FEWEST_CASES_A_PERIOD = 25, 100
_FEW = 10  # cases of a class, which say little of it
_CHARTS = {"wrong": "Cases with a wrong answer", "labelled": "Cases that a person labels", "cost": "Cost a case"}


def figures(runs: dict[str, pd.DataFrame], times: pd.Series, every: int) -> dict[str, Any]:
    """The content of in_use.json. Each run has a row for each case, and `times` has the cases' cells of `--by`."""
    size = every * math.ceil(max(len(times) / _MOST_PERIODS, _FEWEST_CASES_A_PERIOD) / every)
    periods = np.minimum(np.arange(len(times)) // size, max(round(len(times) / size) - 1, 0))
    spans = times.groupby(periods).agg(["first", "last", "size"]).rename(columns={"size": "cases"})
    found: dict[str, Any] = {"cases": len(times), "every": every, "periods": spans.to_dict("records")}
    for name, cases in runs.items():
        found[name] = cases[_MEANS].mean().to_dict()
        found[name]["periods"] = cases[_MEANS].groupby(periods).mean().to_dict("list")
        found[name]["classes"] = cases.groupby("label").wrong.agg(cases="size", wrong="mean").to_dict("index")
    return found


def findings(found: dict[str, Any]) -> dict[str, str]:
    fitted = f"It was fitted on the first {found['fitted']:,} cases by {quote(found['by'])}"
    said = {"Replay": f"{fitted}, and decided the next {found['cases']:,}, with an update every {found['every']:,}."}
    for name, title in RUNS.items():
        run = found[name]
        worst, of_worst = max(run["classes"].items(), key=lambda pair: pair[1]["wrong"] / (1 + _FEW / pair[1]["cases"]))
        wrong = f"{share(run['wrong'])} of the cases got a wrong answer: {share(max(run['periods']['wrong']))}"
        wrong += f" in the worst period, and {share(of_worst['wrong'])} of {quote(worst)}."
        labelled = f"{share(run['answered'])} were answered, and a person labelled {share(run['labelled'])}."
        said[title] = f"{wrong} {labelled} A case cost {money(run['cost'])}."
    full = "Referrals and audits are measured in full"
    return said | {"Costs": f"{full}, and a label costs {money(found['label_cost'])} (`controller.label_cost`)."}


def summarise(found: dict[str, Any]) -> str:
    return "\n".join(f"{title:<13}{plain(said)}" for title, said in findings(found).items())


def render(found: dict[str, Any], model: FittedModel) -> str:
    alpha = max(map(model.terms.alpha_of, model.classes))
    with styled():
        charts = {title: embedded(_chart(found, name, alpha)) for name, title in _CHARTS.items()}
    guarantee = audits.guarantee(
        model.calibrated.guarantee, [modality.name for modality in model.modalities if modality.settles]
    )
    return fill(
        "in_use.html", f=found, said=findings(found), charts=charts, runs=RUNS, guarantee=guarantee, today=date.today()
    )


def _chart(found: dict[str, Any], name: str, alpha: float) -> Figure:
    figure = Figure((3.9, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Cases since the fit", title=_CHARTS[name])
    ends = np.cumsum([0, *(period["cases"] for period in found["periods"])])
    for (run, title), colour, line in zip(RUNS.items(), (BLUE, ORANGE), ("-", "--"), strict=True):
        axes.stairs(
            found[run]["periods"][name], ends, baseline=None, color=colour, linestyle=line, linewidth=1.6, label=title
        )
    if name == "wrong":
        axes.axhline(alpha, color=GREY, linestyle=":", marker="", label="alpha")
    if name != "cost":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=3, columnspacing=1)
    return figure
