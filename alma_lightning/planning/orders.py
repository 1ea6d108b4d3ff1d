"""Each order of buying: how it chooses its policy, and what it refuses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from alma_lightning.errors import quote, require, some, suggest
from alma_lightning.guarantees import Guarantee
from alma_lightning.modalities import Modality
from alma_lightning.planning.adaptive_search import choose_adaptive_policy
from alma_lightning.planning.flowchart.search import choose_flowchart_policy
from alma_lightning.planning.listed_search import choose_listed_policy
from alma_lightning.policy import AUTO, Cohort, Policy, Prices
from alma_lightning.predictors.base import Predictor
from alma_lightning.predictors.flowchart import FlowchartPredictor


class Order(NamedTuple):
    choose_policy: Callable[[Guarantee, Prices, Cohort, Predictor], tuple[Policy, Guarantee]]  # on the tuning cohort
    check: Callable[[Guarantee, Sequence[Modality]], None]  # before any training, and before calibrating anew
    predictor: type[Predictor] | None = None  # if the estimators have no say in it


def only_listed(setting: str) -> str:
    return f"{setting} has a meaning only for a list of modalities. Remove it, or use `order: listed`."


def _check_any(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    names = [modality.name for modality in modalities]
    confirming = [("confirm", name) for needs in (guarantee.terms.confirm or {}).values() for name in needs]
    for setting, name in [("current", name) for name in guarantee.terms.current or []] + confirming:
        hint = suggest(name, names) or f" The modalities are {some(names, 10)}."
        require(name in names, f"`{setting}` names {quote(name)}, and there is no such modality.{hint}")


def _require_no_adaptive_terms(guarantee: Guarantee) -> None:
    remedy = "Remove it, or use `order: adaptive`."
    require(not guarantee.terms.max_requests, f"`max_requests` needs an order that can ask for several tests. {remedy}")
    require(not guarantee.terms.policy, f"Your `policy` competes with those of the adaptive order. {remedy}")


def _check_listed(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    _check_any(guarantee, modalities)
    _require_no_adaptive_terms(guarantee)
    prices, names = Prices(modalities, guarantee.terms.max_cost), [modality.name for modality in modalities]
    first = modalities[0].cost + sum(modalities[0].fees.values())
    require(prices.max_cost >= first, f"max_cost must cover the first modality: {first:g}.")
    prices.require_a_start()
    for place, modality in enumerate(modalities):
        subject, remedy = f"Modality {quote(modality.name)}", "or use `order: adaptive`."
        later = some(name for name in modality.after if name not in names[:place])
        require(not later, f"{subject} comes after {later}. List it so, {remedy}")
        require(prices.given[: place + 1].all() or not modality.given, f"{subject} is `given`. List it first, {remedy}")


def _check_adaptive(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    _check_any(guarantee, modalities)
    terms = guarantee.terms
    Prices(modalities, terms.max_cost).require_a_start()
    require(guarantee.allows_any_route, only_listed(f"`guarantee: {terms.guarantee}`"))
    require(terms.economise, only_listed("`economise: false`"))
    for modality in modalities:
        require(not modality.alone, only_listed(f"`alone`, on modality {quote(modality.name)},"))


def _check_flowchart(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    _check_adaptive(guarantee, modalities)
    _require_no_adaptive_terms(guarantee)
    remedy = "Remove it, or use `order: adaptive`."
    for setting in ("novelty", "alpha_new", "rank"):
        is_unset = getattr(guarantee.terms, setting) in (None, AUTO)
        require(is_unset, f"`{setting}` cannot be written as questions in a flowchart. {remedy}")
    require(
        not guarantee.terms.confirm, f"A flowchart buys only what its questions need, so it cannot `confirm`. {remedy}"
    )
    for modality in modalities:
        is_table = modality.encoder_class.takes_questions and not modality.encoder
        require(
            is_table, f"A flowchart asks about plain columns, and modality {quote(modality.name)} is no table. {remedy}"
        )


def _choose_adaptive(guarantee: Guarantee, prices: Prices, tuning: Cohort, by: Predictor) -> tuple[Policy, Guarantee]:
    """Features that are made to be searched, such as packed reads, are no amounts for a policy to follow."""
    return choose_adaptive_policy(guarantee, prices, replace(tuning, features=()) if by.searches_references else tuning)


ORDERS = {
    "listed": Order(lambda *choosing: choose_listed_policy(*choosing[:3]), _check_listed),
    "adaptive": Order(_choose_adaptive, _check_adaptive),
    "flowchart": Order(choose_flowchart_policy, _check_flowchart, FlowchartPredictor),
}
