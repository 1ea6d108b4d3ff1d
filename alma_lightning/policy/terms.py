"""What the user asks of a cascade."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Final, Literal, Self

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.beliefs import MOST_CLASSES_IN_FULL
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.errors import InputError, quote, require, require_positive, some, suggest
from alma_lightning.files.cells import positions
from alma_lightning.files.taxa import UNNAMED
from alma_lightning.own_classes import find_class, import_classes, named
from alma_lightning.policy.base import Policy
from alma_lightning.taxonomy import NO_TAXON, Taxonomy

USUAL_ALPHA = 0.05
AUTO: Final = "auto"
_TIE_BREAK = 1e-9


@dataclass(frozen=True)
class Terms:
    """The settings that can change without retraining. `Cascade` documents each."""

    alpha: float = USUAL_ALPHA  # with `class_alphas`, the least of them
    guarantee: str = "balanced"
    delta: float = 0.05
    max_cost: float | None = None
    abstention_cost: float | None = None
    economise: bool = True
    class_alphas: dict[str, float] | None = None
    error_costs: dict[str, float] | None = None
    mean_cost: float | None = None
    novelty: float | None = None
    min_probability: float | dict[str, float] | Literal["auto"] | None = None
    current: list[str] | None = None
    max_requests: int | None = None
    confirm: dict[str, list[str]] | None = None
    policy: dict[str, Any] | None = None  # the user's own: its `class_path` and `init_args`
    audit: float | None = None
    alpha_new: float | Literal["auto"] | None = None
    rank: str | None = None
    # These belong to the data, and are not stored.
    classes: Sequence[str] = ()
    calibration_groups: int = 0
    cross: bool = False  # are the tuning rows those that calibrate?
    taxonomy: Taxonomy | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        shares = [("alpha", self.alpha), ("delta", self.delta), ("novelty", self.novelty)]
        shares += [] if self.alpha_new == AUTO else [("alpha_new", self.alpha_new)]
        for name, share in shares + [("alpha", alpha) for alpha in (self.class_alphas or {}).values()]:
            sound = isinstance(share, Real) and 1e-6 <= float(share) < 1
            sound |= share is None and name in ("novelty", "alpha_new")
            require(sound, f"{name} must lie between 0 and 1, such as 0.05, not {share!r}.")
        for least in self.class_floors.values() or [self.min_probability]:
            sound = least in (None, AUTO) or (isinstance(least, int | float) and 0 <= least < 1)
            require(sound, f"min_probability must lie between 0 and 1, such as 0.9, not {least}.")
        sound = self.audit is None or 1e-4 <= self.audit <= 1
        require(sound, f"audit is the share of answers to check, such as 0.05, or null. It cannot be {self.audit}.")
        require_positive(max_cost=self.max_cost, abstention_cost=self.abstention_cost, mean_cost=self.mean_cost)
        requests = 1 if self.max_requests is None else self.max_requests
        require(requests >= 1 and not requests % 1, f"max_requests must be a whole number from 1, not {requests}.")
        for name, price in (self.error_costs or {}).items():
            require(0 < price < math.inf, f"The error cost of {quote(name)} must be above 0, not {price}.")

    def changed(self, **changes: Any) -> Self:
        """As the user spells them. Naming alpha lifts a budget, and naming a budget lifts the classes' alphas."""
        if changes.get("mean_cost") is not None:
            usual = changes.get("alpha", USUAL_ALPHA) == USUAL_ALPHA
            require(usual, "With `mean_cost`, the error follows from the budget. Remove `alpha` or `mean_cost`.")
            changes["class_alphas"] = None
        elif "alpha" in changes:
            changes |= {"mean_cost": None, "class_alphas": None}
        if isinstance(changes.get("alpha"), Mapping):
            alphas = _by_name(changes["alpha"], "alpha")
            changes |= {"alpha": min(alphas.values()), "class_alphas": alphas}
        if changes.get("max_cost") == math.inf:
            changes["max_cost"] = None
        if changes.get("error_costs") is not None:
            changes["error_costs"] = _by_name(changes["error_costs"], "error_costs")
        if isinstance(changes.get("min_probability"), Mapping):
            changes["min_probability"] = _by_name(changes["min_probability"], "min_probability")
        if changes.get("confirm") is not None:
            changes["confirm"] = _confirmations(changes["confirm"])
        if changes.get("policy") is not None:
            changes["policy"] = dict(named(changes["policy"]))
            import_classes(changes["policy"], Policy)
            find_class(changes["policy"]["class_path"], Policy)
        if (current := changes.get("current")) is not None:
            changes["current"] = list(map(str, [current] if isinstance(current, str) else current)) or None
        terms = replace(self, **changes)
        remedy = "Lower the one, or raise the other."
        affordable = (terms.mean_cost or 0) <= (terms.max_cost or math.inf)
        require(affordable, f"`mean_cost` is above `max_cost`, which no case may pass. {remedy}")
        return terms

    def aimed(self, classes: Sequence[str], taxonomy: Taxonomy | None = None) -> Self:
        """Aim them at these classes. What is given for each class is then in their order and spelling."""
        terms = replace(self, classes=classes, calibration_groups=0, taxonomy=taxonomy or self.taxonomy)
        if self.error_costs or self.class_floors or self.confirm:
            terms.require_few_classes()
        alphas = self.class_alphas and _for_each(self.class_alphas, terms, "alpha", USUAL_ALPHA)
        return replace(
            terms,
            alpha=min(alphas.values()) if alphas else self.alpha,
            class_alphas=alphas,
            error_costs=self.error_costs and _for_each(self.error_costs, terms, "error_costs"),
            min_probability=_spelled(self.class_floors, classes, "min_probability") or self.min_probability,
            rank=self.rank and _spelled_rank(self.rank, terms.taxonomy),
            confirm=self.confirm and _spelled(self.confirm, classes, "confirm"),
        )

    def grown(self, classes: Sequence[str], taxonomy: Taxonomy | None) -> Self:
        """Aim them at more classes. A new one gets the strictest alpha and the dearest error."""
        alphas, costs = self.class_alphas, self.error_costs
        return replace(
            self,
            class_alphas=alphas and dict.fromkeys(classes, min(alphas.values())) | alphas,
            error_costs=costs and dict.fromkeys(classes, max(costs.values())) | costs,
        ).aimed(classes, taxonomy)

    def require_few_classes(self) -> None:
        """A shortlist has no place for each class."""
        limit = (
            f"`classwise`, `error_costs` and other settings for each class serve up to {MOST_CLASSES_IN_FULL:,} classes"
        )
        count = len(self.classes)
        require(count <= MOST_CLASSES_IN_FULL, f"{limit}, and there are {count:,}. Use `balanced` without those.")

    @property
    def class_floors(self) -> dict[str, float]:
        return self.min_probability if isinstance(self.min_probability, dict) else {}

    def confirming(self, modalities: Sequence[str]) -> Tensor | None:
        """What a case must have bought (classes, modalities) to be answered with each class."""
        if not self.confirm:
            return None
        return torch.tensor(
            [[modality in self.confirm.get(name, ()) for modality in modalities] for name in self.classes]
        )

    @property
    def depth(self) -> int:
        """Of the rank at which cases are answered. That of the classes is 0."""
        return self.taxonomy.ranks.index(self.rank) if self.rank and self.taxonomy else 0

    @property
    def kin(self) -> Tensor | None:
        """Under `rank`, a number for each class's taxon (classes + 1,). The last is for those that a belief omits."""
        if not (self.depth and self.taxonomy):
            return None
        taxa = pad(self.taxonomy.lineage[:, self.depth], (0, 1), value=NO_TAXON)
        return taxa.where(taxa != NO_TAXON, torch.arange(len(taxa)) + len(taxa))

    def alpha_of(self, name: str) -> float:
        return (self.class_alphas or {}).get(name, self.alpha)

    def is_unnamed(self, name: str) -> bool:
        """No case's true class is such a class, so nothing is guaranteed of it."""
        return bool(self.taxonomy) and name.endswith(UNNAMED)

    def describe(self) -> dict[str, Any]:
        of_the_data = ("classes", "calibration_groups", "cross", "taxonomy")
        return plain_data({name: value for name, value in vars(self).items() if name not in of_the_data})

    @property
    def error_prices(self) -> Tensor:
        """The price (classes,) of a wrong answer, by true class."""
        return torch.tensor(list((self.error_costs or {}).values()), dtype=torch.float64)

    @property
    def weights(self) -> Tensor | None:
        """Those prices around 1, with no two equal, so that one class is always the likeliest."""
        if not self.error_costs:
            return None
        prices = self.error_prices
        return prices / prices.mean() * (1 - _TIE_BREAK * torch.arange(len(prices)).double())


