"""A run in plain words, for the terminal and the report."""

from typing import Any

from alma_lightning.conformal.scores import rows_needed
from alma_lightning.errors import plain, quote, some
from alma_lightning.taxonomy import UNNAMED

Metrics = dict[str, Any]
_MOST_CLASSES_TO_PROTECT = 100  # among more, some test badly by chance, and few have the rows for `classwise`


def share(value: float | None) -> str:
    return "–" if value is None else f"{value:.1%}"  # noqa: RUF001


def money(value: float) -> str:
    return f"{value:,.2f}" if value >= 0.1 else f"{value:.2g}"


def percent(value: float) -> str:
    return f"{100 * value:.4g}%"


def promise(metrics: Metrics) -> str:
    terms = metrics["terms"]
    most, least = percent(terms["alpha"]), percent(1 - terms["alpha"])
    each = [f"{percent(1 - alpha)} of {quote(name)}" for name, alpha in (terms.get("class_alphas") or {}).items()]
    words = {
        "cascade": f"On average, the final set holds the true class for at least {least} of cases.",
        "classwise": (
            "On average, the final set holds the true class for at least "
            f"{', '.join(each) or f'{least} of every class'}."
        ),
        "answers": f"With {percent(1 - terms['delta'])} confidence, at most {most} of the answers are wrong.",
        "stage": f"Each stage alone covers {least}, as in the paper. This promises nothing about the cascade.",
        "none": "Nothing is promised. The plan spends least on measurements and errors together.",
    }[terms["guarantee"]]
    if column := metrics.get("strata_column"):
        words += f" That holds within each value of {quote(column)}."
    if budget := terms.get("mean_cost"):
        words += f" It is what a mean cost of {money(budget)} buys."
    return words


def alpha_of(metrics: Metrics, name: str) -> float:
    return (metrics["terms"].get("class_alphas") or {}).get(name, metrics["terms"]["alpha"])


def verdict(metrics: Metrics) -> str:
    test, (guarantee, alpha) = metrics["test"], (metrics["terms"][name] for name in ("guarantee", "alpha"))
    parts = [test, *(each for each in metrics.get("strata", []) if each["rows"])]
    if guarantee in ("answers", "none"):
        if not test["answered"]:
            return "No test case was answered."
        low, high = test["error_interval"]
        seen = f"{share(test['error_among_answered'])} of the test answers were wrong"
        short = any(each["error_interval"] and each["error_interval"][0] > alpha for each in parts)
    else:
        low, high = test["coverage_interval"]
        seen = f"It held for {share(test['coverage'])} of {test['rows']:,} test cases"
        if test["groups"] < test["rows"]:
            seen += f", with each of their {test['groups']:,} groups counted once"
        loosest = max((metrics["terms"].get("class_alphas") or {"": alpha}).values())
        short = any(each["coverage_interval"][1] < 1 - loosest for each in parts)
        short = short or (guarantee == "classwise" and bool(_badly_covered(metrics)))
    seen += f" (95% interval {share(low)} to {share(high)})."
    if guarantee in ("stage", "none") or "monitor" in metrics:  # the monitor's test allows for being repeated
        return seen
    return f"{seen} {'That falls short, by more than test noise.' if short else 'That is in line with the promise.'}"


def bill(metrics: Metrics) -> str:
    cost, full = metrics["test"]["mean_cost"], metrics["test"]["full_cost"]
    words = f"{money(cost)} a case, against {money(full)} for buying everything ({cost / (full or 1):.0%})."
    if metrics["terms"].get("error_costs") and metrics.get("savings"):
        ours, panel = metrics["savings"]["cascade"]["total"], metrics["savings"]["rivals"]["panel"]["total"]
        words += f" With the price of errors it is {money(ours)}, and {money(panel)} for the best fixed panel."
    return words


