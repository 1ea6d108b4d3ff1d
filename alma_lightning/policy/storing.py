"""A policy as plain data. A user's class is found only if it is imported already."""

from dataclasses import fields
from functools import partial
from inspect import signature
from typing import Any

from torch import Tensor

from alma_lightning.errors import InputError, require
from alma_lightning.own_classes import find_class, is_plain, path_of, require_harmless_call
from alma_lightning.policy.base import Policy
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.prices import Prices


def own_candidates(given: dict[str, Any] | None, prices: Prices, tuning: Cohort) -> list[Policy]:
    """Those of the policy that the terms name."""
    if not given:
        return []
    kind = find_class(given["class_path"], Policy)
    require_harmless_call(kind, given["init_args"], written_for_alma=True)
    try:
        is_plain_class = kind.candidates.__func__ is vars(Policy)["candidates"].__func__
        signature(kind if is_plain_class else partial(kind.candidates, prices)).bind(None, **given["init_args"])
    except TypeError as error:
        raise InputError(f"{given['class_path']} cannot be made: {error}. Correct its `init_args`.") from None
    return [require_storable(policy) for policy in kind.candidates(prices, tuning, **given["init_args"])]


def require_storable(policy: Policy) -> Policy:
    names = {field.name for field in fields(policy)}
    for name, value in vars(policy).items():
        parts = value if isinstance(value, list) else [value]
        is_data = name in names - {"name"} and all(isinstance(part, Tensor) or is_plain(part) for part in parts)
        remedy = "Make the class a dataclass, whose fields are numbers, text, tensors or lists of those."
        require(is_data or name == "prices", f"A checkpoint cannot hold `{name}` of {type(policy).__name__}. {remedy}")
    return policy


def describe_policy(policy: Policy) -> dict[str, Any]:
    name = type(policy).__name__ if policy.is_built_in() else path_of(type(policy))
    return {field: value for field, value in vars(policy).items() if field != "prices"} | {"name": name}


def rebuild_policy(saved: dict[str, Any], prices: Prices, trust: bool) -> Policy:
    settings = dict(saved)
    if (name := settings.pop("name")) in Policy.kinds():
        return Policy.kinds()[name](prices, **settings)
    kind = find_class(name, Policy)
    if not trust:
        texts = {field: value for field, value in settings.items() if is_plain(value)}
        require_harmless_call(kind, texts, written_for_alma=True)
    return kind(prices, **settings)
