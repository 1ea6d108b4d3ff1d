"""From held-out rows and terms to all that deciding needs. Tuning rows choose the policy, and calibration rows set its
thresholds. Strata and novelty wrap any guarantee.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import Layout
from alma_lightning.conformal.routes import Outcome, Routes
from alma_lightning.conformal.scores import reachable
from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.guarantees import Census, Guarantee, guarantee_for
from alma_lightning.inference.audits import following
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.familiarity import Surroundings
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.novelty import Novelty
from alma_lightning.inference.priorities import fit_settling
from alma_lightning.modality import Modality
from alma_lightning.planning.adaptive_search import sample_of
from alma_lightning.planning.budget import alphas_between, least_affordable, within_budget
from alma_lightning.planning.candidates import Trials
from alma_lightning.planning.failures import failure_margins
from alma_lightning.planning.new_taxa import recognition_for
from alma_lightning.planning.orders import ORDERS
from alma_lightning.policy import Cohort, Policy, Prices, Terms, walk

_MOST_USUAL_ROWS = 5000
_SECRET_ROWS = 20
_FEWEST_ROWS_OF_A_ROUTINE = 100  # fewer may all have had a test by chance


class HeldOutCohorts(NamedTuple):
    tuning: Cohort
    calibration: Cohort
    strata: list[str] | None  # their names
    census: Census
    cross: bool

    @classmethod
    def of(cls, model: FittedModel, column: str | None) -> "HeldOutCohorts":
        """The model's held-out rows, within the strata of this column."""
        held_out, cross, names = model.require_rows(), model.layout.cross, None
        tuning = Cohort.of(model.predictor, held_out.tuning, tuning=True)
        rows = Cohort.of(model.predictor, held_out.calibration, tuning=cross)
        if column is not None:
            kept = held_out.strata
            require(kept, "This checkpoint kept no strata. Fit again with `strata`.")
            hint = suggest(column, kept) or f" It has {some(kept, 10)}."
            require(column in kept, f"The checkpoint has no strata {quote(column)}.{hint} For another, fit again.")
            tuning.strata, rows.strata = kept[column]["tuning"].long(), kept[column]["calibration"].long()
            names = kept[column]["names"]
        folds = model.predictor.folds_of(rows.groups) if cross else None
        census = Census(held_out.trained, rows.labels, rows.groups, rows.strata, len(names or [None]), folds)
        return cls(tuning, rows, names, census, cross)

    def replaying(self) -> "HeldOutCohorts":
        return self._replace(tuning=self.tuning.replaying(), calibration=self.calibration.replaying())

    def guarantee(self, terms: Terms) -> Guarantee:
        """The terms' guarantee, still untuned, which knows how many groups each of its calibrations will get."""
        groups = len(self.calibration.groups.unique()) // len(self.strata or [None])
        return guarantee_for(replace(terms, calibration_groups=groups, cross=self.cross)).sized_for(self.census)

    def thresholds(self, policy: Policy, guarantee: Guarantee) -> Tensor:
        """With strata they are (strata + 1, ...). The last, for a case of no known stratum, are the strictest."""
        return self.thresholds_along(
            walk(self.tuning, policy, guarantee), walk(self.calibration, policy, guarantee), guarantee
        )

    def thresholds_along(self, tuning: Routes, calibration: Routes, guarantee: Guarantee) -> Tensor:
        if self.strata is None:
            return self._with_margin(guarantee, calibration).calibrate(calibration, tuning)
        shared = _shared_among(guarantee, self.strata)
        of_strata = [calibration.take(calibration.strata == place) for place in range(len(self.strata))]
        thresholds = torch.stack([self._with_margin(shared, routes).calibrate(routes, tuning) for routes in of_strata])
        return torch.cat([thresholds, thresholds.amax(0, keepdim=True)])

    def _with_margin(self, guarantee: Guarantee, routes: Routes) -> Guarantee:
        """The rows that chose the plan flatter it. Each alpha is lowered by that, as far as its rows allow."""
        if not self.cross:
            return guarantee
        terms, parts = guarantee.terms, guarantee.parts(routes.labels)

        @cache
        def lowered(alpha: float, part: int) -> float:
            count = guarantee.count(routes.groups[parts == part])
            wanted = alpha - guarantee.optimism * math.sqrt(alpha / (count + 1))
            return min(reachable(wanted, count), alpha)

        if not guarantee.by_class:
            return guarantee.under(alpha=lowered(terms.alpha, 0))
        of_classes = zip(terms.classes, guarantee.parts(torch.arange(len(terms.classes))).tolist(), strict=True)
        alphas = {name: lowered(terms.alpha_of(name), part) for name, part in of_classes}
        return guarantee.under(alpha=min(alphas.values()), class_alphas=alphas)


