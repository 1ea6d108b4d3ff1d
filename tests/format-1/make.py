"""How the folders beside this file were made, from generated data, with release 1.0.0 (commit b10d1db) installed.

They stand for what users have stored, so never make them again. `every-estimator` came with that release.
"""

import contextlib
import shutil
import sys
from pathlib import Path

import numpy as np
import own_estimators
import pandas as pd
import torch
import yaml
from lightning.pytorch import Callback, Trainer, seed_everything
from PIL import Image

import alma_lightning as alma
from alma_lightning.cli import main
from alma_lightning.job import runner

CLASSES = np.array(["ant", "bee", "fly"])
MODALITIES = [
    {"name": "look", "cost": 1, "columns": ["length", "colour", "seen"]},
    {"name": "scale", "cost": 3, "columns": ["weight"]},
    {"name": "lab", "cost": 10, "columns": ["gene_a", "gene_b"]},
]
SMALL = {"class_path": "DeepEnsemble", "init_args": {"members": 3, "hidden": [8], "epochs": 30, "learning_rate": 0.02}}
QUIET = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "max_epochs": -1}


def specimens(rows, seed):
    random = np.random.default_rng(seed)
    kind = random.integers(3, size=rows)

    def noisy(signal, noise):
        return (signal + noise * random.normal(size=rows)).round(2)

    return pd.DataFrame(
        {
            "specimen": [f"{seed}-{number}" for number in range(rows)],
            "kind": CLASSES[kind],
            "length": noisy(kind + 5, 0.5),
            "colour": random.choice(["red", "green", "blue"], rows),
            "seen": (pd.Timestamp("2024-01-01") + pd.to_timedelta(noisy(30 * kind, 60), "D")).strftime("%d/%m/%Y"),
            "weight": noisy(kind == 1, 0.5),
            "gene_a": noisy(kind == 0, 0.3),
            "gene_b": np.where(random.random(rows) < 0.1, np.nan, noisy(kind == 2, 0.3)),
        }
    )


def new_cases():
    """Some complete, some still to be measured, and some with a failed measurement."""
    cases = specimens(40, 1).drop(columns="kind").astype({"weight": object})
    cases.loc[20:29, ["weight", "gene_a", "gene_b"]] = np.nan
    cases.loc[30:, "weight"] = "failed"
    return cases


def decide(cases, checkpoint="out/alma.ckpt"):
    cases.to_csv("cases.csv", index=False)
    main(["predict", "--ckpt_path", checkpoint, "--input", "cases.csv", "--output", "decisions.csv"])


def keep_only_the_checkpoint():
    shutil.move("out/alma.ckpt", "alma.ckpt")
    shutil.rmtree("out")
    Path("table.csv").unlink()


def from_python(model, modalities=MODALITIES, table=None):
    (specimens(300, 0) if table is None else table).to_csv("table.csv", index=False)
    seed_everything(0)
    data = alma.TableDataModule("table.csv", "kind", modalities, id="specimen", cache="cache")
    Trainer(callbacks=[alma.ALMAController()], default_root_dir="out", **QUIET).fit(model, datamodule=data)


def default_ensemble():
    from_python(alma.Cascade(), MODALITIES[::2])
    decide(new_cases())
    keep_only_the_checkpoint()


def inherited_defaults():
    """Networks made in Python store none of the settings that they leave at their defaults."""
    estimators = [alma.DUQ(), alma.LaplaceNetwork(), alma.RandomForest(5)]
    from_python(alma.Cascade(0.1, "classwise", estimators))
    decide(new_cases())
    keep_only_the_checkpoint()


def own_estimator():
    estimators = [own_estimators.ClassMeans(), own_estimators.LinearEnsemble(2, learning_rate=0.05), "EvidentialKNN"]
    from_python(alma.Cascade(0.1, "answers", estimators, delta=0.2, max_cost=11))
    decide(new_cases())
    keep_only_the_checkpoint()


def estimator_alone():
    features = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    ensemble, trainer = alma.DeepEnsemble(1, epochs=5), Trainer(enable_checkpointing=False, **QUIET)
    ensemble.begin(alma.Rows(features, (features[:, 0] > 0).long()))
    trainer.fit(ensemble)
    trainer.save_checkpoint("ensemble.ckpt", weights_only=True)
    torch.save({"features": features, "probabilities": ensemble.predict(features).probabilities}, "beliefs.pt")


