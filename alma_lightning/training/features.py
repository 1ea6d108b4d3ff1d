"""A data module's cases as features, computed once and shared by every estimator and round."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from warnings import catch_warnings

import torch
from torch import Tensor

from alma_lightning import seeds, world
from alma_lightning.cases import UNLABELLED, Cases, Split
from alma_lightning.conformal.scores import groups_in_classes
from alma_lightning.errors import AlmaWarning, quote, require
from alma_lightning.guarantees import Census
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel, HeldOut
from alma_lightning.inference.strata import possible_strata, strata_in, stratum_names
from alma_lightning.modalities import Encoder
from alma_lightning.modalities.stored import StoredFeatures
from alma_lightning.predictors.base import MOST_ROWS_AT_ONCE, CompleteRows, TrainingData
from alma_lightning.references.settling import plain_matches
from alma_lightning.training.coarse_labels import resolve_coarse_labels

_MOST_HELD_OUT = {Split.VALIDATION: 3000, Split.CALIBRATION: 50_000}  # rows that the checkpoint keeps
_MOST_NUMBERS_IN_MEMORY = 2**23  # of one modality
_CHUNK_NUMBERS = 20_000_000  # features made in one call


class FeatureStore:
    def __init__(self, cases: Cases, encoders: Sequence[Encoder]) -> None:
        self.cases, self.encoders = cases, list(encoders)
        self.folder: Path | None = None  # where a job keeps features until it is done
        self.labels = cases.labels.clone()  # with those that the job has bought
        self.settled_by: Tensor | None = None  # (cases, modalities) where a label is the model's own
        self._features: dict[str, Tensor] = {}
        self._files: dict[str, list[Path]] = {}  # of the features that the next training outdates
        self._resolved: tuple[Tensor, Tensor] | None = None  # the labels without and with the coarse ones
        for encoder in encoders:
            missing = [name for name in encoder.modality.columns if name not in cases.table]
            known = not missing and encoder.modality.name in cases.present
            require(known, f"{cases.written.source} lacks {quote(encoder.modality.name)} as the checkpoint has it.")
            if not cases.feed and cases.parsed[encoder.modality.name].types != encoder.types:
                cases.parsed[encoder.modality.name] = encoder.read(cases.written)

    @property
    def features(self) -> list[Tensor]:
        """For each modality, (cases, width); zero where it is absent. A large one is on disk, and gives only rows."""
        return list(map(self.features_of, self.encoders))

    @property
    def present(self) -> Tensor:
        """(cases, modalities)"""
        return torch.stack([self.cases.present[encoder.modality.name] for encoder in self.encoders], 1)

    @property
    def ordered(self) -> Tensor | None:
        """(cases, modalities) what each case may buy, under `within_orders`."""
        if self.cases.ordered is None:
            return None
        names = list(self.cases.present)
        return self.cases.ordered[:, [names.index(encoder.modality.name) for encoder in self.encoders]]

    @property
    def labelled(self) -> Tensor:
        """(cases,) the training rows that have a label."""
        return (self.cases.split == Split.TRAIN) & (self.labels != UNLABELLED)

    def features_of(self, encoder: Encoder) -> Tensor:
        name, cases = encoder.modality.name, self.cases
        if name not in self._features and cases.feed:
            self._features = cases.feed.encode(self.encoders)
            self.labels = cases.labels.clone() if cases.feed.is_streamed else self.labels
        elif name not in self._features:
            # Held-out rows with an unseen category are nothing to warn of: the guarantee is calibrated on them.
            with cases.naming_bad_cells(), catch_warnings(action="ignore", category=AlmaWarning):
                cases.parsed[name].check(cases.present[name].numpy())
                self._features[name] = self._encoded(encoder)
        return self._features[name]

    def _encoded(self, encoder: Encoder) -> Any:
        cases, is_large = self.cases, _is_large(encoder, self.cases)
        if folder := _folder_of(encoder, cases, self.folder):
            stored = StoredFeatures(encoder, cases, folder, is_shared=True)
        elif is_large:
            stored = StoredFeatures(encoder, cases, Path(self._scratch.name), is_shared=False)
        else:
            rows, places = encoder.distinct_rows(cases)
            shards = rows.split(max(_CHUNK_NUMBERS // encoder.width, 1)) if len(rows) else ()
            return torch.cat([*encoder.encode_cases(cases, shards), torch.zeros(1, encoder.width)])[places]
        self._files[encoder.modality.name] = stored.files if encoder.trainable and not world.rank() else []
        return stored if is_large else stored[torch.arange(len(stored))]

    @cached_property
    def _scratch(self) -> TemporaryDirectory:
        return TemporaryDirectory()

    def forget(self, name: str) -> None:
        """A modality's cells or its encoder have changed."""
        self._features.pop(name, None)
        for file in self._files.pop(name, ()):
            file.unlink(missing_ok=True)
        self._resolved = None

    def leave_folder(self) -> None:
        """It is about to be emptied. Features that lay there are made again if anyone asks."""
        in_memory = {name: features for name, features in self._features.items() if isinstance(features, Tensor)}
        self._features, self.folder, self._resolved = in_memory, None, None

    def settle(self) -> None:
        """Label the training rows that a modality which `settles` plainly names. Only given labels are its guide."""
        settling = [pair for pair in enumerate(self.encoders) if pair[1].modality.settles]
        if not settling:
            return
        if self.settled_by is not None:
            self.labels[self.settled_by.any(1)] = UNLABELLED
        given, self.settled_by = self.labelled, torch.zeros_like(self.present)
        for number, encoder in settling:
            is_fixed = not (encoder.trainable or (self.cases.feed and self.cases.feed.is_streamed))
            found = f"Modality {quote(encoder.modality.name)} `settles`, so its features must stay as they are."
            require(is_fixed, f"{found} Set `training: frozen`, and give its cases in a table or a map-style data set.")
            features, has = self.features_of(encoder), self.present[:, number]
            waiting = has & (self.cases.split == Split.TRAIN) & (self.labels == UNLABELLED)
            waiting &= (self.present.sum(1) > 1) & (self.cases.coarse is None or self.cases.coarse == UNLABELLED)
            known = features[given & has], self.labels[given & has], self.cases.groups[given & has]
            self.labels[waiting] = plain_matches(encoder.index_class, known, features[waiting])
            self.settled_by[:, number] = waiting & (self.labels != UNLABELLED)

    def held_out(self, split: Split) -> Tensor:
        """A split's rows in a random order, so that any first part of them is a fair sample."""
        rows = self.cases.rows(split)
        return rows[torch.randperm(len(rows), generator=seeds.generator(split.name))[: _MOST_HELD_OUT.get(split)]]

    def training_data(self) -> TrainingData:
        features = self.features  # first, since a stream brings other cases with them
        training, validation = self.cases.split == Split.TRAIN, self.held_out(Split.VALIDATION)
        queried = self.labels != self.cases.labels
        if self.cases.queried is not None:
            queried |= self.cases.queried
        present = self.present
        if self.settled_by is not None:  # a modality must not learn from its own answers
            present = present & ~self.settled_by
            features = [
                tensor * has[:, None] if encoder.modality.settles else tensor
                for tensor, has, encoder in zip(features, present.T, self.encoders, strict=True)
            ]
        data = TrainingData(
            features=features,
            present=present,
            labels=self.labels,
            groups=self.cases.groups,
            training=training,
            labelled=self.labelled,
            queried=queried,
            validation=validation,
            ordered=self.ordered,
            ids=self.cases.ids,
        )
        if self.cases.coarse is None or not (training & (self.cases.coarse != UNLABELLED)).any():
            return data
        if self._resolved is None or not torch.equal(self._resolved[0], self.labels):
            self._resolved = self.labels.clone(), resolve_coarse_labels(self.cases, data, self.encoders)
        labels = self._resolved[1]
        # Such a label is a guess, so it may train but not tune.
        labelled = training & (labels != UNLABELLED)
        return data._replace(labels=labels, labelled=labelled, queried=queried | (labels != self.labels))

    def held_out_for(self, model: FittedModel) -> HeldOut:
        """The rows on which this model's plan is chosen and calibrated."""
        data = self.training_data()
        tuning, calibration = model.predictor.tuning_rows(data), self.complete_rows(Split.CALIBRATION)
        if model.layout.cross:
            calibration = model.predictor.out_of_fold_rows(data)
        assert tuning.positions is not None and calibration.positions is not None
        strata = possible_strata(self.cases, tuning.positions, calibration.positions)
        learnt = LearntRows.of(data, model.predictor.searches_references) if model.predictor.retrains else None
        return HeldOut(tuning, calibration, strata, census_of(self.cases, self.labels).trained, learnt)

    def complete_rows(self, split: Split) -> CompleteRows:
        return self.encoded(self.held_out(split))

    def encoded(self, rows: Tensor) -> CompleteRows:
        features = [tensor[rows] for tensor in self.features]
        ordered = None if self.ordered is None else self.ordered[rows]
        return CompleteRows(features, self.labels[rows], self.cases.groups[rows], rows, ordered)


