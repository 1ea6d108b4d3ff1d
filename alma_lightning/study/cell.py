"""Training and scoring one cell."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer, seed_everything

from alma_lightning import seeds
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Split
from alma_lightning.controller import ALMAController
from alma_lightning.datamodules import TableDataModule
from alma_lightning.devices import device_named
from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.intervals import mean
from alma_lightning.policy import Cohort, ListedPolicy, walk
from alma_lightning.study.plan import Cell, Study
from alma_lightning.training import tasks
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.folder import LAST
from alma_lightning.training.job import Job
from alma_lightning.training.together import fit_together, quiet_trainer

Tables = dict[str, list[dict[str, Any]]]
_CASES_KEPT = 500  # of the first repeat, for the scatter and the traces


def run_cell(study: Study, cell: Cell, data: TableDataModule, seed: int, accelerator: str, scratch: Path) -> Tables:
    data.initial_labels, fitted, learners = cell.size, [], []
    device = device_named(accelerator)
    for repeat in cell.repeats:
        seed_everything(seed + repeat, verbose=False)
        data.setup("fit")
        cascade = study.cascade(cell.methods[0])
        model, store = cascade.plan.build(data.cases, device)
        if any(encoder.trainable for encoder in model.encoders):
            job = _fit_as_a_job(cascade, data, accelerator, scratch / str(repeat))
            model, store = job.model, job.store
        else:
            model.to(device)
            for task in tasks.round_of(model):
                learners.append(tasks.begin(task, model, store, seeds.derive(seed + repeat, task.number)))
        fitted.append((repeat, model, store))
    fit_together(learners)
    tables: Tables = defaultdict(list)
    for repeat, model, store in fitted:
        model.predictor.conclude(store.training_data())
        for method in cell.methods:
            model.predictor.measure = method.measure
            for table, row in _score(model, store, cases=_CASES_KEPT if repeat == 0 else 0):
                tables[table].append({"method": method.name, "size": cell.size, "repeat": repeat} | row)
    return tables


def _fit_as_a_job(cascade: Cascade, data: TableDataModule, accelerator: str, folder: Path) -> Job:
    """A backbone trains for long, and cannot be stacked. As a job of its own, it resumes."""
    controller = ALMAController()
    trainer = Trainer(callbacks=controller, default_root_dir=folder, **quiet_trainer(accelerator))
    trainer.fit(cascade, datamodule=data, ckpt_path=folder / LAST if (folder / LAST).exists() else None)
    return controller.job


def _score(model: FittedModel, store: FeatureStore, cases: int) -> Iterator[tuple[str, dict[str, Any]]]:
    classes = len(model.classes)
    calibration = Cohort.of(model.predictor, store.complete_rows(Split.CALIBRATION)).remembering()
    test = Cohort.of(model.predictor, store.complete_rows(Split.TEST))
    policy, paper = ListedPolicy.plain(model.prices, classes), guarantee_for(model.terms)
    calibrating, routes = walk(calibration, policy, paper), walk(test, policy, paper)  # each step is a stage
    for guarantee in (paper, guarantee_for(replace(model.terms, guarantee="cascade"))):  # they score alike
        end = guarantee.outcome(routes, guarantee.calibrate(calibrating, calibrating))
        figures = {"coverage": mean(end.covered), "answered": mean(end.answered), "mean_cost": mean(end.cost)}
        yield "cascades", {"guarantee": guarantee.terms.guarantee} | figures
    beliefs = routes.beliefs
    right = beliefs.probabilities.argmax(2) == routes.label_place  # (stages, rows)
    sizes = routes.sets(paper.calibrate(calibrating, calibrating), slice(None), slice(None)).sum(2)
    reliable, epistemic = sizes == 1, beliefs.epistemic >= beliefs.aleatoric
    ids = store.cases.ids.iloc[store.held_out(Split.TEST)[:cases].numpy()]
    counts = {
        "right": right,
        "reliable": reliable,
        "reliable_right": reliable & right,
        "rejected_eu": ~reliable & epistemic,
        "rejected_au": ~reliable & ~epistemic,
    }
    for stage, name in enumerate(model.names):
        yield "stages", {"stage": name, "rows": len(test.labels)} | {k: int(v[stage].sum()) for k, v in counts.items()}
        recall = test.labels.bincount(right[stage].double(), classes) / test.labels.bincount(minlength=classes)
        for label, value in zip(model.classes, recall.tolist(), strict=True):
            yield "recall", {"stage": name, "class": label, "recall": value}
        columns = (part[stage].tolist() for part in (sizes, beliefs.aleatoric, beliefs.epistemic))
        for case, size, au, eu in zip(ids, *columns, strict=False):
            yield "uncertainty", {"stage": name, "id": case, "set_size": size, "aleatoric": au, "epistemic": eu}
