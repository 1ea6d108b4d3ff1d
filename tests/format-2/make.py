"""How the folders beside this file were made, from generated data, with release 1.1.0. Never run it again."""

import os
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
import transformers
from lightning.pytorch import Callback
from tokenizers import Tokenizer, models, pre_tokenizers

from alma_lightning import DUQ, Cascade, DeepEnsemble, LaplaceNetwork, RandomForest, Rows, ScikitClassifier, load
from alma_lightning import TableDataModule as Table
from alma_lightning.training import job as jobs
from tests import own_parts
from tests.datamodules.test_images import SCRATCH, paint
from tests.modalities.test_own_encoders import NOTE, SIGNAL, signals
from tests.policy.test_adaptive import FORKED, forked
from tests.references.test_species import DNA, PLACE, RANKS, insects
from tests.release.classifiers import ORDINARY
from tests.support import CLASSES, MODALITIES, alma, config, fit, specimens, succeeds

HERE = Path(__file__).parent.absolute()
SMALL = {"hidden": [8], "epochs": 20, "learning_rate": 0.02}
ERROR_COSTS = {"1": 20, "NA": 20, "bee": 90}


def store(name, checkpoint, cases):
    (HERE / name).mkdir(exist_ok=True)
    shutil.copy(checkpoint, HERE / name / "alma.ckpt")
    cases.to_parquet(HERE / name / "cases.parquet")
    load(checkpoint).decide(cases).to_parquet(HERE / name / "decisions.parquet")


def keep(name, data, cases, **model):
    fit(data, name, **model)
    store(name, f"{name}/alma.ckpt", cases)


def new_cases():
    """Some still lack a measurement, and in some one has failed."""
    cases = specimens(60, 1).astype("str")
    cases.loc[40:49, ["gene_a", "gene_b"]] = ""
    cases.loc[50:, "weight"] = "failed"
    return cases


def adaptive_strata():
    data = Table(forked(600), "kind", FORKED, strata="side")
    terms = {"guarantee": "classwise", "alpha": {"0": 0.06, "1": 0.1}}
    keep("adaptive-strata", data, forked(30, 1), order="adaptive", estimator=DeepEnsemble(3, hidden=[16]), **terms)


def species():
    data = Table(insects(24, 8, letters=160), "species", [PLACE, DNA], ranks=RANKS)
    keep("species", data, insects(30, 1, seed=1, letters=160), estimator="NearestReference", novelty=0.05)


def own():
    modalities = [MODALITIES[0], SIGNAL | {"encoder": own_parts.Convolution, "epochs": 3}, NOTE | {"columns": ["word"]}]
    estimators = [DeepEnsemble(2, network=own_parts.Residual, epochs=20), "EvidentialKNN", DeepEnsemble(3, hidden=[16])]
    terms = {"guarantee": "none", "error_costs": ERROR_COSTS}
    keep("own-parts", Table(signals(200), "kind", modalities), signals(20, 1), estimator=estimators, **terms)


def guarantees():
    """Every guarantee under both orders, with strata where it takes them."""
    terms = {
        "cascade": {"alpha": 0.1, "strata": "colour"},
        "classwise": {"alpha": {"1": 0.1, "NA": 0.2, "bee": 0.1}},
        "answers": {"alpha": 0.15},
        "stage": {},
        "none": {"error_costs": ERROR_COSTS},
    }
    for order in ("listed", "adaptive"):
        fit(Table(specimens(), "kind", MODALITIES), order, order=order, estimator=DeepEnsemble(2, **SMALL))
        for guarantee in terms.keys() - ({"stage"} if order == "adaptive" else set()):
            name = f"{order}-{guarantee}"
            flags = [part for key, value in terms[guarantee].items() for part in (f"--{key}", value)]
            files = ["--ckpt_path", f"{order}/alma.ckpt", "--output", f"{name}.ckpt"]
            succeeds("calibrate", *files, "--guarantee", guarantee, *flags)
            store(name, f"{name}.ckpt", new_cases())
    succeeds("export", "--ckpt_path", "adaptive-cascade.ckpt", "--output", "exported.ckpt")
    store("exported", "exported.ckpt", new_cases())


def floored():
    """Under `classwise`, steps that are too unsure to answer do not count, and dear ones count for less."""
    terms = {"order": "adaptive", "guarantee": "classwise", "alpha": 0.05}
    for seed in range(20):
        table = specimens(1500)
        table.loc[::15, ["gene_a", "gene_b"]] = table.loc[::15, ["gene_b", "gene_a"]].to_numpy()  # mixed-up samples
        data = Table(table, "kind", MODALITIES)
        model = fit(data, "floored", seed=seed, estimator=DeepEnsemble(2, **SMALL), **terms)
        if model.fitted.calibrated.policy.discount is not None:
            return store("floored", "floored/alma.ckpt", new_cases())
    raise AssertionError


