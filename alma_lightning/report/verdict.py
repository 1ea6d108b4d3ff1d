"""Is the cascade worth it? A saving is claimed only against the best baseline, and only at the user's prices."""

from alma_lightning.errors import quote, some
from alma_lightning.judging.metrics import Metrics, PlanCost, Savings
from alma_lightning.report import findings
from alma_lightning.report.words import best_panel, money, share

PANELS = {
    "panel": "the panel picked in tuning",
    "current": "today's panel",
    "everything": "buying everything",
    "cheapest": "the cheapest modality",
}
STEPWISE = {"reflex": "the best reflex rule", "forward": "forward selection", "own": "your policy"}
_OURS = "ALMA's model"
_ROUNDING = 1e-9
_ADOPTION = {
    "unanswered": ("No.", "Neither it nor {panel} answers any case."),
    "saves": ("Yes.", "It costs less than {panel}, beyond noise."),
    "dearer": ("No.", "A fixed panel is better."),
    "panel": ("Yes, as a fixed panel.", "Buying step by step was not clearly cheaper."),
    "same": ("Not needed.", "A fixed panel costs the same."),
    "trade-off": ("It depends.", "It beats {panel} if {when}."),
    "noise": ("Not proven.", "No saving over {panel} shows beyond noise. `alma validate` says more."),
}


def signed(amount: float) -> str:
    return "-" * (amount < -_ROUNDING) + money(abs(amount) * (abs(amount) > _ROUNDING))


def adoption(metrics: Metrics) -> tuple[str, str]:
    """Should a lab adopt the plan? In a word, and with the reason. Errors come before savings."""
    monitor = metrics.monitor if metrics.monitor and metrics.monitor.tests else None
    if monitor and monitor.alarm:
        return "No, stop using it.", findings.monitoring(monitor)[1]
    if metrics.guarantee.promises and metrics.falls_short and not monitor:  # whose test allows for being repeated
        return "No.", "The guarantee fell short on the test cases, by more than their noise."
    if metrics.guarantee.calibrates and (neglected := metrics.neglected):
        return "Not as it is.", f"It misses {share(1 - neglected[0].coverage)} of {quote(neglected[0].name)}."
    if metrics.test.rows and not metrics.test.answered:
        return "No.", "It narrows no test case down to one class."
    if monitor and not (metrics.savings and _finding(metrics.savings) == "dearer"):
        return "Yes, keep it." if monitor.status == "holds" else "Not known.", findings.monitoring(monitor)[1]
    if not metrics.test.rows:
        return "Not known.", "There are no test rows. `alma validate` tests it on held-out rows."
    if not metrics.savings:
        return "Judge by its cost and its misses.", "There is no baseline to compare it with."
    word, reason = _ADOPTION[_finding(metrics.savings)]
    return word, reason.format(panel=best_panel(metrics.savings), when=_when_cheaper(metrics.savings))


def _finding(savings: Savings) -> str:
    cascade, best = savings.cascade, savings.against_the_best()
    low, high = best.interval
    holds = {
        "unanswered": not (cascade.answered or best.answered),
        "saves": savings.claimed,
        "dearer": high < -_ROUNDING and (savings.priced or best.answered >= cascade.answered),
        "trade-off": savings.break_even(best) and (low > _ROUNDING or high < -_ROUNDING),
        "panel": cascade.kind == "panel",
        "same": max(-low, high) <= _ROUNDING,
    }
    return next(filter(holds.get, holds), "noise")


def _when_cheaper(savings: Savings) -> str:
    best = savings.against_the_best()
    return (
        f"a referral costs you {'less' if best.saved > 0 else 'more'} than about {money(savings.break_even(best) or 0)}"
    )


def saving(savings: Savings | None) -> str:
    """The plain difference from the best panel."""
    if not savings:
        return ""
    best = savings.against_the_best()
    is_more = any(plan.total != plan.mean_cost for plan in (savings.cascade, best))
    total = "With all that you have priced, it" if is_more else "It"
    by_cascade, by_panel = (share(1 - plan.answered) for plan in (savings.cascade, best))
    referred = f" It refers {by_cascade} of the cases, and the panel {by_panel}." * (by_cascade != by_panel)
    return f"{total} spends {_difference(best)} than {best_panel(savings)}.{referred}"