def cautions(metrics: Metrics) -> list[str]:
    terms, found = metrics["terms"], list(metrics.get("notes", []))
    found += metrics.get("monitor", {}).get("warnings", [])
    if terms["guarantee"] == "none":
        return found
    needed = rows_needed(terms["alpha"])
    if terms["guarantee"] == "classwise":
        counts = [
            each for each in metrics["class_groups"].items() if not ("ranks" in metrics and each[0].endswith(UNNAMED))
        ]
        if scarce := [
            f"{quote(name)} has {count}" for name, count in counts if count < rows_needed(alpha_of(metrics, name))
        ]:
            unit = "rows" if metrics["class_groups"] == metrics["calibration_rows"] else "groups"
            rest = f", and {len(scarce) - 10:,} more fall short" if scarce[10:] else ""
            found.append(
                f"Each class needs {'up to ' * bool(terms.get('class_alphas'))}{needed} calibration {unit}, "
                f"but {', '.join(scarce[:10])}{rest}. Such a class is in "
                "every set and blocks every other answer. Label more of it, merge it with another, or raise alpha."
            )
    elif (poor := _badly_covered(metrics)) and metrics.get("class_count", 0) <= _MOST_CLASSES_TO_PROTECT:
        listed = ", ".join(f"{quote(each['name'])} {share(each['coverage'])}" for each in poor[:5])
        found.append(f"Some classes are badly covered: {listed}. Use `guarantee: classwise` to protect each class.")
    if terms["guarantee"] != "classwise" and (
        unseen := [n for n, rows in metrics["calibration_rows"].items() if not rows and not n.endswith(UNNAMED)]
    ):
        found.append(f"No calibration row is of class {some(unseen)}, so the promise says little about such cases.")
    if metrics["calibration_groups"] < needed:
        groups = metrics["calibration_groups"]
        found.append(f"The calibration rows come from only {groups} groups. The promise may not hold for other groups.")
    answered = (metrics["test"] if metrics["test"]["rows"] else metrics["expected"] or {}).get("answered")
    if answered == 0 and terms["guarantee"] == "answers":
        found.append("No threshold could be certified. Add calibration rows, or raise alpha or delta.")
    elif answered == 0 and terms["guarantee"] == "cascade":
        found.append(
            "No case is answered: the model is too seldom sure enough. Add labels or modalities, or raise alpha."
        )
    return found


def labelling(metrics: Metrics) -> str:
    first, last = metrics["rounds"][0], metrics["rounds"][-1]
    if last["round"] == 0 and "no rounds" in metrics["stopped"]:
        return f"Trained on the {last['labels']:,} labels at hand."
    bought = f"{last['labels'] - first['labels']:,} bought for {money(last['spent'])} in {last['round']} rounds"
    return f"{first['labels']:,} at hand and {bought}. Rounds ended because {metrics['stopped']}."


def columns(metrics: Metrics) -> str:
    """How each column was read."""
    by_type: dict[str, list[str]] = {}
    for name, words in metrics["columns"].items():
        by_type.setdefault(words, []).append(name)
    # The usual type is only counted, so that an unexpected one stands out.
    listed = {words: some(names, 3 if words == "numbers" else 12) for words, names in by_type.items()}
    return " ".join(f"{plain(words[0].upper() + words[1:])}: {names}." for words, names in listed.items())


def choice(metrics: Metrics) -> str:
    """Which of the adaptive order's candidates won."""
    chosen = metrics["chosen"]
    names = some(chosen["modalities"], 8)
    policy = {
        "learnt": (
            "Each case's next modality is chosen for it, which on the tuning rows beat every fixed panel and order."
        ),
        "panel": f"Every case buys {names}: choosing case by case was not clearly cheaper.",
        "listed": "Cases buy in the listed order until they are sure: choosing case by case was not clearly cheaper.",
        "order": f"Cases buy {names} in turn until they are sure: choosing case by case was not clearly cheaper.",
    }
    predictor = {
        "linear": "A linear model predicts as well as the estimator, and is used.",
        "estimator": "The estimator predicts.",
        "blend": "A blend of the estimator and a linear model predicts best.",
    }
    return f"{policy[chosen['policy']]} {predictor[chosen['predictor']]}"


def advice(metrics: Metrics, stage: int) -> str:
    """Labels or a measurement? The learning curve says; without one, the gap to the training rows is a hint."""
    rounds = metrics["rounds"]
    if "accuracy" not in rounds[-1]:
        return "Without validation rows there is no telling."
    now, before = rounds[-1], rounds[max(len(rounds) - 3, 0)]
    accuracy, trained = now["accuracy"][stage], now["training_accuracy"][stage]
    if accuracy >= 1 - metrics["terms"]["alpha"] / 2:
        return f"Neither: it is already {share(accuracy)} right on validation rows."
    if now["labels"] > before["labels"]:
        gain = accuracy - before["accuracy"][stage]
        curve = f"the last {now['labels'] - before['labels']:,} labels moved its accuracy by {100 * gain:+.1f} points"
        return f"More labels: {curve}." if gain > (1 - accuracy) / 10 else f"A better measurement: {curve}."
    gap = f"it is {share(trained)} right on its training rows and {share(accuracy)} on new ones"
    return (
        f"Probably more labels: {gap}."
        if 1 - trained < (1 - accuracy) / 2
        else f"Probably a better measurement: {gap}."
    )


def _badly_covered(metrics: Metrics) -> list[Metrics]:
    tested = [each for each in metrics["classes"] if each["rows"]]
    poor = [each for each in tested if each["coverage_interval"][1] < 1 - alpha_of(metrics, each["name"])]
    return sorted(poor, key=lambda each: each["coverage"])
