"""From a cascade's settings and some cases to a model that is ready to be trained."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Cases, Source, Split
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.conformal.scores import rows_needed
from alma_lightning.errors import quote, require, require_choice, some, warn
from alma_lightning.estimators.ensemble import DeepEnsemble
from alma_lightning.estimators.names import describe_estimator
from alma_lightning.estimators.plain import PlainEstimator
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.estimators.reference import NearestReference
from alma_lightning.files.labels import check_labels
from alma_lightning.guarantees import Guarantee, guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.novelty import require_rows_for_novelty
from alma_lightning.inference.strata import possible_strata
from alma_lightning.modalities import Encoder, Modality
from alma_lightning.modalities.own import fit_encoder
from alma_lightning.planning.calibrating import check_layout, require_rows
from alma_lightning.planning.orders import ORDERS, only_listed
from alma_lightning.planning.reordering import cheapest_order
from alma_lightning.policy import Prices, Terms
from alma_lightning.predictors.base import MOST_ROWS_AT_ONCE, Predictor
from alma_lightning.predictors.choice import predictor_class
from alma_lightning.predictors.masks import MOST_MODALITIES
from alma_lightning.references.index import Index
from alma_lightning.training.features import FeatureStore, census_of
from alma_lightning.uncertainty import MEASURES

MOST_FEATURE_BYTES = 16 * 2**30
_COPIES_OF_A_WEIGHT = 6  # itself, its gradient, the optimiser's two moments, its average and its best
_RARE = 10  # rows
USUAL_QUESTIONS, _MOST_QUESTIONS = 15, 100


@dataclass
class Plan:
    terms: Terms
    templates: Sequence[PlainEstimator]  # never trained: each stage gets a copy. One for all, or one for each
    measure: str
    reorder: bool
    order: str | None  # None leaves it to the other settings
    within_orders: bool = False
    max_questions: int | None = None
    joint: bool = False
    stage_names: Sequence[str] = ()  # whose each template is, where that is known
    chooses_estimators: bool = False  # or has the user named them?

    def __post_init__(self) -> None:
        skipping = guarantee_for(self.terms).skipping  # it refuses terms that contradict it
        require_choice("measure", self.measure, MEASURES)
        if self.order is None and (self.reorder or self._has_stages or not skipping):
            self.order = "listed"
        require_choice("order", self.order or "adaptive", ORDERS)
        if self.order != "listed":
            require(not self.reorder, only_listed("`reorder`"))
            require(not self._has_stages, only_listed("An estimator for each stage"))
        self.order_of([])
        self._check_questions()
        names = " and ".join({type(template).__name__ for template in self.templates})
        usable = self.measure == "entropy" or not all(template.own_measure for template in self.templates)
        found = f"The {self.measure} measure needs members, and {names} brings its own measure."
        require(usable, f"{found} Leave `measure` out, or use DeepEnsemble, LaplaceNetwork or RandomForest.")

    @property
    def _has_stages(self) -> bool:
        """Searches of references beside another estimator make one predictor, which has none."""
        are_searches = {isinstance(template, PlainReference) for template in self.templates}
        return len(self.templates) > 1 and len(are_searches) == 1

    @classmethod
    def behind(cls, model: FittedModel, reorder: bool) -> Self:
        """The plan that would fit such a model again."""
        templates = [_untrained(estimator) for estimator in model.predictor.templates()] or [DeepEnsemble()]
        is_shared = all(describe_estimator(template) == describe_estimator(templates[0]) for template in templates)
        return cls(
            terms=model.terms,
            templates=templates[:1] if is_shared else templates,
            measure=model.predictor.measure,
            reorder=reorder,
            order=model.order,
            within_orders=model.layout.within_orders,
            max_questions=model.predictor.settings.get("max_questions"),
            joint=model.joint,
            stage_names=() if is_shared else model.names,
        )

    def suit(self, cases: Cases) -> None:
        """For taxa, reads are searched among their references, unless some setting needs a network for them."""
        if not self.chooses_estimators:
            return
        modalities, self.templates = cases.modalities, [DeepEnsemble()]
        are_reads = [modality.encoder_class.takes_fasta and not modality.encoder for modality in modalities]
        needs_network = (
            self.reorder or self.joint or self.measure != "entropy" or any(modality.alone for modality in modalities)
        )
        if cases.taxonomy and any(are_reads) and not needs_network:
            templates = [NearestReference() if is_read else DeepEnsemble() for is_read in are_reads]
            self.templates = templates[:1] if all(are_reads) else templates

    def build(self, cases: Cases, device: torch.device) -> tuple[FittedModel, FeatureStore]:
        """The encoders are fitted, and the estimators have their shapes."""
        templates = self._template_of_each([modality.name for modality in cases.modalities])
        name = self.order_of(cases.modalities)
        order, kind = ORDERS[name], self.predictor_class(cases.modalities, cases.layout.cross)
        guarantee = self._guarantee_of(cases)
        if not self.reorder:
            order.check(guarantee, cases.modalities)
        check_layout(guarantee, cases.layout)
        _check_rows(guarantee, cases, kind.searches_references)
        searched = [
            name for name in templates if kind.searches_references and isinstance(templates[name], PlainReference)
        ]
        with seeds.seeded(seeds.global_seed(), "build"):
            encoders = [encoder.to(device) for encoder in fit_encoders(cases, searched, kind.asks_questions)]
            held = int((cases.labels.maximum(cases.hidden) != UNLABELLED).sum())
            held = held if kind.holds_its_rows(self.templates) else min(held, MOST_ROWS_AT_ONCE)
            _require_room(held, sum(encoder.width for encoder in encoders), self.templates)
            if cases.layout.cross:
                obstacle = self._obstacle_to_cross(cases.modalities, any(encoder.trainable for encoder in encoders))
                require(not obstacle, f"`calibration: cross` cannot go with {obstacle}. Remove one of them.")
            if self.joint:
                _require_joint_learning(encoders, self.templates)
            store = FeatureStore(cases, encoders)
            if self.reorder:
                encoders = store.encoders = [encoders[place] for place in self._cheapest_order(store)]
                order.check(guarantee, [encoder.modality for encoder in encoders])
            estimators = list(
                map(_untrained, kind.estimators_for([templates[encoder.modality.name] for encoder in encoders]))
            )
            fitted = {"max_questions": self.max_questions or USUAL_QUESTIONS} if kind.asks_questions else {}
            fitted |= kind.first_state(templates)
            predictor = kind(encoders, estimators, len(cases.classes), self.measure, fitted, self.within_orders)
            model = FittedModel(name, predictor, guarantee.terms, cases.layout, cases.taxonomy, self.joint)
        return model, store

    def describe(self) -> dict[str, Any]:
        """As plain data, for a logger."""
        settings = {key: getattr(self, key) for key in ("measure", "reorder", "order", "within_orders", "joint")}
        return plain_data(
            self.terms.describe() | settings | {"estimator": list(map(describe_estimator, self.templates))}
        )

    def order_of(self, modalities: Sequence[Modality]) -> str:
        order = self.order or ("listed" if any(modality.alone for modality in modalities) else "adaptive")
        choosing = "`within_orders` chooses among each case's own tests. Add `order: adaptive`."
        require(not (self.within_orders and order == "listed"), choosing)
        return order

    def draw_split(self, data: Source, queried: Tensor) -> None:
        data.draw_split(queried, self.predictor_class(data.modalities).searches_references, self._prefers_cross)

    def predictor_class(self, modalities: Sequence[Modality], cross: bool = False) -> type[Predictor]:
        order, skipping = self.order_of(modalities), guarantee_for(self.terms).skipping
        in_folds = order != "listed" or cross or self.joint
        return ORDERS[order].predictor or predictor_class(in_folds, skipping, self.templates, modalities)

    def _guarantee_of(self, cases: Cases) -> Guarantee:
        return guarantee_for(self.terms.aimed(cases.classes, cases.taxonomy))

    def _prefers_cross(self, split: Cases, crossed: Cases) -> bool:
        """Of the same cases with calibration rows of their own, and without. It never changes the kind of model."""
        guarantee, modalities = self._guarantee_of(split), split.modalities
        learning = any(modality.training != "frozen" for modality in modalities)
        if self._obstacle_to_cross(modalities, learning) or not (guarantee.allows_cross and guarantee.promises):
            return False
        if self.predictor_class(modalities) is not self.predictor_class(modalities, cross=True):
            return False
        census = census_of(split, split.labels)
        for_novelty = len(census.groups.unique()) >= rows_needed(self.terms.novelty or 0.5)
        finest = guarantee.sized_for(census_of(crossed, crossed.labels))  # a split must not pass by pooling more
        is_enough = finest.has_ample_rows(census) and for_novelty
        return not is_enough and len(crossed.calibrating()) > len(census.labels)

    def _check_questions(self) -> None:
        if self.order == "flowchart" and not isinstance(self.templates[0], DeepEnsemble):
            warn("A flowchart predicts by itself, so `estimator` is not used.")
        if self.max_questions is not None:
            require(self.order == "flowchart", "`max_questions` limits a flowchart. Add `order: flowchart`.")
            sound = self.max_questions in range(1, _MOST_QUESTIONS + 1)
            require(sound, f"max_questions must be from 1 to {_MOST_QUESTIONS}, not {self.max_questions}.")

    def _obstacle_to_cross(self, modalities: Sequence[Modality], encoders_learn: bool) -> str:
        """Whatever learns from labels must be able to leave a fold out."""
        obstacles = {
            "`reorder`": self.reorder,
            "a flowchart, which is one tree and no mean of folds": self.order == "flowchart",
            "an estimator for each stage": self._has_stages,
            "`alone`": any(modality.alone for modality in modalities),
            "an encoder that is trained": encoders_learn,
        }
        return next((name for name, found in obstacles.items() if found), "")

    def _template_of_each(self, names: list[str]) -> dict[str, PlainEstimator]:
        count = len(self.templates)
        if count == 1:
            return dict.fromkeys(names, self.templates[0])
        require(count == len(names), f"There are {count} estimators for {len(names)} modalities.")
        owners = self.stage_names if set(self.stage_names) == set(names) else names
        return dict(zip(owners, self.templates, strict=True))

    def _cheapest_order(self, store: FeatureStore) -> list[int]:
        data = store.training_data()
        rows = (data.labelled & data.present.all(1)).nonzero()[:, 0]
        numeric = all(encoder.index_class is Index for encoder in store.encoders)
        require(numeric, "For NearestReference on DNA, use `order: adaptive` in place of `reorder`.")
        train, validation = data.complete_rows(rows[torch.randperm(len(rows))]), data.complete_rows(data.validation)
        return cheapest_order(
            Prices([encoder.modality for encoder in store.encoders]), self.terms.alpha, train, validation
        )


def check_modalities(modalities: list[Modality]) -> None:
    names = pd.Index([modality.name for modality in modalities])
    require(0 < len(names) <= MOST_MODALITIES, f"List from 1 to {MOST_MODALITIES} modalities, not {len(names)}.")
    require(names.is_unique, f"Two modalities are named {some(names[names.duplicated()])}. Rename one.")


def _require_joint_learning(encoders: list[Encoder], templates: Sequence[PlainEstimator]) -> None:
    remedy = "Give a modality `training: finetune` or an `encoder`, or remove it."
    require(any(encoder.trainable for encoder in encoders), f"`joint` needs an encoder that learns. {remedy}")
    is_one_network = len(templates) == 1 and templates[0].members_as_folds
    require(is_one_network, "`joint` trains one DeepEnsemble of two or more members. Name that as the `estimator`.")
    require(
        not any(encoder.modality.alone for encoder in encoders), "`joint` cannot go with `alone`. Remove one of them."
    )


def _untrained(estimator: PlainEstimator) -> PlainEstimator:
    return type(estimator).from_settings(estimator.settings)


def _check_rows(guarantee: Guarantee, cases: Cases, searches_references: bool) -> None:
    """Refuse too few calibration rows before any training, and warn of rare classes."""
    rows, terms = cases.calibrating(), guarantee.terms
    labels, groups = cases.labels[rows], cases.groups[rows]
    known = cases.labels.maximum(cases.hidden)
    check_labels(cases.layout.label, cases.classes, int((known != UNLABELLED).sum()), searches_references)
    lenient = guarantee.under(alpha=0.5) if terms.mean_cost else guarantee  # a budget's alpha is not known yet
    lenient.require_rows(labels, groups)
    if terms.novelty:
        require_rows_for_novelty(terms.novelty, len(groups.unique()))
    if column := cases.layout.strata:
        kept = possible_strata(cases, rows[:0], rows)[column]
        require_rows(lenient, labels, groups, column, kept["names"], kept["calibration"])
    counts = known[known != UNLABELLED].bincount(minlength=len(cases.classes)).tolist()
    rare = [name for name, count in zip(cases.classes, counts, strict=True) if 0 < count < _RARE]
    if rare and not searches_references:
        remedy = "Label more, merge them, or use NearestReference."
        warn(f"Classes with fewer than {_RARE} rows will seldom be recognised: {some(rare)}. {remedy}")


def fit_encoders(cases: Cases, searched: Collection[str] = (), is_asked: bool = False) -> list[Encoder]:
    """On the training rows and the pool alone. Some may be `searched`, or a flowchart asks about all."""
    encoders = []
    for modality in cases.modalities:
        rows = ((cases.split == Split.TRAIN) & cases.present[modality.name]).nonzero()[:, 0]
        require(len(rows), f"No training row has {quote(modality.name)}. Measure it for more rows.")
        with cases.naming_bad_cells():
            encoders.append(fit_encoder(modality, cases, rows))
            if cases.taxonomy or any(other.encoder_class.takes_fasta for other in cases.modalities):
                encoders[-1].serve_taxa()
            if modality.name in searched:
                encoders[-1].serve_search(cases.cells(modality, rows))
            if is_asked:
                encoders[-1].serve_questions(cases.cells(modality, rows))
    return encoders


def _require_room(rows: int, width: int, templates: Sequence[PlainEstimator]) -> None:
    weights = _COPIES_OF_A_WEIGHT * max(template.weights_a_feature for template in templates)
    found = f"{rows:,} rows of {width:,} features, and a network for them, pass the limit of 16 GiB."
    remedy = "Use fewer rows or columns, or give a wide modality an `encoder`."
    require(4 * width * (rows + weights) <= MOST_FEATURE_BYTES, f"{found} {remedy}")
