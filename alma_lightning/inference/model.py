"""The fitted model: encoders, a predictor and a calibrated policy."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from alma_lightning import drift
from alma_lightning.batches import Batch, present_in
from alma_lightning.cases import UNLABELLED, Layout
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.estimators.names import describe_estimator, name_of, rebuild_estimator
from alma_lightning.files.redcap import without_unopened_forms
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import Track
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.deciding import Acquire, Decider
from alma_lightning.inference.explaining import Step
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.priorities import Bill
from alma_lightning.inference.profiles import DriftWatch, Profile, profiles_of, without_guarantee
from alma_lightning.inference.tensors import as_table, features_in, reading_of, require_same_reading
from alma_lightning.modalities import Modality
from alma_lightning.modalities.own import rebuild_encoder
from alma_lightning.own_classes import PASSED, Named
from alma_lightning.policy import Cohort, Prices, Terms, walk
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData
from alma_lightning.predictors.choice import PREDICTORS
from alma_lightning.predictors.recognition import Recognition
from alma_lightning.references.index import Index
from alma_lightning.taxonomy import Taxonomy

Case: TypeAlias = pd.DataFrame | pd.Series | Mapping[str, Any]
Modalities: TypeAlias = Sequence[str] | str | pd.DataFrame | np.ndarray | Tensor | None
_MOST_REFERENCES = 50_000
_MOST_PROFILED_ROWS = 5000
NOT_CALIBRATED = "This cascade is not calibrated yet. Let `fit` finish, and use its alma.ckpt."
NO_ROWS = (
    "This needs the rows of the fit, and the checkpoint was exported or its .rows file is not beside it. "
    "Use the alma.ckpt and the alma.rows that `fit` wrote."
)


class HeldOut(NamedTuple):
    """The rows that a model keeps so that it can be calibrated and trained again."""

    tuning: CompleteRows
    calibration: CompleteRows
    strata: dict[str, dict[str, Any]]  # from `possible_strata`
    trained: Tensor  # (classes,) the groups of each class that the model has learnt from
    learnt: LearntRows | None = None  # a search of references holds those of its fit itself
    track: Track | None = None


class FittedModel(nn.Module):
    """What `alma_lightning.load` returns. Its public parts are `decide`, `explain`, `beliefs` and `classes`."""

    def __init__(
        self, order: str, predictor: Predictor, terms: Terms, layout: Layout, taxonomy: Taxonomy | None, joint: bool
    ) -> None:
        super().__init__()
        self.order, self.terms, self.layout = order, terms, layout
        self.classes, self.names = list(terms.classes), predictor.names
        self.encoders: Any = nn.ModuleList(predictor.encoders)
        self.predictor, self.taxonomy = predictor, taxonomy
        self.joint = joint  # do its encoders learn together with the estimator?
        self.references: list[list[Tensor]] = []  # for `novelty`, unless the predictor searches its own
        self._indexes: list[Index] = []
        self.held_out: HeldOut | None = None
        self.calibration: Calibrated | None = None  # None while training goes on
        self._fingerprinted: tuple[Calibrated | None, str] = None, ""
        for encoder in predictor.encoders:
            if encoder.trainable:
                encoder.add_head(len(self.classes))

    def decide(
        self,
        cases: pd.DataFrame | Table | Batch,
        acquire: Acquire | None = None,
        read_all: bool = True,
        budget: float | None = None,
    ) -> pd.DataFrame:
        """One decision for each row of a table, or each case of a batch: answer, acquire or abstain.

        `acquire` maps a modality to a function. It gets the rows that need the modality and lack it, and returns
        their values; an empty one means that the measurement failed. Results that a case has and did not ask for may
        widen its set. Without `read_all` they stay unread, for a dry run on complete rows. With a `budget`, only the
        requests of the highest `priority` that it buys are to be acquired, and the other cases wait.
        """
        require(budget is None or not acquire, "`acquire` measures all that is asked for. Leave out it or `budget`.")
        decider = self.decider(acquire)
        decider.bill = None if budget is None else Bill(self.prices, budget)
        table = self.as_table(cases, decider)
        decider.read_all, decider.watch = read_all, self.drift_watch() if len(table) >= drift.FEWEST_ROWS else None
        decisions = decider.decide(table)
        decisions = decider.bill.rationed(decisions) if decider.bill else decisions
        return without_guarantee(decisions, decider.watch.finding_with_warning() if decider.watch else "")

    def as_table(self, cases: pd.DataFrame | Table | Batch, decider: Decider) -> Table:
        if isinstance(cases, pd.DataFrame | Table):
            return without_unopened_forms(Table.of(cases), decider.columns)
        require(
            isinstance(cases, Mapping), f"The cases must be a DataFrame or a batch's dict, not {type(cases).__name__}."
        )
        require(not decider.acquire, "`acquire` fills the cells of a table. With a batch, add the tensors yourself.")
        require_same_reading(cases, reading_of(self.encoders, self.classes))
        return as_table(cases, decider)

    def probabilities(self, batch: Batch) -> Tensor:
        """(cases, classes) from all that each case has."""
        require(self.calibration, NOT_CALIBRATED)
        present = present_in(batch, self.names, is_partial=True)
        require_same_reading(batch, reading_of(self.encoders, self.classes))
        believe = self.predictor.believer(features_in(batch, present, self.encoders))
        return believe(torch.arange(len(present)), present).in_full(len(self.classes))

    def explain(self, case: Case) -> pd.DataFrame:
        """A row for each modality that this one case asked for: its results, what they changed, and the set."""
        sound = isinstance(case, pd.DataFrame | pd.Series | Mapping)
        require(sound, f"`explain` takes a row of a DataFrame or a dict of cells, not {type(case).__name__}.")
        table, decider = case if isinstance(case, pd.DataFrame) else pd.DataFrame([dict(case)]), self.decider()
        require(len(table) == 1, f"`explain` takes one case, not {len(table):,}. Give it one row.")
        return pd.DataFrame(map(vars, decider.explain(self.as_table(table, decider))), columns=list(vars(Step())))

    def beliefs(self, cases: pd.DataFrame | Batch, modalities: Modalities = None) -> pd.DataFrame:
        """Each class's probability, `aleatoric`, `epistemic` and `unfamiliar`, from these modalities, or from all.

        A mask (cases, modalities) gives each case its own.
        """
        decider = self.decider()
        table = self.as_table(cases, decider)
        if isinstance(cases, pd.DataFrame) and isinstance(modalities, pd.DataFrame):
            modalities = _in_order_of(cases, modalities)
        return decider.beliefs(table, self._masks(modalities, len(table)))

    def _masks(self, modalities: Any, cases: int) -> Tensor:
        if isinstance(modalities, pd.DataFrame):
            self.require_known(modalities)
            modalities = modalities.reindex(columns=self.names, fill_value=False)
        if np.ndim(modalities) == 2:
            require(not pd.isna(np.asarray(modalities)).any(), "The mask has empty cells. Write True or False in each.")
            masks, shape = torch.from_numpy(np.asarray(modalities).astype(bool)), (cases, len(self.names))
            require(masks.shape == shape, f"The mask must have the shape (cases, modalities), which is {shape}.")
            return masks
        names = self.names if modalities is None else [modalities] if isinstance(modalities, str) else list(modalities)
        require(names, "`beliefs` needs at least one modality. Name some, or none for all.")
        self.require_known(names)
        return torch.tensor([name in names for name in self.names]).expand(cases, -1)

    def decider(self, acquire: Acquire | None = None) -> Decider:
        acquire = acquire or {}
        sound = isinstance(acquire, Mapping) and all(map(callable, acquire.values()))
        require(sound, "`acquire` maps each modality's name to a function that measures it.")
        self.require_known(acquire)
        return Decider(
            self.predictor,
            self.calibrated,
            self.classes,
            self.layout,
            self.taxonomy,
            self.indexes,
            acquire,
            self.fingerprint,
        )

    @property
    def fingerprint(self) -> str:
        """A short name for these weights, terms, prices, policy and thresholds. An export has the same."""
        calibrated = self.calibrated
        if self._fingerprinted[0] is not calibrated:
            prices = [(modality.name, modality.cost, modality.fees) for modality in self.modalities]
            # Unset terms are left out, so that a new one changes no name.
            terms = {name: value for name, value in self.terms.describe().items() if value}
            terms.pop("current", None)  # it changes no decision
            content = hashlib.blake2b(repr((self.classes, terms, prices)).encode(), digest_size=4)
            weights = [tensor for name, tensor in self.state_dict().items() if not name.endswith("row_groups")]
            for part in vars(calibrated.policy).values():
                weights += [
                    value for value in (part if isinstance(part, list) else [part]) if isinstance(value, Tensor)
                ]
            for tensor in (*weights, calibrated.thresholds):
                content.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes())
            self._fingerprinted = calibrated, content.hexdigest()
        return self._fingerprinted[1]

    @property
    def expects_new_classes(self) -> bool:
        return bool(self.terms.novelty or self.predictor.recognition)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.parameters()), torch.device("cpu"))

    @property
    def is_slow(self) -> bool:
        """Does a case take milliseconds, so that a GPU pays?"""
        return self.predictor.searches_references or any(encoder.has_network for encoder in self.encoders)

    @property
    def modalities(self) -> list[Modality]:
        return [encoder.modality for encoder in self.encoders]

    @property
    def prices(self) -> Prices:
        return Prices(self.modalities, self.terms.max_cost, self.terms.max_requests)

    @property
    def calibrated(self) -> Calibrated:
        if self.calibration is None:
            raise InputError(NOT_CALIBRATED)
        return self.calibration

    def require_rows(self) -> HeldOut:
        if self.held_out is None:
            raise InputError(NO_ROWS)
        return self.held_out

    def kept_rows(self) -> str:
        """Why its own file holds training rows, or may. It is empty if the file holds no case."""
        keeps = {name_of(type(estimator)): estimator.keeps_training_rows for estimator in self.predictor.estimators}
        surely = [name for name, keeps_rows in keeps.items() if keeps_rows] + ["novelty"] * bool(self.references)
        if surely:
            return f"{some(surely)} decides by the training rows, so the checkpoint holds their features and labels."
        perhaps = some(name for name, keeps_rows in keeps.items() if keeps_rows is None)
        return perhaps and f"ALMA cannot tell whether {perhaps} keeps training rows in the checkpoint."

    def profiles(self) -> list[Profile | None]:
        """Of the calibration rows, as they walk under the thresholds."""
        calibrated = self.calibrated
        if calibrated.profiles is None and (held_out := self.held_out):
            part = "calibration" if len(held_out.calibration.labels) else "tuning"
            rows = Cohort.of(self.predictor, getattr(held_out, part), tuning=self.layout.cross or part == "tuning")
            rows.strata = held_out.strata[self.layout.strata][part].long() if self.layout.strata else None
            rows = rows.first(_MOST_PROFILED_ROWS)
            routes = walk(rows, calibrated.policy, calibrated.guarantee, calibrated.thresholds)
            end = calibrated.guarantee.outcome(routes, calibrated.thresholds)
            calibrated.profiles = profiles_of(self.encoders, rows.features, routes, end, len(self.classes))
        return calibrated.profiles or []

    def drift_watch(self) -> DriftWatch:
        return DriftWatch(self.encoders, self.profiles(), self.calibrated.guarantee.follows_audits)

    def labelled_rows(self, modality: int) -> tuple[Tensor, Tensor, Tensor]:
        """The features, labels and groups of the training rows that have it; failing those, of the tuning rows."""
        if self.predictor.searches_references:
            search = self.predictor.estimators[modality]
            return search.points.cpu(), search.labels.cpu(), search.row_groups.cpu()
        if learnt := self.require_rows().learnt:
            has = learnt.present[:, modality] & (learnt.labels != UNLABELLED)
            return (
                learnt.features.split(self.predictor.widths, 1)[modality][has],
                learnt.labels[has],
                learnt.groups[has],
            )
        features, labels, groups, _, ordered = self.require_rows().tuning
        rows = slice(None) if ordered is None else ordered[:, modality]
        return features[modality][rows], labels[rows], groups[rows]

    def keep_references(self, data: TrainingData) -> None:
        """The training rows, from which `novelty` measures how far a case lies."""
        self.references, self._indexes = [], []
        if self.terms.novelty and not self.predictor.searches_references:
            for features, present in zip(data.features, data.present.T, strict=True):
                rows = (data.labelled & present).nonzero()[:, 0]
                rows = rows[:: len(rows) // _MOST_REFERENCES + 1]
                self.references.append([features[rows], data.labels[rows], data.groups[rows]])

    def indexes(self) -> list[Index]:
        if not self._indexes or self._indexes[0].built_for != self.device:
            self._indexes = [Index(points, labels, groups, self.device) for points, labels, groups in self.references]
        indexes = self._indexes or self.predictor.indexes()
        require(indexes, "This checkpoint keeps no training rows to compare cases with. Fit again with `novelty`.")
        return indexes

    def reprice(self, modalities: Sequence[Modality], terms: Terms) -> None:
        """Take these terms, and the prices of these modalities."""
        by_name = {modality.name: modality for modality in modalities}
        for encoder in self.encoders:
            encoder.modality = encoder.modality.priced_as(by_name[encoder.modality.name])
        self.terms = terms.aimed(self.classes, self.taxonomy)

    def grow_classes(self, classes: list[str], taxonomy: Taxonomy | None) -> None:
        """Its own classes come first."""
        is_grown, self.taxonomy = len(classes) > len(self.classes), taxonomy
        if not is_grown:
            return
        self.terms, self.classes, device = self.terms.grown(classes, taxonomy), classes, self.device
        self.predictor.grow(len(classes))
        for encoder in self.encoders:
            if encoder.trainable:
                encoder.add_head(len(classes))
        self.to(device)

    def describe(self) -> dict[str, Any]:
        """Plain data, from which `rebuild` makes the same model, ready for its weights."""
        return {
            "order": self.order,
            "joint": self.joint,
            "keeps_rows": bool(self.kept_rows()),
            "terms": self.terms.describe(),
            "classes": self.classes,
            "layout": self.layout._asdict(),
            "modalities": plain_data(list(map(vars, self.modalities))),
            "encoders": [encoder.fitted for encoder in self.encoders],
            "estimators": list(map(describe_estimator, self.predictor.estimators)),
            "measure": self.predictor.measure,
            "predictor_class": type(self.predictor).__name__,
            "predictor": self.predictor.fitted,
            "recognition": self.predictor.recognition and self.predictor.recognition.describe(),
            "taxonomy": self.taxonomy and self.taxonomy._asdict(),
            "references": self.references,
            "calibrated": self.calibration and self.calibration.describe(),
            "held_out": self.held_out and [rows._asdict() for rows in self.held_out[:2]],
            "held_out_strata": self.held_out.strata if self.held_out else {},
            "trained": self.held_out and self.held_out.trained,
            "learnt": self.held_out and self.held_out.learnt and self.held_out.learnt._asdict(),
            "track": self.held_out and self.held_out.track and self.held_out.track._asdict(),
        }

    @classmethod
    def rebuild(cls, saved: dict[str, Any], trainable: bool, trust: bool, passed: Sequence[Any] = ()) -> Self:
        """Unless `trainable`, the built-in estimators are plain modules, and Lightning is not imported. `passed` are
        the modalities as the user gave them, for an encoder that the checkpoint cannot make again.
        """
        modalities = [Modality(**_with_passed(settings, passed)) for settings in saved["modalities"]]
        encoders = [
            rebuild_encoder(modality, fitted, trust)
            for modality, fitted in zip(modalities, saved["encoders"], strict=True)
        ]
        estimators = [rebuild_estimator(described, trainable, trust) for described in saved["estimators"]]
        kind, layout, classes = PREDICTORS[saved["predictor_class"]], Layout(**saved["layout"]), saved["classes"]
        predictor = kind(encoders, estimators, len(classes), saved["measure"], saved["predictor"], layout.within_orders)
        predictor.recognition = saved["recognition"] and Recognition.rebuild(saved["recognition"])
        taxonomy = saved["taxonomy"] and Taxonomy(**saved["taxonomy"])
        terms = Terms(**saved["terms"]).aimed(classes, taxonomy)
        model = cls(saved["order"], predictor, terms, layout, taxonomy, saved["joint"])
        model.references = saved["references"]
        if saved["calibrated"]:
            model.calibration = Calibrated.rebuild(saved["calibrated"], model.prices, terms, trust)
        if saved["held_out"]:
            tuning, calibration = (CompleteRows(**rows) for rows in saved["held_out"])
            learnt, track = saved["learnt"], saved["track"]
            later = learnt and LearntRows(**learnt), track and Track(**track)
            model.held_out = HeldOut(tuning, calibration, saved["held_out_strata"], saved["trained"], *later)
        return model

    def require_known(self, names: Iterable[str]) -> None:
        for name in names:
            require(name in self.names, f"There is no modality {quote(name)}.{suggest(name, self.names)}")


def _in_order_of(cases: pd.DataFrame, mask: pd.DataFrame) -> pd.DataFrame:
    """A mask that has the cases' index goes by that, and any other by position."""
    has_their_index = cases.index.is_unique and len(mask) == len(cases) and cases.index.isin(mask.index).all()
    return mask.loc[cases.index] if has_their_index else mask


def _with_passed(saved: dict[str, Any], passed: Sequence[Any]) -> dict[str, Any]:
    if not (saved.get("encoder") or {}).get(PASSED):
        return saved
    given = (modality if isinstance(modality, dict) else vars(modality) for modality in passed)
    encoder = next((modality.get("encoder") for modality in given if modality.get("name") == saved["name"]), None)
    found = f"The checkpoint has the weights of the encoder of {quote(saved['name'])}, but cannot make it again."
    remedy = f"Pass it on loading, as `modalities=[{{'name': {saved['name']!r}, 'encoder': module}}]`."
    module = encoder if isinstance(encoder, nn.Module) else getattr(encoder, "instance", None)
    require(module is not None, f"{found} {remedy}")
    description = Named(saved["encoder"])
    description.instance = module
    return saved | {"encoder": description}