def photo_place_dna():
    random = np.random.default_rng(0)

    def collected(rows, seed, folder):
        table = specimens(rows, seed)[["specimen", "kind"]]
        kind = np.searchsorted(CLASSES, table.kind)
        Path(folder).mkdir()
        for number, own in enumerate(kind):
            colour = 60 + 25 * np.eye(3)[own] + random.normal(0, 25, 3)
            Image.new("RGB", (8, 8), tuple(colour.clip(0, 255).astype(int))).save(f"{folder}/{number}.png")
        return table.assign(
            file=[f"{folder}/{number}.png" for number in range(rows)],
            lat=(15 * kind + random.normal(0, 8, rows)).round(2),
            lon=random.uniform(-180, 180, rows).round(2),
            country=random.choice(["Peru", "Fiji"], rows),
            read=["".join(random.choice(list("ACGT" + "ACG"[own]), 80)) for own in kind],
        )

    photo = {"backbone": "test_efficientnet", "training": "scratch", "size": 32, "epochs": 12}
    modalities = [
        {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"]} | photo,
        {"name": "place", "cost": 2, "kind": "geo", "columns": ["lat", "lon", "country"]},
        {"name": "barcode", "cost": 9, "kind": "dna", "columns": ["read"], "k": 2, "alone": True},
    ]
    model = alma.Cascade(estimator=alma.DeepEnsemble(**SMALL["init_args"]), economise=False)
    from_python(model, modalities, collected(200, 0, "training"))
    cases = collected(16, 1, "photos")
    decide(cases)
    keep_only_the_checkpoint()
    shutil.rmtree("cache")
    shutil.rmtree("training")
    alma.TableDataModule("cases.csv", "kind", modalities[:1], id="specimen", cache="cache").prepare_data()
    for file in Path("cache/shards").iterdir():
        file.rename(f"shard{file.suffix}")
    shutil.rmtree("cache")


class Kill(Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step == 135:  # in the second stage of round 1
            raise KeyboardInterrupt


def write_job(table, **data):
    table.to_csv("table.csv", index=False)
    data = {"path": "table.csv", "label": "kind", "id": "specimen", "modalities": MODALITIES} | data
    job = {
        "trainer": {"default_root_dir": "out", "accelerator": "cpu"},
        "data": {"class_path": "TableDataModule", "init_args": data},
        "model": {"estimator": SMALL},
        "controller": {"rounds": 1, "labels_per_round": 20},
    }
    Path("job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))


def make_portable():
    saved = Path("out/config.yaml")
    saved.write_text(saved.read_text().replace(f"{Path.cwd()}/", ""))
    Path("out/.lock").unlink(missing_ok=True)


def killed_job():
    write_job(specimens(300, 0), initial_labels=40)
    runner.SAVE_EVERY = 0
    with contextlib.suppress(SystemExit):
        main(["fit", "--config", "job.yaml", "--trainer.callbacks", "__main__.Kill"])
    make_portable()
    main(["fit", "--config", "job.yaml", "--trainer.default_root_dir", "unbroken"])
    decide(new_cases(), "unbroken/alma.ckpt")
    shutil.rmtree("unbroken")


def waiting_job():
    table = specimens(300, 0)
    write_job(table.assign(kind=table.kind.where(table.index < 200)))
    main(["fit", "--config", "job.yaml"])
    shutil.copytree("out", "waiting")
    asked = pd.read_excel("out/labels/round-001.xlsx").id
    table.set_index("specimen").kind[asked].rename("label").rename_axis("id").to_csv("answers.csv")
    shutil.copy("answers.csv", "out/labels")
    main(["fit", "--config", "job.yaml"])
    decide(new_cases())
    shutil.rmtree("out")
    shutil.move("waiting", "out")
    make_portable()


if __name__ == "__main__":
    sys.argv[1:] = []
    torch.set_num_threads(1)
    makers = default_ensemble, inherited_defaults, own_estimator, estimator_alone, photo_place_dna
    for make in (*makers, killed_job, waiting_job):
        folder = Path(make.__name__.replace("_", "-"))
        folder.mkdir()
        with contextlib.chdir(folder):
            make()
