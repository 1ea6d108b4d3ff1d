"""The one walk. Deciding, calibrating and testing all take it, so what is calibrated is what runs."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from alma_lightning.beliefs import Belief
from alma_lightning.conformal.routes import NOTHING, Routes
from alma_lightning.policy.base import Advice, Policy, Situation, first_of
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.kinship import scored_by_taxon
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms


class Reading(IntEnum):
    """What became of a row's request for a modality."""

    PRESENT = 0
    ABSENT = 1  # not measured yet: the case waits
    FAILED = 2  # cannot be had: the case goes on without it
    LATER = 3  # the walk should ask again, once the other rows have caught up


Read = Callable[[Tensor, Tensor], Tensor]  # rows, and the modality that each asks for -> each one's Reading


class Scoring(Protocol):
    """What the walk asks of a guarantee."""

    @property
    def terms(self) -> Terms: ...

    def floored_scores(self, probabilities: Tensor, unconfirmed: Tensor | None = None) -> Tensor: ...

    def offsets(self, advised: Tensor, is_last: Tensor, runner_up: Tensor, share_spent: Tensor) -> Tensor: ...


def walk(
    cohort: Cohort,
    policy: Policy,
    scoring: Scoring,
    thresholds: Tensor | None = None,
    read: Read | None = None,
    margins: Tensor | None = None,
) -> Routes:
    """Take the cases along their routes, each until its set holds one class.

    Without `thresholds`, every case goes to the end of its route. Without `read`, every modality is present.
    After a failure, a case's offsets are lowered by the largest of its failed modalities' `margins` (modalities,).
    """
    routes, sequence = _blank_routes(cohort, policy, scoring.terms.kin), policy.sequence
    requests, confirming = torch.zeros_like(routes.bought), scoring.terms.confirming(policy.prices.names)
    steps_taken = torch.zeros_like(cohort.labels)
    newest = torch.full_like(cohort.labels, NOTHING)  # bought, and not yet in the case's belief

    def fetch(rows: Tensor) -> None:
        """Read the next modality of each row's request."""
        modality = sequence[requests[rows][:, sequence].byte().argmax(1)]
        requests[rows, modality] = False
        if read and (reading := read(rows, modality)).any():
            requests[rows, modality] = reading == Reading.LATER
            routes.failed[rows, modality] = reading == Reading.FAILED
            routes.awaited[rows, modality] = absent = reading == Reading.ABSENT
            routes.awaiting[rows] = modality.where(absent & (routes.awaiting[rows] == NOTHING), routes.awaiting[rows])
            if not policy.prices.max_requests:
                requests[rows[absent]] = False
            rows, modality = rows[reading == Reading.PRESENT], modality[reading == Reading.PRESENT]
        routes.purchases[rows, routes.bought[rows].sum(1)] = newest[rows] = modality
        routes.bought[rows, modality] = True

    def take_a_step(rows: Tensor) -> None:
        here, bought = (steps_taken[rows], rows), routes.bought[rows]
        belief = cohort.believe(rows, bought)
        routes.beliefs.put(here, belief)
        unconfirmed = policy.prices.lacking(confirming, bought)
        if cohort.recognise:
            routes.set_aside[here] = unrecognised = ~cohort.recognise(rows, bought, routes.failed[rows])[0]
            of_any_class = unrecognised[:, None].expand_as(belief.probabilities)
            unconfirmed = of_any_class if unconfirmed is None else unconfirmed | of_any_class
        score = partial(scoring.floored_scores, unconfirmed=unconfirmed)
        if routes.kin is None:
            scores = score(belief.probabilities)
        else:
            scores, routes.leader[here] = scored_by_taxon(belief, routes.kin, score)
        routes.scores[here] = scores
        routes.runner_up[here] = scores.topk(2, largest=False).values[:, 1]
        routes.stage[here] = newest[rows]
        if cohort.strange is not None:
            routes.set_aside[here] |= (cohort.strange[rows] & bought).any(1)
        steps_taken[rows] += 1
        newest[rows] = NOTHING

    def look_ahead(rows: Tensor) -> None:
        """After a failure, going on may cost so much more that the case answers with what it has."""
        here = (steps_taken[rows] - 1).clamp_min(0), rows
        request, offset = _advice(policy, cohort, routes, rows, routes.beliefs.probabilities[here])
        if confirming is not None and not policy.keeps_its_order:
            request = _confirming_first(policy.prices, cohort, routes, here, request, confirming)
        if cohort.recognition:
            request = _until_recognised(policy, cohort, routes, here, request)
        if margins is not None:
            offset = offset - margins.where(routes.failed[rows], 0).amax(1)
        share_spent = routes.spent[here] / (routes.full_price or 1)
        offset = scoring.offsets(offset, ~request.any(1), routes.runner_up[here], share_spent)
        routes.offsets[here] = offset.maximum(routes.offsets[here]).where(routes.stage[here] != NOTHING, -math.inf)
        ask(rows, request if thresholds is None else request & ~routes.stops(thresholds, *here)[:, None])

    def ask(rows: Tensor | slice, request: Tensor) -> None:
        requests[rows] = request
        routes.requests[rows] += (request & ~policy.prices.given).any(1)

    openers = torch.arange(len(cohort))[: 1 if cohort.available is None else None]  # like cases all begin alike
    ask(slice(None), _advice(policy, cohort, routes, openers, routes.beliefs.probabilities[0, openers]).request)
    while len(rows := requests.any(1).nonzero()[:, 0]):
        fetch(rows)
        served = rows[~requests[rows].any(1)]
        if len(buyers := served[newest[served] != NOTHING]):
            take_a_step(buyers)
        latest = (steps_taken[served] - 1).clamp_min(0), served
        routes.spent[latest] = policy.prices.total(routes.bought[served] | routes.failed[served])
        if len(going_on := served[routes.awaiting[served] == NOTHING]):
            look_ahead(going_on)
    return routes.take(slice(None), steps=slice(int(steps_taken.max().clamp_min(1)) if len(cohort) else 1))


