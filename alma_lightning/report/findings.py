"""What a run says of its ranks, of novel cases and of its later cases, in plain words."""

from alma_lightning.conformal.monitoring import too_many
from alma_lightning.errors import plain
from alma_lightning.judging.metrics import Check, Metrics, Monitor, Table
from alma_lightning.planning.new_taxa import USUAL_ALPHA_NEW
from alma_lightning.policy import AUTO
from alma_lightning.report.words import misses, money, share


def ranks(table: Table) -> str:
    listed = (f"{plain(rank['name'])} {share(rank['answered'])} ({rank['wrong']:,} wrong)" for rank in table)
    return f"{', '.join(listed)}."


def new_taxa(metrics: Metrics) -> str:
    """The guarantee of `alpha_new`, and its price."""
    if not ((forecast := metrics.forecast.new_taxa) and (expected := metrics.forecast.expected)):
        needs = "That needs three taxa among the tuning rows, a measurement of the specimen, and a guarantee."
        is_expected = metrics.terms.alpha_new == AUTO and metrics.terms.taxonomy
        return f"Nothing bounds how often a new taxon gets a known name. {needs}" if is_expected else ""
    bound = f"On average over new taxa, at most {share(forecast['alpha_new'])} of their specimens get a known name."
    words = [f"{bound} {forecast['left_out']:,} taxa were left out to calibrate that"]
    is_raised = metrics.terms.alpha_new == AUTO and forecast["alpha_new"] > USUAL_ALPHA_NEW
    words[0] += f", which are too few for the usual {share(USUAL_ALPHA_NEW)}." if is_raised else "."
    costs, answered = ([forecast["without"][name], expected[name]] for name in ("mean_cost", "answered"))
    (cost_before, cost), (answered_before, now_answered) = map(money, costs), map(share, answered)
    if (cost_before, answered_before) != (cost, now_answered):
        price = f"the cost from {cost_before} to {cost} a case, and the share answered from {answered_before}"
        words.append(f"It takes {price} to {now_answered}. Setting alpha_new to null lifts it.")
    if forecast["has_learnt_them"]:
        words.append("An encoder has learnt from those taxa, so the bound is approximate. A frozen one mends that.")
    return " ".join(words)


def novelty(metrics: Metrics) -> str:
    words = []
    if metrics.forecast.new_taxa and metrics.test.rows:
        words.append(f"{share(metrics.test.novel)} of the test cases were set aside as novel.")
    elif metrics.terms.novelty and metrics.test.rows:
        novel, allowed = share(metrics.test.novel), share(metrics.terms.novelty)
        words.append(f"{novel} of the test cases were set aside as novel; {allowed} may be, on average.")
    if metrics.unseen:
        words.append(
            "Of {rows:,} cases of classes that it never saw, {novel:,} were flagged, {misnamed:,} were taken for a "
            "known class, and {coarser:,} got a coarser taxon ({coarser_wrong:,} wrong).".format(**metrics.unseen)
        )
    return " ".join(words)


def monitoring(monitor: Monitor) -> list[str]:
    counts = f"{monitor.cases:,} later case{'s' * (monitor.cases != 1)}: {monitor.known:,} with a known outcome, "
    counts += f"{monitor.unfinished:,} unfinished, {monitor.failed:,} with a failed measurement."
    counts = f"{counts} {misses(monitor.classes)}".strip()
    if not monitor.tests:
        return [counts, "This model guarantees nothing, so there is nothing to check."]
    if not monitor.known:
        return [counts, "Without outcomes, the guarantee cannot be checked. Fill in the labels."]
    alarming = [test for test in monitor.tests if test.alarm]
    doubtful = [test for test in monitor.tests if not test.holds]
    figures = "; ".join(map(_checked, (alarming or doubtful or monitor.tests)[:5]))
    failure = "errors cost more than they did" if monitor.tests[0].price else "the guarantee has failed"
    if alarming and not any(test.promised for test in alarming):
        remedy = (
            "The guarantee is an average that allows that. Fit again with `guarantee: balanced`, or label more of them."
        )
        return [counts, f"ALARM: a class is mostly missed. {figures}. {remedy}"]
    if alarming:
        return [counts, f"ALARM: {failure}. {figures}. Fit again on recent cases."]
    if doubtful:
        remedy = "but the unfinished cases could hide more. Finish them, and test again."
        if any(too_many(test.missed, test.cases, test.tolerated) for test in doubtful):
            remedy = "which is many, though not yet an alarm. Look into those cases."
        return [counts, f"It is unknown whether {failure}: {figures}, {remedy}"]
    if monitor.status == "unknown":
        figures = "; ".join(map(_checked, sorted(monitor.tests, key=lambda test: test.cases)[:5]))
        return [counts, f"It is unknown whether {failure}: {figures}, which is too few cases to detect a failure."]
    is_above = any(test.missed > test.tolerated * test.cases for test in monitor.tests[:5])
    return [counts, f"There is no sign that {failure}: {figures}.{' Chance can explain that.' * is_above}"]


def _checked(test: Check) -> str:
    if not test.price:
        return f"{test.missed:,.0f} of {test.cases:,} {test.name} were missed, where {test.tolerated:.1%} is tolerated"
    cost, tolerated = money(test.price * test.missed / test.cases), money(test.price * test.tolerated)
    return f"{test.cases:,} cases lost {cost} each to wrong answers, where {tolerated} is tolerated"