def _spelled_rank(rank: str, taxonomy: Taxonomy | None) -> str:
    ranks = taxonomy.ranks if taxonomy else []
    (place,) = positions(pd.Series([rank]), ranks)
    listed = f"They are {some(ranks, 12)}." if ranks else "List them under the data's `ranks`."
    require(place >= 0, f"`rank` names {quote(rank)}, which is none of the ranks. {listed}")
    return ranks[place]


def _by_name(given: Any, setting: str) -> dict[str, float]:
    try:
        values = {str(name): float(value) for name, value in given.items()}
    except (AttributeError, TypeError, ValueError):
        values = {}
    require(values, f"`{setting}` takes a number for each class, as in {{sick: 0.02, well: 0.2}}.")
    return values


def _confirmations(given: Any) -> dict[str, list[str]]:
    example = "as in {diabetes: [glucose]}"
    require(isinstance(given, Mapping), f"`confirm` takes the modalities that an answer of a class needs, {example}.")
    for name, modalities in given.items():
        require(modalities, f"`confirm` names no modality for {quote(name)}. List some, {example}.")
    return {
        str(name): list(map(str, needed if isinstance(needed, list | tuple) else [needed]))
        for name, needed in given.items()
    }


def _for_each(values: dict[str, float], terms: Terms, setting: str, default: float | None = None) -> dict[str, float]:
    unnamed = dict.fromkeys(filter(terms.is_unnamed, terms.classes), max(values.values()))
    found: dict[str, Any] = dict.fromkeys(terms.classes, default) | unnamed | _spelled(values, terms.classes, setting)
    lacking = some(name for name, value in found.items() if value is None)
    require(not lacking, f"`{setting}` needs a number for every class. Add one for {lacking}.")
    return found


def _spelled(values: dict[str, Any], classes: Sequence[str], setting: str) -> dict[str, Any]:
    """Under the names that the classes have."""
    if not values:
        return {}
    # YAML reads the names yes and no as true and false.
    spelled = {name: name for name in values}
    for name, words in (("True", ("yes", "on")), ("False", ("no", "off"))):
        if name in values:
            spelled[name] = next((known for known in classes if known.casefold() in words), name)
    places = dict(zip(values, positions(pd.Series(list(spelled.values())), list(classes)).tolist(), strict=True))
    for name, place in places.items():
        if place < 0:
            hint = suggest(name, classes) or f" The classes are {some(classes, 10)}."
            raise InputError(f"`{setting}` names {quote(name)}, and there is no such class.{hint}")
    return {classes[place]: values[name] for name, place in places.items()}
