"""What a run says of the cascade's worth, of its ranks, and of its later cases, in plain words."""

from alma_lightning.errors import plain, some
from alma_lightning.judging.metrics import Bill, Check, Metrics, Monitor, Table
from alma_lightning.report.words import money, share

RIVALS = {"everything": "Buy everything", "panel": "The best fixed panel", "cheapest": "The cheapest modality"}


def signed(amount: float) -> str:
    return "-" * (amount < -1e-9) + money(abs(amount) * (abs(amount) > 1e-9))


def saving(rival: Bill) -> str:
    low, high = rival.interval
    if rival.saved < -1e-9:
        return f"costs {signed(-rival.saved)} a case more (95% interval {signed(-high)} to {signed(-low)})"
    return f"saves {signed(rival.saved)} a case (95% interval {signed(low)} to {signed(high)})"


def headline(metrics: Metrics) -> str:
    if not metrics.savings:
        return ""
    panel = metrics.savings.rivals["panel"]
    names = some(panel.modalities, 8)
    if panel.interval[0] > 1e-9:
        found = f"ALMA {saving(panel)} against the best fixed panel, which is {names}."
        if panel.answered > metrics.savings.cascade.answered - 0.01:
            return found
        price, left_open = money(metrics.savings.abstention_cost), share(1 - panel.answered)
        return f"{found} That counts {price} for an open case, and the panel leaves {left_open} open."
    if metrics.chosen["policy"] == "panel" and metrics.chosen["modalities"] == panel.modalities:
        return f"A fixed panel is as good, so it is the plan: buy {names} for every case."
    if panel.interval[1] < 0:
        remedy = "To use it, fit again with its columns as the only modality."
        return f"On the test cases, a fixed panel is better: {names}. Against it, ALMA {saving(panel)}. {remedy}"
    tested = f"as far as {metrics.test.rows:,} test cases can tell"
    return f"A fixed panel is as good, {tested}: {names}. Against it, ALMA {saving(panel)}."


def ranks(table: Table) -> str:
    listed = (f"{plain(rank['name'])} {share(rank['answered'])} ({rank['wrong']:,} wrong)" for rank in table)
    return f"{', '.join(listed)}."


def novelty(metrics: Metrics) -> str:
    words = []
    if metrics.terms.novelty and metrics.test.rows:
        novel, allowed = share(metrics.test.novel), share(metrics.terms.novelty)
        words.append(f"{novel} of the test cases were set aside as novel; {allowed} may be, on average.")
    if metrics.unseen:
        words.append(
            "Of {rows:,} cases of classes that it never saw, {novel:,} were flagged, {misnamed:,} were taken for a "
            "known class, and {coarser:,} got a coarser taxon ({coarser_wrong:,} wrong).".format(**metrics.unseen)
        )
    return " ".join(words)


def monitoring(monitor: Monitor) -> list[str]:
    counts = f"{monitor.cases:,} later cases: {monitor.known:,} with a known outcome, {monitor.unfinished:,} unfinished"
    counts += f", {monitor.failed:,} with a failed measurement."
    if not monitor.tests:
        return [counts, "This model promises nothing, so there is nothing to check."]
    if not monitor.known:
        return [counts, "Without outcomes, the promise cannot be checked. Fill in the labels."]
    alarming = [test for test in monitor.tests if test.alarm]
    doubtful = [test for test in monitor.tests if not test.holds]
    figures = "; ".join(map(_checked, (alarming or doubtful or monitor.tests)[:5]))
    failure = "errors cost more than they did" if monitor.tests[0].price else "the promise has failed"
    if alarming:
        return [counts, f"ALARM: {failure}. {figures}. Fit again on recent cases."]
    if doubtful:
        remedy = "but the unfinished cases could hide more. Finish them, and test again."
        return [counts, f"It is unknown whether {failure}: {figures}, {remedy}"]
    if monitor.status == "unknown":
        return [counts, f"It is unknown whether {failure}: {figures}, and so few could raise no alarm."]
    return [counts, f"There is no sign that {failure}: {figures}."]


def _checked(test: Check) -> str:
    if not test.price:
        return f"{test.missed:,.0f} of {test.cases:,} {test.name} were missed, where {test.tolerated:.1%} is tolerated"
    cost, tolerated = money(test.price * test.missed / test.cases), money(test.price * test.tolerated)
    return f"{test.cases:,} cases lost {cost} each to wrong answers, where {tolerated} is tolerated"