def disk_for_features(cases: Cases, encoders: Sequence[Encoder], job: Path) -> dict[Path, int]:
    """The bytes that a job with that folder for them writes at most, by folder."""
    needs = Counter[Path]()
    for encoder in encoders:
        if folder := _folder_of(encoder, cases, job):
            holder = job if folder == job else cases.streams[encoder.modality.name].cache
            needs[holder] += 4 * encoder.width * len(encoder.distinct_rows(cases)[0])
    return needs


def _is_large(encoder: Encoder, cases: Cases) -> bool:
    return len(cases.ids) > max(MOST_ROWS_AT_ONCE, _MOST_NUMBERS_IN_MEMORY // encoder.width)


def _folder_of(encoder: Encoder, cases: Cases, job: Path | None) -> Path | None:
    """A frozen backbone's features serve every later job. Others are kept if they are large, or slow to make."""
    if not encoder.trainable and (stream := cases.streams.get(encoder.modality.name)):
        return stream.features
    return job if encoder.has_network or _is_large(encoder, cases) else None


def census_of(cases: Cases, labels: Tensor) -> Census:
    """`labels` (cases,) may have more than the table has."""
    learnt = (cases.split <= Split.VALIDATION) & (labels != UNLABELLED)
    trained = groups_in_classes(labels[learnt], cases.groups[learnt], len(cases.classes))
    rows, column = cases.calibrating(), cases.layout.strata
    names = stratum_names(cases.table[column]) if column else []
    strata = strata_in(cases.written.take(rows.numpy()), column, names)
    groups = cases.groups[rows]
    return Census(trained, cases.labels[rows], groups, strata, len(names) or 1, groups if cases.layout.cross else None)
