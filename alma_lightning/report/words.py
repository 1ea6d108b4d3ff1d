"""A run in plain words, for the terminal and the report."""

import math
from collections.abc import Iterator
from typing import Any

from alma_lightning.conformal.scores import rows_needed
from alma_lightning.errors import plain, quote, some
from alma_lightning.judging.metrics import Interval, Metrics, Savings, Stage, Table, Totals
from alma_lightning.planning.panels import MOST_MODALITIES_FOR_ALL_PANELS

_MOST_CLASSES_NAMED = 4
_MOST_MISSES_NAMED = 12
_MOST_REQUESTS_NAMED = 7
_FAR_WORSE = 2  # times alpha
_BY_CHANCE = 0.01
_ROUNDING = 0.0005  # of a share, as it is printed
_POLICIES = {
    "learnt": "Each case's next modality is chosen for it. On the tuning rows, that beat {tried}.",
    "panel": "Every case buys {names}: choosing case by case was not clearly cheaper.",
    "listed": "Cases buy in the listed order until they are sure: choosing case by case was not clearly cheaper.",
    "batches": "Cases buy {names} in turn, several at a time: choosing case by case was not clearly cheaper.",
    "reflex": "A reflex rule: every case buys {names}, and those in doubt a second panel. Nothing was clearly cheaper.",
    "branches": "Every case buys {names}, whose result says in which order to buy the rest.",
    "order": "Cases buy {names} in turn until they are sure: choosing case by case was not clearly cheaper.",
}
_ANOTHER_POLICY = "Cases buy by {kind}, which was the cheapest on the tuning rows."
_PREDICTORS = {
    "linear": "A linear model is used, since the estimator was not clearly better.",
    "estimator": "The estimator predicts.",
    "blend": "A blend of the estimator and a linear model beat each alone.",
    "trees": "Boosted trees are blended in, since they clearly lowered the loss.",
}


def share(value: float | None) -> str:
    return "–" if value is None or math.isnan(value) else f"{value:.1%}"  # noqa: RUF001


def span(interval: Interval) -> str:
    return " to ".join(map(share, interval))


