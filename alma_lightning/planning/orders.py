"""Each order of buying: how it chooses its policy, and what it refuses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from alma_lightning.errors import quote, require, some, suggest
from alma_lightning.guarantees import Guarantee
from alma_lightning.modalities import Modality
from alma_lightning.planning.adaptive_search import choose_adaptive_policy
from alma_lightning.planning.listed_search import choose_listed_policy
from alma_lightning.policy import Policy, Prices


class Order(NamedTuple):
    choose_policy: Callable[..., tuple[Policy, Guarantee]]  # from a `guarantee`, `prices` and the `tuning` cohort
    check: Callable[[Guarantee, Sequence[Modality]], None]  # before any training, and before calibrating anew


def only_listed(setting: str) -> str:
    return f"{setting} has a meaning only for a list of modalities. Remove it, or use `order: listed`."


def _check_any(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    names = [modality.name for modality in modalities]
    for name in guarantee.terms.current or []:
        hint = suggest(name, names) or f" The modalities are {some(names, 10)}."
        require(name in names, f"`current` names {quote(name)}, and there is no such modality.{hint}")


def _check_listed(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    _check_any(guarantee, modalities)
    prices, names = Prices(modalities, guarantee.terms.max_cost), [modality.name for modality in modalities]
    first = modalities[0].cost + sum(modalities[0].fees.values())
    require(prices.max_cost >= first, f"max_cost must cover the first modality: {first:g}.")
    prices.require_a_start()
    for place, modality in enumerate(modalities):
        own, remedy = f"Modality {quote(modality.name)}", "or use `order: adaptive`."
        later = some(name for name in modality.after if name not in names[:place])
        require(not later, f"{own} comes after {later}. List it so, {remedy}")
        require(prices.given[: place + 1].all() or not modality.given, f"{own} is `given`. List it first, {remedy}")


def _check_adaptive(guarantee: Guarantee, modalities: Sequence[Modality]) -> None:
    _check_any(guarantee, modalities)
    terms = guarantee.terms
    Prices(modalities, terms.max_cost).require_a_start()
    require(guarantee.allows_any_route, only_listed(f"`guarantee: {terms.guarantee}`"))
    require(terms.economise, only_listed("`economise: false`"))
    for modality in modalities:
        require(not modality.alone, only_listed(f"`alone`, on modality {quote(modality.name)},"))


ORDERS = {
    "listed": Order(choose_listed_policy, _check_listed),
    "adaptive": Order(choose_adaptive_policy, _check_adaptive),
}