def panel():
    """The plan is one fixed panel of two modalities."""
    table = forked(500).assign(kind=lambda table: (table.side ^ (table.left > 0.5)).astype(str))
    data = Table(table, "kind", FORKED)
    model = fit(data, "panel", order="adaptive", estimator=DeepEnsemble(2, hidden=[16]))
    assert model.metrics["chosen"] | {"predictor": ""} == {
        "policy": "panel",
        "modalities": ["left", "side"],
        "predictor": "",
    }
    cases = forked(36, 1).astype("str")
    for place, (column, cell) in enumerate([("left", ""), ("side", ""), ("left", "failed"), ("side", "failed")]):
        cases.loc[place::6, column] = cell
    store("panel", "panel/alma.ckpt", cases)


def small_language_model(folder):
    words = {word: place for place, word in enumerate(["[UNK]", "word", *CLASSES])}
    tokenizer = Tokenizer(models.WordLevel(words, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    transformers.BertModel(transformers.BertConfig(vocab_size=5, max_position_embeddings=16, **sizes)).save_pretrained(
        folder
    )


def every_kind():
    """Each kind under another estimator. The photos are named from the fixture's own folder."""

    def cases(rows, seed):
        table, random = signals(rows, seed), np.random.default_rng(seed)
        kinds = table.kind.map(CLASSES.index)
        return table.assign(
            signal=[each[:8] for each in table.signal],
            lat=kinds + 2 * random.normal(size=rows),
            file=[f"photos/{shade}.png" for shade in kinds.where(random.random(rows) < 0.5, 3)],
            read=["".join(random.choice(list("ACGT" + "A" * kind), 60)) for kind in kinds],
            said=table.word.where(random.random(rows) < 0.4, "word"),
        )

    for shade in range(4):
        paint(f"photos/{shade}.png", shade, np.random.default_rng(shade))
    small_language_model("language")
    modalities = [
        {"name": "place", "cost": 1, "kind": "geo", "columns": ["lat"]},
        SIGNAL,
        {"name": "colour", "cost": 2, "columns": ["colour"]},
        {"name": "dna", "cost": 3, "kind": "dna", "columns": ["read"], "k": 2},
        SCRATCH | {"cost": 4, "epochs": 1},
        {"name": "said", "cost": 5, "kind": "text", "columns": ["said"], "options": {"model": "language"}},
        NOTE | {"cost": 6, "columns": ["word"]},
    ]
    estimators = [
        RandomForest(4),
        "EvidentialKNN",
        LaplaceNetwork(samples=5, **SMALL),
        DUQ(centroid_size=4, **SMALL),
        ScikitClassifier(members=2),
        DeepEnsemble(2, **SMALL),
        DeepEnsemble(2, **SMALL),
    ]
    data = Table(cases(200, 0), "kind", modalities, cache="cache")
    keep("every-kind", data, cases(40, 1), estimator=estimators, economise=False, alpha=0.03)
    shutil.copytree("photos", HERE / "every-kind" / "photos")


def classifiers():
    """What a ScikitClassifier puts into a checkpoint, for each ordinary classifier, with what it then believed."""
    features = torch.randn(75, 3, generator=torch.Generator().manual_seed(0))
    saved = {}
    for name, classifier in ORDINARY.items():
        for classes, labels in {3: features.argmax(1), 2: (features[:, 0] > 0).long()}.items():
            estimator = ScikitClassifier(classifier, members=1)
            estimator.begin(Rows(features[:60], labels[:60]))
            estimator.conclude()
            saved[f"{name}, {classes} classes"] = {
                "settings": estimator.settings,
                "weights": estimator.state_dict(),
                "probabilities": estimator.predict(features[60:]).probabilities,
            }
    torch.save({"features": features[60:], "classifiers": saved}, "classifiers.pt")
    shutil.make_archive(str(HERE / "classifiers"), "gztar", base_dir="classifiers.pt")


class Kill(Callback):
    """In the second round, in the middle of an epoch."""

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if len(model.record.history["rounds"]) == 1 and model.learner.progress["epoch"] == 1:
            raise SystemExit


def killed_job():
    (HERE / "killed-job").mkdir()
    with chdir(HERE / "killed-job"):
        controller = {"rounds": 1, "labels_per_round": 20}
        job = config(specimens(300), {"order": "adaptive"}, controller, initial_labels=40)
        jobs.SAVE_EVERY = 0
        with suppress(SystemExit):
            alma("fit", "--config", job, "--trainer.callbacks", "__main__.Kill")
        saved = Path("out/config.yaml")
        saved.write_text(saved.read_text().replace(f"{Path.cwd()}/", ""))
        Path("out/.lock").unlink(missing_ok=True)
        succeeds("fit", "--config", job, "--trainer.default_root_dir", "unbroken")
        new_cases().to_parquet("cases.parquet")
        Cascade.load_from_checkpoint("unbroken/alma.ckpt").decide(pd.read_parquet("cases.parquet")).to_parquet(
            "decisions.parquet"
        )
        shutil.rmtree("unbroken")


if __name__ == "__main__":
    makers = [adaptive_strata, species, own, guarantees, floored, panel, every_kind, classifiers, killed_job]
    chosen, sys.argv[1:] = sys.argv[1:], []
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for make in makers:
            if make.__name__ in chosen:
                make()