def choose_plan(
    model: FittedModel, terms: Terms, modalities: Sequence[Modality], column: str | None
) -> tuple[Policy, Guarantee]:
    """The policy for these terms and prices, and the guarantee as tuned for it. Calibration rows are only counted."""
    terms, prices = terms.aimed(model.classes, model.taxonomy), Prices(modalities, terms.max_cost, terms.max_requests)
    model.predictor.recognition = recognition_for(model, terms, prices)
    order, held_out = ORDERS[model.order], HeldOutCohorts.of(model, column)
    tuning, calibration, strata, *_ = held_out
    guarantee = held_out.guarantee(terms)
    order.check(guarantee, modalities)
    check_layout(guarantee, model.layout)

    def choose(under: Guarantee) -> tuple[Policy, Guarantee]:
        return order.choose_policy(under, prices, tuning, model.predictor)

    if terms.mean_cost:
        require(len(calibration), "`mean_cost` needs calibration rows. Fit again with some under `calibration`.")
        shared = _shared_among(guarantee, strata or [""])
        policy, tuned = within_budget(shared, tuning, guarantee.fewest_groups(held_out.census), choose)
        guarantee = guarantee.under(alpha=tuned.terms.alpha)
    require_rows(guarantee, calibration.labels, calibration.groups, column, strata, calibration.strata)
    if not terms.mean_cost:
        policy, tuned = choose(guarantee)
    return policy, replace(tuned, terms=guarantee.terms)


def spending_the_budget(
    model: FittedModel, policy: Policy, guarantee: Guarantee, column: str | None
) -> tuple[Policy, Guarantee]:
    """The budget fixes the thresholds, and the calibration rows say which alpha those keep. So their luck moves alpha,
    and not the cost. A certificate needs its alpha ahead.
    """
    if guarantee.certifies_answers or not guarantee.terms.mean_cost:
        return policy, guarantee
    held_out, foreseen = HeldOutCohorts.of(model, column), guarantee.terms.alpha
    tuning, calibration = (walk(rows, policy, guarantee) for rows in held_out[:2])

    def outcome(alpha: float) -> list[Outcome]:
        """A cost needs no label. The calibration rows add what the folds' mean spends, which is often more."""
        thresholds = held_out.thresholds_along(tuning, calibration, guarantee.under(alpha=alpha))
        return [guarantee.outcome(routes, thresholds) for routes in (tuning, calibration)]

    alphas = alphas_between(guarantee, guarantee.fewest_groups(held_out.census), foreseen / 2, 2 * foreseen)
    return policy, guarantee.under(alpha=least_affordable(alphas, outcome, guarantee.terms.mean_cost)[0] or foreseen)