def headline(savings: Savings | None) -> str:
    if not savings:
        return ""
    if savings.spent is None:
        return _against_the_best(savings)
    cost = savings.cascade.mean_cost
    spent = f"The lab spent {money(savings.spent)} a case on what was ordered"
    return f"{spent}, and ALMA spends {money(cost)} ({cost / (savings.spent or 1):.0%}). {_against_the_best(savings)}"


def _against_the_best(savings: Savings) -> str:
    cascade, best = savings.cascade, savings.against_the_best()
    names = some(best.modalities, 8)
    panel = best_panel(savings) + (f", which is {names}" if names else ", which varies by fit")
    answers = "" if savings.priced else f" It answers {share(cascade.answered)}, and the panel {share(best.answered)}."
    spends = f"ALMA spends {_difference(best)} than {panel}.{answers}"
    better = f"A fixed panel is better: {names or 'the fits differ on which'}. ALMA costs {_amount(best, -1)} more."
    plan = f"buy {some(cascade.modalities, 8)} for every case" if cascade.modalities else "the fits differ on which"
    return {
        "unanswered": f"Neither ALMA nor {best_panel(savings)} answers any case.",
        "saves": f"ALMA saves {_amount(best)} against {panel}.{answers}",
        "dearer": f"{better}{answers} To use it, fit again with its columns as the only modality.",
        "panel": f"A fixed panel is as good, so it is the plan: {plan}.",
        "same": f"ALMA spends the same as {panel}.{answers}",
        "trade-off": f"{spends} So it is the cheaper if {_when_cheaper(savings)}. Set `abstention_cost` for a verdict.",
        "noise": f"No saving shows beyond noise. {spends}",
    }[_finding(savings)]


def shown(savings: Savings, everything: str) -> list[tuple[str, PlanCost]]:
    """The best baseline of each kind, with its name. The verdict's comes first, under the name that it has there."""
    best = {plan.kind: plan for plan in reversed(savings.ranked())} | savings.stepwise
    named = [(best_panel(savings), best.pop(savings.ranked()[0].kind))]
    names = PANELS | {"everything": everything} | STEPWISE
    named += [(name, best[kind]) for kind, name in names.items() if kind in best]
    return [(name.capitalize(), plan) for name, plan in named]


def details(baseline: PlanCost) -> str:
    """What it buys, and whose model decides."""
    names = "first " * (baseline.kind == "reflex") + some(baseline.modalities, 8)
    listed = f"{names if baseline.modalities else 'varies by fit'}; "
    bought = {"everything": "every modality; ", "own": ""}.get(baseline.kind, listed)
    return f"{bought}with {'a model of its own' if baseline.has_own_model else _OURS}"


def stepwise(savings: Savings | None) -> str:
    """The baselines that also buy step by step. They were candidates, so the plan may be one of them."""
    if not (savings and savings.stepwise):
        return ""
    plans = [(STEPWISE[kind], plan) for kind, plan in savings.stepwise.items()] + [("ALMA's plan", savings.cascade)]
    said = ", ".join(f"{name} {money(plan.total)} ({share(plan.answered)})" for name, plan in plans)
    return f"Cost a case, with the share answered: {said}."


def today(savings: Savings | None) -> str:
    """Set today's practice beside the cascade, without a claim."""
    if not (savings and (current := [plan for plan in savings.ranked() if plan.kind == "current"])):
        return ""
    of_panel, of_cascade = (
        f"{money(plan.total)} a case and answers {share(plan.answered)}" for plan in (current[0], savings.cascade)
    )
    return f"Today's panel costs {of_panel}. ALMA costs {of_cascade}."


def price_of_the_limit(savings: Savings | None) -> str:
    """What `max_requests` costs."""
    if not (savings and (unlimited := savings.unlimited)):
        return ""
    answers = f" It answers {share(savings.cascade.answered)}, and without it {share(unlimited.answered)}."
    return f"With the limit, the plan costs {_difference(unlimited)} than without.{'' if savings.priced else answers}"


def _difference(baseline: PlanCost) -> str:
    return f"{_amount(baseline)} less" if baseline.saved > 0 else f"{_amount(baseline, -1)} more"


def _amount(baseline: PlanCost, sign: int = 1) -> str:
    low, high = sorted(sign * end for end in baseline.interval)
    return f"{signed(sign * baseline.saved)} a case (95% interval {signed(low)} to {signed(high)})"
