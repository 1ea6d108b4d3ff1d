"""The LightningModule that users fit, save and ask."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import checkpoint as checkpoints
from alma_lightning import drift, seeds
from alma_lightning.acquisition.calibration import certify, require_enough_rows
from alma_lightning.acquisition.economy import choose_policy
from alma_lightning.acquisition.ordering import cheapest_order
from alma_lightning.acquisition.policy import Policy, Terms
from alma_lightning.cases import Cases, Split
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.decisions import Acquire, Desk
from alma_lightning.encoded import Encoded, fit_encoders
from alma_lightning.errors import quote, require, require_choice, warn
from alma_lightning.estimators import Estimator
from alma_lightning.estimators.base import LeanModule
from alma_lightning.estimators.names import find
from alma_lightning.evaluation import evaluate, frontier
from alma_lightning.stages import Evidence, Stages
from alma_lightning.uncertainty import MEASURES


class Cascade(LeanModule):
    """Stages that buy one modality after another, until a conformal set holds one class.

    Args:
        alpha: The error that the promise allows.
        guarantee: What is promised. cascade: the final set holds the class. classwise: it does so within every
            class. answers: at most alpha of the answers are wrong. stage: the paper's, which covers each stage alone.
        estimator: DeepEnsemble, LaplaceNetwork, DUQ, RandomForest, EvidentialKNN or your own; or one per stage.
        measure: How to split uncertainty. DUQ and EvidentialKNN bring their own.
        delta: The chance that the answers guarantee fails.
        max_cost: The most to spend on one case.
        abstention_cost: What an unanswered case costs you. Null means twice the price of all modalities.
        economise: Let validation rows choose per-stage thresholds, skipped modalities and early abstention.
        reorder: Let validation rows choose the order of the modalities.
    """

    def __init__(
        self,
        alpha: float = 0.05,
        guarantee: Guarantee = "cascade",
        estimator: Estimator | str | list[Estimator | str] = "DeepEnsemble",
        measure: Literal["entropy", "variance", "credal"] = "entropy",
        delta: float = 0.05,
        max_cost: float | None = None,
        abstention_cost: float | None = None,
        economise: bool = True,
        reorder: bool = False,
    ) -> None:
        super().__init__()
        self._terms = Terms(alpha, guarantee, delta, max_cost, abstention_cost, economise)
        given = estimator if isinstance(estimator, list) else [estimator]
        self._templates = [find(each)() if isinstance(each, str) else each for each in given]
        require_choice("measure", measure, MEASURES)
        require(
            measure == "entropy" or not all(each.own_measure for each in self._templates),
            f"The {measure} measure needs members, and {' and '.join({type(t).__name__ for t in self._templates})} "
            "brings its own measure. Leave `measure` out, or use DeepEnsemble, LaplaceNetwork or RandomForest.",
        )
        self._measure, self._reorder = measure, reorder
        self._stages: Stages
        self._policy: Policy | None = None
        self._evidence: list[Evidence] = []  # validation and calibration rows
        self._id_column: str | None = None
        self._history: dict[str, Any] = {"rounds": []}
        self._split: dict[str, Any] = {}  # which rows went where
        self._ledger: dict[str, dict[str, Any]] = {}  # the labels that were bought
        self._learning: list[Any] = [None]  # in a list, or torch would save the learner's weights twice
        self.metrics: dict[str, Any] = {}

    def decide(self, cases: pd.DataFrame, acquire: Acquire | None = None) -> pd.DataFrame:
        """One decision for each row: answer, acquire or abstain.

        `acquire` maps a modality to a function. It gets the rows that need the modality and lack it, and returns
        their values; an empty one means that the measurement failed.
        """
        desk = self._desk(acquire)
        decisions = desk.decide(cases)
        self._warn_of_drift(desk)
        return decisions

    def recalibrate(self, costs: Mapping[str, float] | None = None, **terms: Any) -> Self:
        """Change prices, alpha, guarantee, delta, max_cost, abstention_cost or economise, without retraining."""
        self._require_policy()
        stages, costs = self._stages, costs or {}
        stages.require_known(costs)
        modalities = [replace(each, cost=costs.get(each.name, each.cost)) for each in stages.modalities]
        self._calibrate(replace(self._terms, **terms), stages.costs.new_tensor([each.cost for each in modalities]))
        for encoder, modality in zip(stages.encoders, modalities, strict=True):
            encoder.modality = modality
        self.metrics = {}
        return self

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, map_location: Any = "cpu") -> Self:  # type: ignore[override]
        """Runs no code from the file, and needs no network."""
        path, model = Path(checkpoint_path), cls()
        checkpoint = checkpoints.load(path)
        with checkpoints.reading(path):
            model.on_load_checkpoint(checkpoint)
            model.load_state_dict(checkpoint["state_dict"])
        return model.to(map_location)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["alma"] = {
            "format": checkpoints.FORMAT,
            "terms": checkpoints.plain_data(asdict(self._terms)),
            "stages": self._stages.describe(),
            "policy": self._policy and asdict(self._policy),
            "evidence": [each._asdict() for each in self._evidence],
            "id_column": self._id_column,
            "history": self._history,
            "split": self._split,
            "ledger": self._ledger,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint["alma"]
        self._terms, self._stages = Terms(**saved["terms"]), Stages.rebuild(saved["stages"])
        self._policy = saved["policy"] and Policy(**saved["policy"])
        self._evidence = [Evidence(**each) for each in saved["evidence"]]
        self._id_column, self._history = saved["id_column"], saved["history"]
        self._split, self._ledger = saved["split"], saved["ledger"]

    def setup(self, stage: str) -> None:
        driven = stage != "fit" or hasattr(self, "_stages")
        require(driven, "A Cascade is fitted by its controller: Trainer(callbacks=[ALMAController()]).")

    @property
    def _learner(self) -> Any:
        """What the controller has set to train."""
        return self._learning[0]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (self._learner or self._stages.estimators[0]).configure_optimizers()

    def _batches(self) -> Iterable[Any]:
        return self._learner.batches() if self._learner else ()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # a learner's batches are there already

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        return self._learner.training_step(batch, batch_index)

    def test_step(self, batch: Any, batch_index: int) -> None:
        self._require_policy()
        cases = self.trainer.datamodule._recall(self._split, newcomers=Split.TEST)  # type: ignore[attr-defined]
        require(len(cases.rows(Split.TEST)), "No row is fit to test on: labelled, complete, and unused by `fit`.")
        self._evaluate(Encoded(cases, self._stages.encoders))
        self.log_dict(self._scalars(), batch_size=1, sync_dist=True)

    def _build(self, cases: Cases, device: torch.device) -> Encoded:
        templates, count = self._templates, len(cases.modalities)
        require(len(templates) in (1, count), f"There are {len(templates)} estimators for {count} modalities.")
        require_enough_rows(self._terms, cases.groups[cases.rows(Split.CALIBRATION)])
        with seeds.seeded(seeds.global_seed(), "build"):
            encoded = Encoded(cases, [encoder.to(device) for encoder in fit_encoders(cases)])
            order = self._order(encoded) if self._reorder else range(count)
            encoded.encoders = [encoded.encoders[place] for place in order]
            chosen = [templates[place % len(templates)] for place in order]
            estimators = [type(template)(**template.settings) for template in chosen]
            self._stages = Stages(encoded.encoders, estimators, cases.classes, self._measure)
        self._require_affordable(self._terms, self._stages.costs)
        self._policy, self._evidence, self._id_column, self._history = None, [], cases.id_column, {"rounds": []}
        self._ledger = {}
        return encoded

    def _order(self, encoded: Encoded) -> list[int]:
        rows, validation = encoded.labelled(range(len(encoded.encoders))), encoded.evidence(Split.VALIDATION)
        rows = rows[torch.randperm(len(rows))]
        costs, train = [e.modality.cost for e in encoded.encoders], [features[rows] for features in encoded.features]
        return cheapest_order(costs, self._terms.alpha, train, encoded.labels[rows], *validation[:2])

    @staticmethod
    def _require_affordable(terms: Terms, costs: Tensor) -> None:
        require((terms.max_cost or torch.inf) >= costs[0], f"max_cost must cover the first modality: {costs[0]:g}.")

    def _calibrate(self, terms: Terms, costs: Tensor) -> None:
        self._require_affordable(terms, costs)
        validation, calibration = map(self._stages.sample, self._evidence)
        policy = choose_policy(terms, costs, len(self._stages.classes), validation)
        self._policy, self._terms = certify(policy, terms, validation, calibration), terms

    def _forecast(self) -> dict[str, Any]:
        """What can be said without test rows."""
        assert self._policy
        stages, (validation, calibration) = self._stages, self._evidence
        counts = calibration.labels.bincount(minlength=len(stages.classes)).tolist()
        return self._history | {
            "terms": checkpoints.plain_data(asdict(self._terms)),
            "calibration_rows": dict(zip(stages.classes, counts, strict=True)),
            "calibration_groups": len(calibration.groups.unique()),
            "validation_rows": len(validation.labels),
            "frontier": frontier(self._policy, self._terms, stages.sample(validation)),
            "test": {"rows": 0},
            "stages": [{"name": name} for name in stages.names],
            "classes": [],
        }

    def _evaluate(self, encoded: Encoded) -> None:
        assert self._policy
        tested = evaluate(self._stages, self._policy, encoded) if len(encoded.cases.rows(Split.TEST)) else {}
        self.metrics = self._forecast() | tested | {"notes": encoded.cases.notes}

    def _scalars(self) -> dict[str, float]:
        parts = {"test": self.metrics["test"]} | {f"stage/{each['name']}": each for each in self.metrics["stages"]}
        parts |= {f"class/{each['name']}": each for each in self.metrics["classes"]}
        return {
            f"{p}/{k}": float(v) for p, part in parts.items() for k, v in part.items() if isinstance(v, int | float)
        }

    def _require_policy(self) -> Policy:
        require(self._policy, "This cascade is not calibrated yet. Let `fit` finish, and use its alma.ckpt.")
        assert self._policy
        return self._policy

    def _desk(self, acquire: Acquire | None = None) -> Desk:
        policy = self._require_policy()  # first: a cascade that was never fitted has no stages
        return Desk(self._stages, policy, self._id_column, acquire)

    def _warn_of_drift(self, desk: Desk) -> None:
        if desk.seen and drift.look_unlike(torch.cat(desk.seen), self._evidence[1].features[0]):
            name = quote(self._stages.names[0])
            warn(f"These cases look unlike the calibration rows in {name}, so the promise may not hold for them.")