def situation_of(prices: Prices, cohort: Cohort, routes: Routes, rows: Tensor, probabilities: Tensor) -> Situation:
    """What is known of these rows, as far as their routes have come."""
    bought, failed, requests = routes.bought[rows], routes.failed[rows], routes.requests[rows]
    paid, unordered = bought | failed, torch.zeros_like(failed) if cohort.available is None else ~cohort.available[rows]

    def measured(modality: int) -> Tensor:
        return cohort.features[modality][rows].where(bought[:, [modality]], 0)

    untried, allowed = ~(paid | unordered), prices.allowed(paid, unordered, requests)
    return Situation(probabilities, measured, bought, failed, untried, allowed, requests)


def _advice(policy: Policy, cohort: Cohort, routes: Routes, rows: Tensor, probabilities: Tensor) -> Advice:
    """Whatever the policy, a case buys nothing that it may not, and first reads all that is `given`."""
    situation = situation_of(policy.prices, cohort, routes, rows, probabilities)
    if policy.idle is not None:
        wanted = ~policy.idle | situation.failed.any(1, keepdim=True) | ~situation.bought.any(1, keepdim=True)
        situation = situation._replace(allowed=situation.allowed & wanted)
    request, offset = policy.checked_advice(situation)
    if policy.prices.any_given:
        due = first_of(situation.allowed & policy.prices.given)
        request, offset = due.where(due.any(1, keepdim=True), request), offset.masked_fill(due.any(1), -math.inf)
    if policy.prices.max_requests:
        request = request & situation.allowed.any(1, keepdim=True)
    return Advice(request & situation.untried, offset)


def _confirming_first(
    prices: Prices, cohort: Cohort, routes: Routes, here: tuple[Tensor, Tensor], request: Tensor, confirming: Tensor
) -> Tensor:
    """A case buys what its likeliest class needs, and before its route ends, what the answer would."""
    situation = situation_of(prices, cohort, routes, here[1], routes.beliefs.probabilities[here])
    always_in = routes.scores[here].isneginf() & ~request.any(1, keepdim=True)
    needs = confirming[situation.probabilities.argmax(1)] | (always_in.double() @ confirming.double() > 0)
    due = first_of(prices.with_prerequisites(needs & situation.untried) & situation.allowed)
    return due.where((due & situation.bought.any(1, keepdim=True)).any(1, keepdim=True), request)


def _until_recognised(
    policy: Policy, cohort: Cohort, routes: Routes, here: tuple[Tensor, Tensor], request: Tensor
) -> Tensor:
    """A route does not end while the specimen may be of a new class, and something could still tell."""
    assert cohort.recognition
    prices, situation = policy.prices, situation_of(policy.prices, cohort, routes, here[1], request[:, :0])
    wanted = cohort.recognition.wanted(situation.bought) & situation.untried & policy.addable
    due = first_of(prices.with_prerequisites(wanted) & situation.allowed)
    return due.where((routes.set_aside[here] & ~request.any(1))[:, None], request)


def _blank_routes(cohort: Cohort, policy: Policy, kin: Tensor | None) -> Routes:
    rows, modalities = len(cohort), len(policy.prices)
    beliefs = Belief.blank([modalities, rows], cohort.classes, shortlisted=True)
    beliefs.probabilities[0] = 1 / cohort.classes
    return Routes(
        labels=cohort.labels,
        groups=cohort.groups,
        strata=torch.zeros_like(cohort.labels) if cohort.strata is None else cohort.strata,
        purchases=torch.full((rows, modalities), NOTHING),
        bought=torch.zeros(rows, modalities, dtype=torch.bool),
        failed=torch.zeros(rows, modalities, dtype=torch.bool),
        awaiting=torch.full((rows,), NOTHING),
        awaited=torch.zeros(rows, modalities, dtype=torch.bool),
        requests=torch.zeros(rows, dtype=torch.long),
        stage=torch.full((modalities, rows), NOTHING),
        spent=torch.zeros_like(beliefs.aleatoric),
        offsets=torch.full_like(beliefs.aleatoric, -math.inf),
        runner_up=torch.full_like(beliefs.aleatoric, -math.inf),
        scores=torch.full_like(beliefs.probabilities, -math.inf),
        set_aside=torch.zeros(modalities, rows, dtype=torch.bool),
        leader=torch.zeros(modalities, rows, dtype=torch.long),
        kin=kin,
        beliefs=beliefs,
        full_price=policy.prices.full,
    )