def calibrate(
    model: FittedModel, policy: Policy, guarantee: Guarantee, modalities: Sequence[Modality], column: str | None
) -> None:
    """Give the model this plan, these prices and these strata. If they are refused, nothing changes."""
    tuning, calibration, strata, *_ = held_out = HeldOutCohorts.of(model, column)
    novelty, predictor = None, model.predictor
    names_strangers = predictor.recognition and model.taxonomy and predictor.searches_references and len(calibration)
    if guarantee.terms.novelty or (names_strangers and not model.layout.within_orders):
        novelty = Novelty.fit(model.indexes(), predictor.compared, tuning, calibration, guarantee.terms, model.taxonomy)
    _mark_novel_rows(model, calibration, guarantee, novelty)
    tuned, routes = (walk(rows, policy, guarantee) for rows in (tuning, calibration))
    thresholds = held_out.thresholds_along(tuned, routes, guarantee)
    margins = failure_margins(policy, guarantee, thresholds, calibration)
    secret = (model.calibration and model.calibration.secret) or _new_secret(tuning, calibration, thresholds)
    if guarantee.follows_audits and (track := model.require_rows().track):
        thresholds = following(track, guarantee, thresholds, _least_confidence(routes, thresholds))
    model.calibration = Calibrated(
        policy,
        guarantee,
        thresholds,
        margins,
        strata,
        novelty,
        _surroundings(model),
        secret,
        fit_settling(tuned, thresholds),
    )
    model.reprice(modalities, guarantee.terms)
    model.layout = model.layout._replace(strata=column)
    usual(model, held_out)
    model.profiles()


def _new_secret(tuning: Cohort, calibration: Cohort, thresholds: Tensor) -> int:
    """From rows that the checkpoint does not hold, and not by chance, so that one seed gives one model."""
    private = [features[:_SECRET_ROWS].numpy().tobytes() for features in (*tuning.features, *calibration.features)]
    return int(seeds.digest((private, thresholds.tolist()), 8), 16) >> 1


def _least_confidence(routes: Routes, thresholds: Tensor) -> float:
    answering = routes.confidence[routes.stops(thresholds) & routes.confidence.isfinite()]
    return answering.min().item() if len(answering) else 0


def _surroundings(model: FittedModel) -> list[Surroundings | None]:
    return [
        Surroundings.fit(encoder, *model.labelled_rows(number)[::2]) for number, encoder in enumerate(model.encoders)
    ]


def thresholds_in_use(model: FittedModel, held_out: HeldOutCohorts, guarantee: Guarantee) -> Tensor:
    """Those that `calibrate` would set for the model's own plan."""
    _mark_novel_rows(model, held_out.calibration, guarantee, model.calibrated.novelty)
    return held_out.thresholds(model.calibrated.policy, guarantee)


def _mark_novel_rows(model: FittedModel, rows: Cohort, guarantee: Guarantee, novelty: Novelty | None) -> None:
    """So that the answers which are certified are those that will be given."""
    if novelty and guarantee.about_answers and rows.strange is None:
        rows.strange = novelty.strange(model.indexes(), rows.features)


def retuned(model: FittedModel, held_out: HeldOutCohorts, terms: Terms) -> Guarantee:
    """For another alpha, with the routes as they are. That is quick, so the report can show what each alpha gives."""
    guarantee, rows = held_out.guarantee(terms.aimed(model.classes)), held_out.calibration
    require_rows(guarantee, rows.labels, rows.groups, model.layout.strata, held_out.strata, rows.strata)
    if guarantee.terms.describe() == model.terms.describe():
        return model.calibrated.guarantee
    if not (guarantee.skipping and len(held_out.tuning)):
        return guarantee
    tuning = sample_of(model.prices, held_out.tuning)
    trials, before = Trials(tuning), model.calibrated.guarantee
    tuned = trials.with_optimism(
        trials.tuned(trials.rescored(model.calibrated.policy, guarantee.for_comparing(tuning.labels)))
    )
    return replace(tuned.with_sets(), optimism=max(tuned.guarantee.optimism, before.optimism))


