"""Audits in plain words: what they guarantee, and what they have shown."""

from collections.abc import Iterator

import torch

from alma_lightning.conformal.tracking import margin
from alma_lightning.errors import some
from alma_lightning.guarantees import Guarantee
from alma_lightning.guarantees.base import percent
from alma_lightning.inference.audits import REFERRED, TIMES_IF_UNFAMILIAR, Track

_AUDITS_QUOTED = (100, 1000)
_MOST_PARTS_NAMED = 8
_RARE = 0.02  # of the cases


def guarantee(guarantee: Guarantee, settling: list[str]) -> str:
    """`settling` names the modalities whose answers may stand for an audit's outcome."""
    terms = guarantee.terms
    if not terms.audit:
        return ""
    more = percent(min(TIMES_IF_UNFAMILIAR * terms.audit, 1))
    words = [f"{percent(terms.audit)} of the answers are drawn for an audit, and {more} of the unfamiliar ones."]
    if not guarantee.follows_audits:
        return f"{words[0]} They train, and move no threshold."
    alpha = max(map(terms.alpha_of, terms.classes))
    margins = " and ".join(f"{100 * margin(alpha, count):.1f} points after {count:,}" for count in _AUDITS_QUOTED)
    words += [long_run(guarantee), f"The margin is about {margins} audits. One month may be far worse:"]
    words.append(f"a change is caught only by several wrong audits, and each stands for {1 / terms.audit:.3g} answers.")
    if guarantee.by_class:
        rare = f"a class of {percent(_RARE)} gets one in {1 / (_RARE * terms.audit):,.0f} cases"
        words.append(f"Each class's own share holds as far as its audits reach: {rare}.")
    if settling:
        words.append(f"Where {some(settling)} names an audited case, wrong means that the answer disagrees with it.")
    return " ".join(words)


def long_run(guarantee: Guarantee) -> str:
    most = percent(max(map(guarantee.terms.alpha_of, guarantee.terms.classes)))
    bound = f"at most {most} of all cases get a wrong answer over the long run"
    return f"While updates follow the audits, {bound}, however the cases change."


def findings(track: Track, guarantee: Guarantee) -> Iterator[str]:
    returned, cases = track.audits & ~track.pending, len(track.keys)
    said = f"Audits so far: {returned.sum():,} are back, {(returned & track.wrong).sum():,} of them wrong"
    if settled := int((returned & track.settled).sum()):
        said += f"; {settled:,} have the model's own label"
    yield f"{said}. {track.pending.sum():,} are out."
    if overdue := int(track.overdue.sum()):
        yield f"{overdue:,} have been out for over {track.deadline:,} cases, and count as wrong until they return."
    if returned.any():
        weights = 1 / track.chances[returned]
        answered = (track.answers != REFERRED).double().mean()
        error = (answered * (weights * track.wrong[returned]).sum() / weights.sum()).item()
        half = answered * margin(
            max(error, guarantee.terms.alpha), (weights.sum().square() / weights.square().sum()).item()
        )
        found = f"So about {error:.1%} of the {cases:,} later cases got a wrong answer"
        yield f"{found}, give or take {100 * half:.1f} points."
    parts = guarantee.stated_parts() if guarantee.by_class and returned.any() else []
    of_parts = {part.name: returned & torch.isin(track.outcomes, torch.tensor(part.classes)) for part in parts}
    audited = [pair for pair in of_parts.items() if pair[1].any()]
    worst = sorted(audited, key=lambda pair: (-(pair[1] & track.wrong).sum(), pair[1].sum()))
    if listed := [
        f"{(of_part & track.wrong).sum():,} of {of_part.sum():,} {name}" for name, of_part in worst[:_MOST_PARTS_NAMED]
    ]:
        yield f"Wrong among the audits: {', '.join(listed)}."
    if guarantee.follows_audits:
        shift = track.shifts(guarantee).max().item()
        way = "stricter than" if shift > 0 else "more lenient than" if shift < 0 else "as"
        yield f"The thresholds are {way} the calibration rows set them."
