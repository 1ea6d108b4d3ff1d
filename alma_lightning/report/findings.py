"""What a run says of the cascade's worth, of its ranks, and of its later cases, in plain words."""

from alma_lightning.errors import plain, some
from alma_lightning.report.words import Metrics, money, share

RIVALS = {"everything": "Buy everything", "panel": "The best fixed panel", "cheapest": "The cheapest modality"}


def signed(amount: float) -> str:
    return "-" * (amount < -1e-9) + money(abs(amount) * (abs(amount) > 1e-9))


def saving(rival: Metrics) -> str:
    low, high = rival["interval"]
    if rival["saved"] < -1e-9:
        return f"costs {signed(-rival['saved'])} a case more (95% interval {signed(-high)} to {signed(-low)})"
    return f"saves {signed(rival['saved'])} a case (95% interval {signed(low)} to {signed(high)})"


def panel_is_as_good(metrics: Metrics) -> bool:
    return metrics["savings"]["rivals"]["panel"]["interval"][0] <= 1e-9


def headline(metrics: Metrics) -> str:
    if not metrics.get("savings"):
        return ""
    panel = metrics["savings"]["rivals"]["panel"]
    names = some(panel["modalities"], 8)
    if not panel_is_as_good(metrics):
        found = f"ALMA {saving(panel)} against the best fixed panel, which is {names}."
        if panel["answered"] > metrics["savings"]["cascade"]["answered"] - 0.01:
            return found
        price = money(metrics["savings"]["abstention_cost"])
        return (
            f"{found} That counts {price} for an open case, and the panel leaves {share(1 - panel['answered'])} open."
        )
    if metrics.get("chosen", {}).get("policy") == "panel" and metrics["chosen"]["modalities"] == panel["modalities"]:
        return f"A fixed panel is as good, so it is the plan: buy {names} for every case."
    if panel["interval"][1] < 0:
        return (
            f"On the test cases, a fixed panel is better: {names}. Against it, ALMA {saving(panel)}. "
            "To use it, fit again with its columns as the only modality."
        )
    tested = f"as far as {metrics['test']['rows']:,} test cases can tell"
    return f"A fixed panel is as good, {tested}: {names}. Against it, ALMA {saving(panel)}."


def ranks(metrics: Metrics) -> str:
    return (
        ", ".join(
            f"{plain(each['name'])} {share(each['answered'])} ({each['wrong']:,} wrong)" for each in metrics["ranks"]
        )
        + "."
    )


def novelty(metrics: Metrics) -> str:
    words = []
    if "novel" in metrics["test"]:
        allowed = share(metrics["terms"]["novelty"])
        words.append(
            f"{share(metrics['test']['novel'])} of the test cases were set aside as novel; {allowed} may be, "
            "on average."
        )
    if own := metrics.get("unseen"):
        words.append(
            f"Of {own['rows']:,} cases of classes that it never saw, {own['novel']:,} were flagged, "
            f"{own['misnamed']:,} were "
            f"taken for a known class, and {own['coarser']:,} got a coarser taxon ({own['coarser_wrong']:,} wrong)."
        )
    return " ".join(words)


def monitoring(metrics: Metrics) -> list[str]:
    own = metrics["monitor"]
    counts = f"{own['cases']:,} later cases: {own['known']:,} with a known outcome, {own['unfinished']:,} unfinished"
    lines = [f"{counts}, {own['failed']:,} with a failed measurement."]
    if not own["tests"]:
        return [*lines, "This model promises nothing, so there is nothing to check."]
    if not own["known"]:
        return [*lines, "Without outcomes, the promise cannot be checked. Fill in the labels."]
    shown = [test for test in own["tests"] if test["alarm"]] or own["tests"]
    figures = "; ".join(
        f"{test['missed']:,} of {test['cases']:,} {test['name']} were missed, "
        f"where {share(test['tolerated'])} is tolerated"
        for test in shown[:5]
    )
    if own["alarm"]:
        return [*lines, f"ALARM: the promise no longer holds. {figures}. Fit again on recent cases."]
    return [*lines, f"There is no sign that the promise has failed: {figures}."]