def usual(model: FittedModel, held_out: HeldOutCohorts | None = None) -> dict[str, Any]:
    """What later cases are compared with: the calibration rows' classes, cost and errors, the tests
    that were always ordered, and the groups in each stratum.
    """
    calibrated = model.calibrated
    if calibrated.usual is not None or model.held_out is None:
        return calibrated.usual or {}
    held_out = held_out or HeldOutCohorts.of(model, model.layout.strata)
    rows = held_out.calibration or held_out.tuning
    sample = rows.first(_MOST_USUAL_ROWS)
    routes = walk(sample, calibrated.policy, calibrated.guarantee, calibrated.thresholds)
    costs = routes.spent.amax(0)
    bill = [costs.mean().item(), costs.var().item(), len(sample.groups.unique())]
    shares = rows.labels.bincount(minlength=rows.classes).double() / max(len(rows), 1)
    calibrated.usual = {"bill": bill, "shares": shares}
    if model.terms.error_costs:  # in units of the dearest error, and with each group counted once
        wrong, prices = calibrated.guarantee.outcome(routes, calibrated.thresholds).wrong, model.terms.error_prices
        lost = (prices[routes.labels] / prices.max() * routes.weights)[wrong].sum().item()
        calibrated.usual["errors"] = [lost, len(sample.groups.unique())]
    if rows.available is not None and len(rows) >= _FEWEST_ROWS_OF_A_ROUTINE:
        calibrated.usual["always_ordered"] = rows.available.all(0) & ~calibrated.policy.prices.given
    if rows.strata is not None:
        groups_in_strata = torch.stack([rows.strata, rows.groups]).unique(dim=1)
        groups_in_classes = torch.stack([rows.strata, rows.labels, rows.groups]).unique(dim=1)
        calibrated.usual["stratum_groups"] = groups_in_strata[0].bincount()
        calibrated.usual["stratum_class_groups"] = groups_in_classes[:2].unique(dim=1, return_counts=True)
    return calibrated.usual


def recalibrate(model: FittedModel, costs: Mapping[str, float], changes: Mapping[str, Any]) -> None:
    """Change some prices, terms or the strata of a model that is calibrated already."""
    model.require_known(costs)
    modalities = [replace(modality, cost=costs.get(modality.name, modality.cost)) for modality in model.modalities]
    terms = model.calibrated.guarantee.terms.grown(model.classes, model.taxonomy)  # `update` may have added some
    terms = terms.changed(**{name: value for name, value in changes.items() if name != "strata"})
    column = changes.get("strata", model.layout.strata)
    recognition = model.predictor.recognition
    try:
        if set(changes) == {"alpha"} and not costs:
            plan = model.calibrated.policy, retuned(model, HeldOutCohorts.of(model, column), terms)
        else:
            plan = spending_the_budget(model, *choose_plan(model, terms, modalities, column), column)
        calibrate(model, *plan, modalities, column)
    except InputError:
        model.predictor.recognition = recognition
        raise


def check_layout(guarantee: Guarantee, layout: Layout) -> None:
    """Refuse terms that cannot be kept with records of this kind."""
    proven = f"`guarantee: {guarantee.terms.guarantee}` is certified on rows that nothing has learnt from."
    require(
        guarantee.allows_cross or not layout.cross,
        f"{proven} Use another guarantee, or fit with `calibration: 0.2` in place of `calibration: cross`.",
    )
    compared = "`novelty` compares cases in every modality, so it cannot go with `within_orders`. Remove one of them."
    require(not (guarantee.terms.novelty and layout.within_orders), compared)


def require_rows(
    guarantee: Guarantee, labels: Tensor, groups: Tensor, column: str | None, names: Any, strata: Any
) -> None:
    """Refuse calibration rows that are too few. With a `column`, each row's `strata` (rows,) is one of the `names`."""
    if not column:
        guarantee.require_rows(labels, groups)
        return
    require(names, f"Column {quote(column)}, which `strata` names, is empty.")
    for place, name in enumerate(names):
        rows, where = strata == place, f" where {quote(column)} is {quote(name)}"
        _shared_among(guarantee, names).require_rows(labels[rows], groups[rows], where)


def _shared_among(guarantee: Guarantee, strata: list[str]) -> Guarantee:
    """The chance that a guarantee fails is shared among the strata."""
    return guarantee.under(delta=guarantee.terms.delta / len(strata))
