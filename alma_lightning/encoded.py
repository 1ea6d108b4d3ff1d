"""A data module's cases as features, computed once and shared by every stage and round."""

import hashlib
from warnings import catch_warnings

import numpy as np
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Cases, ImageStream, Split
from alma_lightning.errors import AlmaWarning, quote, require
from alma_lightning.estimators import Rows
from alma_lightning.files.atomic import replacing
from alma_lightning.files.cells import naming_cases, source_of
from alma_lightning.modalities import Encoder, encoder_class
from alma_lightning.modalities.imputer import fit_factors
from alma_lightning.stages import Evidence, Stages

MOST_FEATURE_BYTES = 16 * 2**30
_MOST_SKIPPING_ROWS = 20_000
_MOST_EVIDENCE = {Split.VALIDATION: 3000, Split.CALIBRATION: 50_000}  # rows that the checkpoint keeps


def fit_encoders(cases: Cases) -> list[Encoder]:
    """On the training rows and the pool alone."""
    encoders = []
    for modality in cases.modalities:
        rows = ((cases.split == Split.TRAIN) & cases.present[modality.name]).nonzero()[:, 0]
        require(len(rows), f"No training row has {quote(modality.name)}. Measure it for more rows.")
        with naming_cases(cases.table, cases.id_column):
            encoders.append(encoder_class(modality).fit(modality, cases.cells(modality, rows)))
        encoders[-1].fitted["results"] = modality.results_among_marks(cases.table)
    width = sum(encoder.width for encoder in encoders)
    require(
        4 * width * len(cases.table) <= MOST_FEATURE_BYTES,
        f"{len(cases.table):,} rows of {width:,} features pass the limit of 16 GiB. Use fewer rows or columns.",
    )
    return encoders


class Encoded:
    def __init__(self, cases: Cases, encoders: list[Encoder]) -> None:
        self.cases, self.encoders = cases, encoders
        self.labels = cases.labels.clone()
        self._features: dict[str, Tensor] = {}
        for encoder in encoders:
            missing = [name for name in encoder.modality.columns if name not in cases.table]
            known = not missing and encoder.modality.name in cases.present
            require(known, f"{source_of(cases.table)} lacks {quote(encoder.modality.name)} as the checkpoint has it.")

    @property
    def features(self) -> list[Tensor]:
        """For each modality, (cases, width); zero where it is absent."""
        return list(map(self.features_of, self.encoders))

    def features_of(self, encoder: Encoder) -> Tensor:
        if encoder.modality.name not in self._features:
            self._features[encoder.modality.name] = self._encode(encoder)
        return self._features[encoder.modality.name]

    @property
    def present(self) -> Tensor:
        """(modalities, cases)"""
        return torch.stack([self.cases.present[encoder.modality.name] for encoder in self.encoders])

    def forget(self, name: str) -> None:
        self._features.pop(name, None)

    def labelled(self, modalities: range) -> Tensor:
        """The training rows that have a label and these modalities."""
        usable = (self.cases.split == Split.TRAIN) & (self.labels != UNLABELLED)
        return (usable & self.present[modalities.start : modalities.stop].all(0)).nonzero()[:, 0]

    def lesson(self, stages: Stages, stage: int, skipping: bool = False) -> tuple[Rows, Rows]:
        """A stage's training and validation rows. With `skipping`, it also sees them with modalities imputed."""
        train, validation = self.labelled(stages.seen_by(stage)), self.held_out(Split.VALIDATION)
        name = quote(stages.names[stage])
        require(len(train), f"No labelled training row has all that stage {name} needs. Label or measure more rows.")
        first, second = (Rows(stages.inputs(stage, self.features, r), self.labels[r]) for r in (train, validation))
        if skipping and (patterns := _skips(stages.seen_by(stage))):
            again = train[:: len(train) // _MOST_SKIPPING_ROWS + 1]
            shares = [again[turn :: len(patterns)] for turn in range(len(patterns))]
            imputed = [stages.inputs(stage, self.features, *own) for own in zip(shares, patterns, strict=True)]
            first = Rows(torch.cat([first.features, *imputed]), self.labels[torch.cat([train, *shares])])
        return first, second

    def training_accuracy(self, stages: Stages) -> list[float]:
        accuracy = []
        for stage in range(len(stages.names)):
            rows = self.labelled(stages.seen_by(stage))
            rows = rows[:: len(rows) // 1000 + 1]
            guesses = stages.believe(stage, stages.inputs(stage, self.features, rows)).probabilities.argmax(1)
            accuracy.append((guesses == self.labels[rows]).double().mean().item())
        return accuracy

    def held_out(self, split: Split) -> Tensor:
        """In a random order, so that any first part of them is a fair sample."""
        rows = self.cases.rows(split)
        return rows[torch.randperm(len(rows), generator=seeds.generator(split.name))[: _MOST_EVIDENCE.get(split)]]

    def evidence(self, split: Split) -> Evidence:
        rows = self.held_out(split)
        return Evidence([features[rows] for features in self.features], self.labels[rows], self.cases.groups[rows])

    def factors(self) -> Tensor:
        rows = ((self.cases.split == Split.TRAIN) & self.present.all(0)).nonzero()[:, 0]
        rows = rows if len(rows) else self.cases.rows(Split.TRAIN)
        return fit_factors(torch.cat([features[rows[:: len(rows) // 5000 + 1]] for features in self.features], 1))

    def _encode(self, encoder: Encoder) -> Tensor:
        modality = encoder.modality
        rows = self.cases.present[modality.name].nonzero()[:, 0]
        if modality.kind == "image":
            return _embed(encoder, self.cases.images[modality.name], rows, len(self.labels))
        features = torch.zeros(len(self.labels), encoder.width)
        # Held-out rows with an unseen category are nothing to warn of: the promise is calibrated on them.
        with (
            naming_cases(self.cases.table, self.cases.id_column),
            catch_warnings(action="ignore", category=AlmaWarning),
        ):
            for chunk in rows.split(max(20_000_000 // encoder.width, 1)):
                features[chunk] = encoder(self.cases.cells(modality, chunk))
        return features


def _skips(seen: range) -> list[int]:
    """What a case has bought after one skip of up to three modalities: the six that end nearest the stage."""
    gaps = [(start, end) for end in reversed(seen[2:]) for start in range(max(end - 3, 1), end)]
    return [~(2**end - 2**start) for start, end in gaps[:6]]


def _embed(encoder: Encoder, stream: ImageStream, rows: Tensor, count: int) -> Tensor:
    """Each rank embeds its share. A frozen backbone's features stay beside the shards, for every later job."""
    weights = hashlib.blake2b(rows.numpy().tobytes() + str(count).encode(), digest_size=12)
    for tensor in encoder.state_dict().values():
        weights.update(tensor.cpu().numpy().tobytes())
    kept = stream.folder / f"features-{weights.hexdigest()}.npy"
    ranks = torch.distributed.is_initialized()
    found = [kept.exists()]
    if ranks:
        torch.distributed.broadcast_object_list(found)
    if found[0]:
        return torch.from_numpy(np.load(kept))
    features = torch.zeros(count, encoder.width)
    for images, own in stream.in_order(rows, 32):
        features[own] = encoder.embed(images)  # type: ignore[operator]
    if ranks:
        shared = features.to(next(encoder.parameters()).device)
        torch.distributed.all_reduce(shared)
        features = shared.cpu()
    if encoder.modality.training == "frozen" and not (ranks and torch.distributed.get_rank()):
        with replacing(kept) as draft:
            np.save(draft, features.numpy())
    return features
