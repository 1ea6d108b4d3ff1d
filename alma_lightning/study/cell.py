"""Training and scoring one cell."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, seed_everything

from alma_lightning import seeds
from alma_lightning.acquisition.calibration import certify
from alma_lightning.acquisition.policy import Policy, outcome, walk
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Split
from alma_lightning.controller import ALMAController
from alma_lightning.encoded import Encoded
from alma_lightning.estimators.together import fit_together, quiet_trainer
from alma_lightning.job.folder import LAST
from alma_lightning.study.plan import Cell, Study

Tables = dict[str, list[dict[str, Any]]]
_CASES_KEPT = 500  # of the first repeat, for the scatter and the traces


def run_cell(study: Study, cell: Cell, data: Any, seed: int, accelerator: str, scratch: Path) -> Tables:
    data.initial_labels, fitted, learners = cell.size, [], []
    for repeat in cell.repeats:
        seed_everything(seed + repeat, verbose=False)
        model = study.cascade(cell.methods[0])
        if any(modality.kind == "image" and modality.training != "frozen" for modality in data.modalities):
            encoded = _fit_as_a_job(model, data, accelerator, scratch / str(repeat))
        else:
            data.setup("fit")
            encoded = model._build(
                data.cases, torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
            )
            for stage, estimator in enumerate(model._stages.estimators):
                estimator.begin(*encoded.lesson(model._stages, stage), seed=seeds.derive(seed + repeat, stage))
            learners += model._stages.estimators
        fitted.append((repeat, model, encoded))
    fit_together(learners, accelerator)
    tables: Tables = defaultdict(list)
    for repeat, model, encoded in fitted:
        for method in cell.methods:
            model._stages.measure = method.measure
            for table, row in _score(model, encoded, cases=_CASES_KEPT if repeat == 0 else 0):
                tables[table].append({"method": method.name, "size": cell.size, "repeat": repeat} | row)
    return tables


def _fit_as_a_job(model: Cascade, data: Any, accelerator: str, folder: Path) -> Encoded:
    """A backbone trains for long, and cannot be stacked. As a job of its own, it resumes."""
    controller = ALMAController()
    trainer = Trainer(callbacks=controller, default_root_dir=folder, **quiet_trainer(accelerator))
    trainer.fit(model, datamodule=data, ckpt_path=folder / LAST if (folder / LAST).exists() else None)
    return controller._encoded


def _score(model: Cascade, encoded: Encoded, cases: int) -> Iterator[tuple[str, dict[str, Any]]]:
    stages, classes = model._stages, len(model._stages.classes)
    calibration, test = (stages.sample(encoded.evidence(split)) for split in (Split.CALIBRATION, Split.TEST))
    plain = {name: Policy.plain(name, stages.costs, classes) for name in ("stage", "cascade")}
    policies = {name: certify(policy, model._terms, calibration, calibration) for name, policy in plain.items()}
    journey = walk(plain["stage"], len(test.labels), test.believe)
    for guarantee, policy in policies.items():
        end = outcome(journey.routes(test.labels), policy.thresholds, policy.costs)
        means = torch.stack([end.covered, end.answered, end.cost]).mean(1).tolist()
        yield (
            "cascades",
            {"guarantee": guarantee} | dict(zip(("coverage", "answered", "mean_cost"), means, strict=True)),
        )
    right = journey.probabilities.argmax(2) == test.labels  # (stages, rows)
    sizes = (journey.scores <= policies["stage"].thresholds[:, None]).sum(2)
    reliable, epistemic = sizes == 1, journey.epistemic >= journey.aleatoric
    ids = encoded.cases.ids.iloc[encoded.held_out(Split.TEST)[:cases].numpy()]
    for stage, name in enumerate(stages.names):
        counts = {
            "right": right,
            "reliable": reliable,
            "reliable_right": reliable & right,
            "rejected_eu": ~reliable & epistemic,
            "rejected_au": ~reliable & ~epistemic,
        }
        yield "stages", {"stage": name, "rows": len(test.labels)} | {k: int(v[stage].sum()) for k, v in counts.items()}
        recall = test.labels.bincount(right[stage].double(), classes) / test.labels.bincount(minlength=classes)
        for label, value in zip(stages.classes, recall.tolist(), strict=True):
            yield "recall", {"stage": name, "class": label, "recall": value}
        columns = (part[stage].tolist() for part in (sizes, journey.aleatoric, journey.epistemic))
        for case, size, au, eu in zip(ids, *columns, strict=False):
            yield "uncertainty", {"stage": name, "id": case, "set_size": size, "aleatoric": au, "epistemic": eu}
