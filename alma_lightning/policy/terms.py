"""What the user asks of a cascade."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self, get_args

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.errors import InputError, quote, require, require_choice, require_positive, some, suggest
from alma_lightning.files.cells import positions
from alma_lightning.predictors.opinions import MOST_CLASSES_IN_FULL
from alma_lightning.taxonomy import UNNAMED

USUAL_ALPHA = 0.05
_NEVER = 1000  # times the dearest other outcome: a price of abstaining that nobody pays
_ANSWER_ANYWAY = 100.0  # an offset under which any lead of one class is an answer
_TIE_BREAK = 1e-9


@dataclass(frozen=True)
class Terms:
    """The settings that can change without retraining. `Cascade` documents each."""

    alpha: float  # with `class_alphas`, the least of them
    guarantee: Guarantee
    delta: float
    max_cost: float | None
    abstention_cost: float | None
    economise: bool
    class_alphas: dict[str, float] | None = None
    error_costs: dict[str, float] | None = None
    mean_cost: float | None = None
    novelty: float | None = None
    # What `aimed` adds. It belongs to the data, and is not stored.
    classes: Sequence[str] = ()
    calibration_groups: int = 0
    ranked: bool = False  # may a class stand for the unnamed specimens of a taxon?

    def __post_init__(self) -> None:
        shares = [("alpha", self.alpha), ("delta", self.delta), ("novelty", self.novelty)]
        for name, share in shares + [("alpha", each) for each in (self.class_alphas or {}).values()]:
            sound = share is None or 1e-6 <= share < 1
            require(sound, f"{name} must lie between 0 and 1, such as 0.05, not {share}.")
        require_choice("guarantee", self.guarantee, get_args(Guarantee))
        require_positive(max_cost=self.max_cost, abstention_cost=self.abstention_cost, mean_cost=self.mean_cost)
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
        if changes.get("error_costs") is not None:
            changes["error_costs"] = _by_name(changes["error_costs"], "error_costs")
        terms = replace(self, **changes)
        terms.require_consistent()
        return terms

    def require_consistent(self) -> None:
        contradictions = {
            "An alpha for each class needs `guarantee: classwise`. Add it, or give one alpha.": (
                self.class_alphas and self.guarantee != "classwise"
            ),
            "`guarantee: none` spends least on measurements and errors together. Price errors under `error_costs`.": (
                self.guarantee == "none" and not self.error_costs
            ),
            "`guarantee: none` finds its own spending, and `mean_cost` fixes it. Remove one of them.": (
                self.guarantee == "none" and self.mean_cost
            ),
            "`guarantee: stage` is the paper's, which has no `error_costs`. Remove them, or use another guarantee.": (
                self.guarantee == "stage" and self.error_costs
            ),
            "`mean_cost` is above `max_cost`, which no case may pass. Lower the one, or raise the other.": (
                (self.mean_cost or 0) > (self.max_cost or math.inf)
            ),
        }
        for message, found in contradictions.items():
            require(not found, message)

    def aimed(self, classes: Sequence[str], calibration_groups: int = 0, ranked: bool | None = None) -> Self:
        """At these classes. What is given for each class is then in their order and spelling."""
        by_class = self.guarantee == "classwise" or self.error_costs
        require(
            len(classes) <= MOST_CLASSES_IN_FULL or not by_class,
            f"`classwise` and `error_costs` serve up to {MOST_CLASSES_IN_FULL:,} classes, and there are "
            f"{len(classes):,}. Use `cascade` or `answers`.",
        )
        terms = replace(
            self,
            classes=classes,
            calibration_groups=calibration_groups,
            ranked=self.ranked if ranked is None else ranked,
        )
        return replace(
            terms,
            class_alphas=self.class_alphas and _for_each(self.class_alphas, terms, "alpha"),
            error_costs=self.error_costs and _for_each(self.error_costs, terms, "error_costs"),
        )

    def is_unnamed(self, name: str) -> bool:
        """No case's true class is such a class, so nothing is promised of it."""
        return self.ranked and name.endswith(UNNAMED)

    def within_strata(self, count: int) -> Self:
        """The chance that `answers` fails is shared among them."""
        return replace(self, delta=self.delta / count)

    def describe(self) -> dict[str, Any]:
        stored = asdict(replace(self, classes=()))
        return plain_data(
            {name: own for name, own in stored.items() if name not in ("classes", "calibration_groups", "ranked")}
        )

    @property
    def skipping(self) -> bool:
        """May a case pass over a modality?"""
        return self.economise and self.guarantee != "stage"

    @property
    def error_prices(self) -> Tensor:
        """(classes,)"""
        return torch.tensor(list((self.error_costs or {}).values()), dtype=torch.float64)

    def price_of_abstaining(self, full_price: float) -> float:
        if self.guarantee == "none":
            return self.abstention_cost or _NEVER * (full_price + self.error_prices.max().item())
        return self.abstention_cost or 2 * full_price or 1.0

    def policy_settings(self) -> dict[str, Any]:
        """What any policy takes over from these terms."""
        settings: dict[str, Any] = {}
        if self.guarantee == "classwise" and (self.class_alphas or self.ranked):
            alphas = (
                1 if self.is_unnamed(name) else (self.class_alphas or {}).get(name, self.alpha) for name in self.classes
            )
            settings["leniency"] = [math.inf if alpha == 1 else alpha / self.alpha for alpha in alphas]
        if self.error_costs:
            prices = self.error_prices
            settings["weights"] = prices / prices.mean() * (1 - _TIE_BREAK * torch.arange(len(prices)).double())
        if self.guarantee == "none":
            # A case then answers once its expected error costs less than going on.
            settings["threshold"] = self.error_prices.mean().log().item()
            settings["closing"] = -math.inf if self.abstention_cost else _ANSWER_ANYWAY
        return settings


def _by_name(given: Any, setting: str) -> dict[str, float]:
    try:
        values = {str(name): float(value) for name, value in given.items()}
    except (AttributeError, TypeError, ValueError):
        values = {}
    require(values, f"`{setting}` takes a number for each class, as in {{sick: 0.02, well: 0.2}}.")
    return values


def _for_each(values: dict[str, float], terms: Terms, setting: str) -> dict[str, float]:
    classes = terms.classes
    # YAML reads the names yes and no as true and false.
    spelled = {name: name for name in values}
    for name, words in (("True", ("yes", "on")), ("False", ("no", "off"))):
        if name in values:
            spelled[name] = next((each for each in classes if each.casefold() in words), name)
    places = dict(zip(values, positions(pd.Series(list(spelled.values())), list(classes)).tolist(), strict=True))
    for name, place in places.items():
        if place < 0:
            hint = suggest(name, classes) or f" The classes are {some(classes, 10)}."
            raise InputError(f"`{setting}` names {quote(name)}, and there is no such class.{hint}")
    by_place = {place: max(values.values()) for place, name in enumerate(classes) if terms.is_unnamed(name)}
    by_place |= {place: values[name] for name, place in places.items()}
    lacking = some(name for place, name in enumerate(classes) if place not in by_place)
    require(not lacking, f"`{setting}` needs a number for every class. Add one for {lacking}.")
    return {name: by_place[place] for place, name in enumerate(classes)}
