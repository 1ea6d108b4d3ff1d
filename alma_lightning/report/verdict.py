"""Is the cascade worth it? A saving is claimed only against the best rival, and only from prices that the user set."""

from alma_lightning.errors import some
from alma_lightning.judging.metrics import Bill, Savings
from alma_lightning.report.words import money, share

RIVALS = {
    "panel": "the best fixed panel",
    "current": "today's panel",
    "everything": "buying everything",
    "cheapest": "the cheapest modality",
}
STEPWISE = {"reflex": "the best reflex rule", "forward": "forward selection", "own": "your policy"}
_ROUNDING = 1e-9


def signed(amount: float) -> str:
    return "-" * (amount < -_ROUNDING) + money(abs(amount) * (abs(amount) > _ROUNDING))


def listed(savings: Savings) -> list[Bill]:
    """The best rival of each kind."""
    best = {rival.kind: rival for rival in reversed(savings.ranked())}
    return [best[kind] for kind in RIVALS if kind in best]


def headline(savings: Savings | None) -> str:
    if not savings:
        return ""
    if savings.spent is None:
        return _against_the_best(savings)
    ours = savings.cascade.mean_cost
    spent = f"The lab spent {money(savings.spent)} a case on what was ordered"
    return f"{spent}, and ALMA spends {money(ours)} ({ours / (savings.spent or 1):.0%}). {_against_the_best(savings)}"


def _against_the_best(savings: Savings) -> str:
    ours, best = savings.cascade, savings.against_the_best()
    names, price = some(best.modalities, 8), savings.break_even(best)
    rival = f"{RIVALS['current' if best.kind == 'current' else 'panel']}, which is {names}"
    answers = "" if savings.priced else f" It answers {share(ours.answered)}, and the panel {share(best.answered)}."
    no_worse = savings.priced or best.answered >= ours.answered
    if not (ours.answered or best.answered):
        return "Neither ALMA nor the best fixed panel answers any case."
    if savings.claimed:
        return f"ALMA saves {_amount(best)} against {rival}.{answers}"
    if best.interval[1] < -_ROUNDING and no_worse:
        remedy = "To use it, fit again with its columns as the only modality."
        return f"A fixed panel is better: {names}. ALMA costs {_amount(best, -1)} more.{answers} {remedy}"
    if ours.kind == "panel":
        return f"A fixed panel is as good, so it is the plan: buy {some(ours.modalities, 8)} for every case."
    if max(map(abs, best.interval)) <= _ROUNDING:
        return f"ALMA spends the same as {rival}.{answers}"
    spends = f"ALMA spends {_amount(best)} less" if best.saved >= 0 else f"ALMA spends {_amount(best, -1)} more"
    if price and (best.interval[0] > _ROUNDING or best.interval[1] < -_ROUNDING):
        when = f"an open case costs you {'less' if best.saved > 0 else 'more'} than about {money(price)}"
        return f"{spends} than {rival}.{answers} So it is the cheaper if {when}. Set `abstention_cost` for a verdict."
    return f"No saving shows beyond noise. {spends} than {rival}.{answers}"


def stepwise(savings: Savings | None) -> str:
    """The baselines that also buy step by step. They were candidates, so the plan may be one of them."""
    if not (savings and savings.stepwise):
        return ""
    plans = [(STEPWISE[kind], plan) for kind, plan in savings.stepwise.items()] + [("ALMA's plan", savings.cascade)]
    said = ", ".join(f"{name} {money(plan.total)} ({share(plan.answered)})" for name, plan in plans)
    return f"Cost a case, with the share answered: {said}."


def today(savings: Savings | None) -> str:
    """Set today's practice beside the cascade, without a claim."""
    for rival in listed(savings) if savings else []:
        if savings and rival.kind == "current":
            theirs, ours = (
                f"{money(own.total)} a case and answers {share(own.answered)}" for own in (rival, savings.cascade)
            )
            return f"Today's panel costs {theirs}. ALMA costs {ours}."
    return ""


def price_of_the_limit(savings: Savings | None) -> str:
    """What `max_requests` costs."""
    if not (savings and (unlimited := savings.unlimited)):
        return ""
    difference = f"{_amount(unlimited, -1)} more" if unlimited.saved <= 0 else f"{_amount(unlimited)} less"
    answers = f" It answers {share(savings.cascade.answered)}, and without it {share(unlimited.answered)}."
    return f"With the limit, the plan costs {difference} than without.{'' if savings.priced else answers}"


def _amount(rival: Bill, sign: int = 1) -> str:
    low, high = sorted(sign * end for end in rival.interval)
    return f"{signed(sign * rival.saved)} a case (95% interval {signed(low)} to {signed(high)})"
