"""Many fits in plain words, for the terminal, validation.html and the protocol."""

import html
import re
from datetime import date
from statistics import fmean

from alma_lightning.errors import plain, some
from alma_lightning.judging.metrics import Metrics
from alma_lightning.judging.validation import Figure, Validation
from alma_lightning.report import verdict, words
from alma_lightning.report.templates import fill, prose
from alma_lightning.report.words import money, share, span

_MOST_CLASSES_NAMED = 4


def findings(validation: Validation, first: Metrics) -> dict[str, str]:
    """`first` is any one of the fits, for the terms that all share."""
    cost, tested = validation.figures["mean_cost"], [part for part in validation.parts if not part.refusal]
    cost_interval = f" ({' to '.join(map(money, cost.interval))})" if cost.interval else ""
    claims = f" Of the single fits, {sum(part.claimed for part in tested)} of {len(tested)} claimed a saving."
    refused = some(part.name for part in validation.parts if part.refusal)
    return {
        "Fits": validation.design + (f" These could not be tested: {refused}." if refused else ""),
        "Guarantee": _evidence(validation, first),
        "Missed": f"{words.misses(validation.misses)} That counts the test cases of every fit.",
        "Cost": f"{money(cost.mean)} a case{cost_interval}, with {_share(validation.figures['answered'])} answered.",
        "Verdict": verdict.headline(validation.savings) + claims if validation.savings else "",
    }


def summarise(validation: Validation, first: Metrics) -> str:
    return "\n".join(f"{title:<11}{plain(said)}" for title, said in findings(validation, first).items() if said)


def quotation(validation: Validation, first: Metrics) -> str:
    """What the protocol says of it."""
    found = findings(validation, first)
    evidence = f"{found['Fits']} {found['Guarantee']} {words.misses(validation.misses)}"
    return f"{evidence} The mean cost is {found['Cost']} {verdict.headline(validation.savings)}"


def with_quotation(protocol: str, job: str, quoted: str) -> str:
    """Fill the place that a protocol keeps for it. The protocol of another job stays as it is."""
    opening = f'<p data-validates="{html.escape(job)}">'
    filled = f"{opening}<b>Over many fits.</b> {prose(quoted)}</p>"
    return re.sub(f"(?s){re.escape(opening)}.*?</p>", lambda _: filled, protocol)


def render(validation: Validation, first: Metrics) -> str:
    full_cost = fmean(part.test.full_cost for part in validation.parts if not part.refusal)
    found = findings(validation, first)
    return fill("validation.html", v=validation, m=first, found=found, full_cost=full_cost, today=date.today())


def _evidence(validation: Validation, first: Metrics) -> str:
    if first.guarantee.about_answers:
        seen = f"On average, {_share(validation.figures['error_among_answered'])} of the answers were wrong."
    elif validation.guaranteed:
        worst = sorted(validation.guaranteed.items(), key=lambda pair: pair[1].mean)[:_MOST_CLASSES_NAMED]
        listed = ", ".join(f"{_share(coverage)} of {name}" for name, coverage in worst)
        seen = f"On average, the final set held the class for {listed}."
    else:
        seen = f"On average, the final set held the class for {_share(validation.figures['coverage'])} of cases."
    if not first.guarantee.promises:
        return seen
    short = some(part.name for part in validation.parts if part.falls_short)
    return f"{seen} {words.judgement(validation.excess_errors, validation.falls_short, short)}"


def _share(figure: Figure) -> str:
    return share(figure.mean) + (f" ({span(figure.interval)})" if figure.interval else "")