def money(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"


def guarantee(metrics: Metrics) -> str:
    words = metrics.guarantee.statement()
    if metrics.terms.depth:
        words += f" A set holds whole taxa of the rank {quote(metrics.terms.rank)}, and one of those is an answer."
    if metrics.cross and metrics.guarantee.promises:
        words += " That is measured, not proven: the rows that set the thresholds also trained the model."
    if metrics.within_orders and metrics.guarantee.promises:
        words += " It holds while tests are ordered as they were."
    if metrics.strata_column:
        words += f" That holds within each value of {quote(metrics.strata_column)}."
    if metrics.terms.mean_cost:
        words += f" It is what a mean cost of {money(metrics.terms.mean_cost)} buys."
    return words


def evidence(metrics: Metrics) -> str:
    """Say what the test rows show of the guarantee."""
    test, guarantee = metrics.test, metrics.guarantee
    if guarantee.about_answers:
        if not test.answered:
            return "No test case was answered."
        seen = f"{share(test.error_among_answered)} of the test answers were wrong"
        seen += f" (95% interval {span(test.error_interval)})."
    elif guarantee.by_class:
        tested = sorted((part for part in metrics.parts if part.rows), key=lambda part: part.coverage)
        if not tested:
            return "No test case is of a class that has a guarantee."
        seen = f"It held for {', '.join(map(_held_in_class, tested[:_MOST_CLASSES_NAMED]))}"
        rest = len(tested) - _MOST_CLASSES_NAMED
        seen += f", and for no fewer in the other {rest:,}." if rest > 0 else "."
    else:
        seen = f"It held for {share(test.coverage)} of {test.rows:,} test cases"
        if test.groups < test.rows:
            seen += f", with each of their {test.groups:,} groups counted once"
        seen += f" (95% interval {span(test.coverage_interval)})."
    if not guarantee.promises or metrics.monitor:  # the monitor's test allows for being repeated
        return seen
    return f"{seen} {judgement(metrics.excess_errors, metrics.falls_short)}"


def worst_first(classes: Table) -> Table:
    """By their `missed` among their `rows`, of which a few say little."""
    return sorted(
        (counts for counts in classes if counts["rows"]), key=lambda counts: -counts["missed"] / (counts["rows"] + 3)
    )


def misses(classes: Table) -> str:
    tested = worst_first(classes)
    named = [counts for counts in tested if counts["missed"] or len(tested) <= _MOST_CLASSES_NAMED][:_MOST_MISSES_NAMED]
    rest = tested[len(named) :]
    listed = [f"{counts['missed']:,} of {counts['rows']:,} {quote(counts['name'])}" for counts in named]
    if rest:
        missed, rows = (sum(counts[name] for counts in rest) for name in ("missed", "rows"))
        listed.append(f"{missed:,} of {rows:,} in {len(rest):,}{' other' * bool(named)} class{'es' * (len(rest) > 1)}")
    return f"The final set missed {', '.join(listed)}." if listed else ""


def test_misses(metrics: Metrics) -> str:
    return misses(list(map(vars, metrics.classes)))


def fates(metrics: Metrics, most: int) -> Table:
    """Each class's test `rows`, as `right`, `referred` and `missed`. The worst come first, and the rest make one."""
    counts, table = ("rows", "right", "referred", "missed"), [*map(_fate, worst_first([*map(vars, metrics.classes)]))]
    if metrics.test.rows > sum(fate["rows"] for fate in table[: most + 1]):
        whole, table = _fate(vars(metrics.test)), table[:most]
        table.append({"name": "All others"} | {key: whole[key] - sum(fate[key] for fate in table) for key in counts})
    return table


def _fate(totals: dict[str, Any]) -> dict[str, Any]:
    right = round(totals["answered"] * totals["rows"]) - totals["wrong"]
    return totals | {"right": right, "referred": totals["rows"] - totals["missed"] - right}


def outcomes(metrics: Metrics) -> str:
    """The guarantee counts a referral as not missed, and a lab must not take that for cleared or found."""
    tested = [_fate(vars(totals)) for totals in metrics.classes if totals.rows]
    if len(tested) > _MOST_CLASSES_NAMED or not any(fate["referred"] for fate in tested):
        return ""
    split = "of {rows:,} {quoted}, {right:,} got that answer and {referred:,} a referral"
    said = "; ".join(split.format(quoted=quote(fate["name"]), **fate) for fate in tested)
    return f"Not missed does not mean cleared or found: {said}."


def answers(metrics: Metrics) -> str:
    test, classes = metrics.test, metrics.class_count
    said = (
        f"{round(test.answered * test.rows):,} of {test.rows:,} test cases got an answer, {test.wrong:,} a wrong one."
    )
    if test.unanswered_set_size > 0 and classes > 2:
        said += f" The rest end with {test.unanswered_set_size:.1f} of {classes:,} classes on average."
    return said


def bought_stages(metrics: Metrics) -> list[Stage]:
    """Those that a held-out case asked for, as they come. Without any, all."""
    turn = {name: place for place, name in enumerate(metrics.first_bought)}
    bought = [stage for stage in metrics.stages if stage.name in metrics.planned or not metrics.planned]
    return sorted(bought, key=lambda stage: (turn.get(stage.name, len(turn)), -stage.reached))


def judgement(excess_errors: dict[str, float], falls_short: bool, short_fits: str = "") -> str:
    """Figures that are too few to speak against the guarantee do not speak for it."""
    singly = f" Single fits fell short in {short_fits}." * bool(short_fits)
    if falls_short:
        return f"That falls short, by more than chance.{singly}"
    if max(excess_errors.values(), default=0) > _ROUNDING:
        return f"That is worse than guaranteed{f'.{singly}' if singly else ', but chance could explain it.'}"
    return f"That is in line with the guarantee.{singly}"


def _held_in_class(part: Totals) -> str:
    return f"{share(part.coverage)} of {part.rows:,} cases of {part.name} ({span(part.coverage_interval)})"


def everything(metrics: Metrics) -> str:
    return "all that was ordered" if metrics.within_orders else "buying everything"


def best_panel(savings: Savings) -> str:
    """The one name of the baseline that the verdict is against."""
    return "today's panel" if savings.ranked()[0].kind == "current" else "the best fixed panel"


def cost(metrics: Metrics) -> str:
    spent, full = metrics.test.mean_cost, metrics.test.full_cost
    words = f"{money(spent)} a case, against {money(full)} for {everything(metrics)} ({spent / (full or 1):.0%})."
    if metrics.terms.error_costs and (savings := metrics.savings):
        cascade, panel = savings.cascade.total, savings.ranked()[0].total
        words += f" With the price of errors it is {money(cascade)}, and {money(panel)} for {best_panel(savings)}."
    return words


def requests(metrics: Metrics) -> str:
    """How often the test cases asked for measurements."""
    counts = dict(enumerate(metrics.requests[:_MOST_REQUESTS_NAMED]))
    needs = [f"{share(of_cases)} made {count or 'none'}" for count, of_cases in counts.items() if of_cases]
    if rest := sum(metrics.requests[_MOST_REQUESTS_NAMED:]):
        needs.append(f"{share(rest)} made more")
    limit = f" The limit is {metrics.terms.max_requests}." if metrics.terms.max_requests else ""
    return f"Of the test cases, {', '.join(needs)}.{limit}"


def moves(step: dict[str, Any]) -> str:
    """The classes that one modality's results moved most, as `explain` has them."""
    probabilities, change = step["probabilities"], step["change"]
    if not change:
        return "; ".join(f"{quote(name)} {share(probability)}" for name, probability in list(probabilities.items())[:2])
    moved = sorted((name for name in list(change)[:2] if name in probabilities), key=change.get, reverse=True)
    shifts = [(name, share(max(probabilities[name] - change[name], 0)), share(probabilities[name])) for name in moved]
    return "; ".join(f"{quote(name)} from {old} to {new}" for name, old, new in shifts if old != new) or "Nothing"


def cautions(metrics: Metrics) -> Iterator[str]:
    guarantee, forecast = metrics.guarantee, metrics.forecast
    yield from dict.fromkeys([*metrics.caveats, *metrics.notes])
    yield from metrics.monitor.warnings if metrics.monitor else []
    if not guarantee.calibrates:
        return
    yield from _poor_steps(metrics)
    yield from _neglected_classes(metrics)
    yield from guarantee.cautions(forecast.class_groups, forecast.class_groups != forecast.calibration_rows)
    for subgroup in metrics.subgroups:
        whose = f"cases of {subgroup['part']}" if subgroup["part"] else "cases"
        found = (
            f"Where {quote(subgroup['column'])} {subgroup['where']}, "
            f"{subgroup['missed']:,} of {subgroup['rows']:,} held-out {whose}"
        )
        yield f"{found} were missed. The guarantee is an average over subgroups. `strata` keeps it within each."
    loosest = max([metrics.terms.alpha, *(metrics.terms.class_alphas or {}).values()])
    if loosest > 0.5 and not metrics.terms.mean_cost:
        yield f"Alpha is the share that may be missed. If {loosest:g} is a sensitivity, set alpha to {1 - loosest:g}."
    groups = forecast.calibration_groups
    if groups < min(rows_needed(metrics.terms.alpha), sum(forecast.calibration_rows.values())):
        yield f"The calibration rows come from only {groups} groups. The guarantee may not hold for other groups."
    answered = metrics.test.answered if metrics.test.rows else (forecast.expected or {}).get("answered")
    if answered == 0 and guarantee.if_nothing_is_answered:
        yield guarantee.if_nothing_is_answered


def labelling(metrics: Metrics) -> str:
    first, last = metrics.rounds[0], metrics.rounds[-1]
    if last["round"] == 0 and "no rounds" in metrics.stopped:
        return f"Trained on the {last['labels']:,} labels at hand."
    # The rounds of 1.2 did not count these.
    tally = {"at_hand": first["labels"], "bought": last["labels"] - first["labels"], "asked": last["round"]} | last
    bought = (
        f"{tally['bought']:,} bought for {money(tally['spent'])} in {tally['asked']} round{'s' * (tally['asked'] != 1)}"
    )
    return f"{tally['at_hand']:,} at hand and {bought}. Rounds ended because {metrics.stopped}."


def columns(metrics: Metrics) -> str:
    """Say how each column was read."""
    by_type: dict[str, list[str]] = {}
    for name, words in metrics.columns.items():
        by_type.setdefault(words, []).append(name)
    # The usual type is only counted, so that an unexpected one stands out.
    listed = {words: some(names, 3 if words == "numbers" else 12) for words, names in by_type.items()}
    return " ".join(f"{plain(words[0].upper() + words[1:])}: {names}." for words, names in listed.items())


def choice(metrics: Metrics) -> str:
    """Say which of the adaptive order's candidates won, or how large a flowchart is."""
    if metrics.charts:
        questions = max(chart["questions"] for chart in metrics.charts)
        return f"A flowchart of {questions} question{'s' * (questions != 1)}, which the protocol draws."
    chosen, modalities = metrics.chosen, len(metrics.stages)
    panels = "every fixed panel, " if modalities <= MOST_MODALITIES_FOR_ALL_PANELS else "some fixed panels, "
    orders = "one order in batches" if metrics.terms.max_requests else "a reflex rule and forward selection"
    tried = orders if metrics.terms.mean_cost else f"{panels}{'and ' * bool(metrics.terms.max_requests)}{orders}"
    policy = _POLICIES.get(chosen["policy"], _ANOTHER_POLICY).format(
        names=some(chosen["modalities"], 8), tried=tried, kind=chosen["policy"]
    )
    return f"{policy if modalities > 1 else 'There is one modality to buy.'} {_PREDICTORS[chosen['predictor']]}"


def advised_stages(metrics: Metrics) -> dict[int, str]:
    """The stages that the plan reaches, each with what most cases have bought there."""
    now = metrics.rounds[-1]
    if "accuracy" not in now:
        return {stage: figures.name for stage, figures in enumerate(metrics.stages)}
    reached = [stage for stage, cases in enumerate(now["reached"]) if cases]
    reached.sort(key=lambda stage: (len(now["subsets"][stage]), -now["reached"][stage]))
    return {stage: _joined(now["subsets"][stage], metrics.stages[stage].name) for stage in reached}


def _joined(subset: list[str], last: str) -> str:
    earlier = [name for name in subset if name != last]
    return " + ".join([*earlier, last]) if len(earlier) < 4 else f"{len(earlier)} others + {last}"


def advice(metrics: Metrics, stage: int) -> str:
    """Labels or a measurement? The learning curve says; without one, the gap to the training rows is a hint."""
    if not metrics.forecast.validation_rows:
        return "Without tuning rows there is no telling."
    now = metrics.rounds[-1]
    before = next(round_ for round_ in metrics.rounds[-3:] if round_["subsets"][stage] == now["subsets"][stage])
    accuracy, trained = now["accuracy"][stage], now["training_accuracy"][stage]
    if accuracy >= 1 - metrics.terms.alpha / 2:
        return f"Neither: it is already {share(accuracy)} right on tuning rows."
    if now["labels"] > before["labels"]:
        gain = accuracy - before["accuracy"][stage]
        curve = f"the last {now['labels'] - before['labels']:,} labels moved its accuracy by {100 * gain:+.1f} points"
        return f"More labels: {curve}." if gain > (1 - accuracy) / 10 else f"A better measurement: {curve}."
    remedy = "more labels" if 1 - trained < (1 - accuracy) / 2 else "a better measurement"
    return f"Probably {remedy}: it is {share(trained)} right on its training rows and {share(accuracy)} on new ones."


def _poor_steps(metrics: Metrics) -> Iterator[str]:
    """A guarantee about all cases can spend its whole error on the answers of one step."""
    from scipy.special import bdtrc  # slow to import, and predicting does without

    terms = metrics.terms
    far_worse = min(_FAR_WORSE * max(map(terms.alpha_of, terms.classes)), 1)
    for stage in metrics.stages if metrics.test.rows else []:
        answers = round(stage.answered * metrics.test.rows)
        if stage.wrong and bdtrc(stage.wrong - 1, answers, far_worse) < _BY_CHANCE:
            found = f"Of {answers:,} answers given after {quote(stage.name)}, {stage.wrong:,} were wrong"
            least = max(0.9, 1 - (1 - metrics.guarantee.least_probability) / 2)
            remedy = f"To stop such guesses, set `min_probability: {least:g}`."
            yield f"{found} ({stage.wrong / answers:.0%}). The guarantee is an average over all steps. {remedy}"


def _neglected_classes(metrics: Metrics) -> Iterator[str]:
    if poor := metrics.neglected:
        listed = ", ".join(f"{quote(totals.name)} {share(totals.coverage)}" for totals in poor[:5])
        remedy = "Label more of them." if metrics.guarantee.by_class else "Use `guarantee: balanced` to protect them."
        yield f"Some classes are badly covered: {listed}. {remedy}"
