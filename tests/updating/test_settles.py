"""A trusted modality labels cases for the cheaper ones."""

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import ALMAController, Cascade
from alma_lightning.labelling.labeller import Labeller
from alma_lightning.references.index import Index
from alma_lightning.references.settling import plain_matches
from tests.support import config, fit, source, succeeds
from tests.updating.use import predicted, track_of, update

MODALITIES = [
    {"name": "photo", "cost": 1, "columns": ["look_*"]},
    {"name": "barcode", "cost": 40, "columns": ["read"], "kind": "dna", "settles": True},
]


def beetles(rows, seed, species=range(4)):
    """It takes many rows to learn the looks, and one to learn a read."""
    genomes, looks = (
        np.random.default_rng(0).choice(list("ACGT"), (9, 300)),
        np.random.default_rng(1).normal(size=(9, 40)),
    )
    random = np.random.default_rng(seed + 10)
    kinds = random.choice(species, rows)
    reads = np.where(random.random((rows, 300)) < 0.002, "A", genomes[kinds])
    table = pd.DataFrame(0.4 * looks[kinds] + random.normal(size=(rows, 40))).add_prefix("look_")
    named = {"specimen": [f"{seed}-{row}" for row in range(rows)], "kind": [f"species {kind}" for kind in kinds]}
    return table.assign(**named, read=list(map("".join, reads)))


def test_a_plain_match_is_near_one_class_and_far_from_the_others():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(400) % 2
    apart, mixed = (gap * labels[:, None] + torch.randn(400, 1, generator=generator) for gap in (20, 0))
    queries = torch.tensor([[0.1], [20.1], [10], [90]])
    assert plain_matches(Index, (apart, labels, torch.arange(400)), queries).tolist() == [0, 1, -1, -1]
    named = plain_matches(Index, (mixed, labels, torch.arange(400)), torch.randn(200, 1, generator=generator))
    assert (named >= 0).double().mean() < 0.05


def job(table, modalities=MODALITIES):
    estimators = [{"class_path": "DeepEnsemble", "init_args": {"hidden": [16], "epochs": 30}}, "NearestReference"]
    model = {"estimator": estimators, "audit": 0.3, "order": "adaptive", "alpha": 0.1}
    return config(table, model, modalities=modalities, calibration="cross", test=0)


def test_a_fits_unlabelled_rows_are_named_by_their_reads_and_never_calibrate():
    table, new = beetles(500, 0), beetles(500, 1)
    table = pd.concat([table.assign(kind=table.kind.where(table.index < 40, "")), beetles(20, 2, [7]).assign(kind="")])

    def accuracy(modalities):
        said = succeeds("fit", "--config", job(table, modalities)).out
        model = Cascade.load_from_checkpoint("out/alma.ckpt")
        return (model.beliefs(new, "photo").iloc[:, :4].idxmax(axis=1) == new.kind).mean(), model.fitted, said

    without = accuracy([MODALITIES[0], MODALITIES[1] | {"settles": False}])[0]
    right, model, said = accuracy(MODALITIES)
    learnt = model.held_out.learnt
    assert right > without + 0.05 and "the model's own" in said and "disagrees with it" in said
    assert (
        440 < len(learnt.labels) <= 500 and len(model.held_out.calibration.labels) <= 40 == learnt.present[:, 1].sum()
    )
    truth = table.assign(kind=beetles(500, 0).kind).set_index("specimen").kind[learnt.ids]
    assert np.array(model.classes)[learnt.labels].tolist() == truth.tolist()


@pytest.mark.slow
def test_reads_label_the_audits_and_a_person_what_they_cannot_name():
    succeeds("fit", "--config", job(beetles(200, 0)))
    later = pd.concat([beetles(150, 1), beetles(30, 2, [7])], ignore_index=True)
    decided = predicted("out/alma.ckpt", later)
    is_audit, is_new = decided.audit == "yes", later.kind == "species 7"
    is_read = is_audit | decided.bought.str.contains("barcode")
    later.assign(kind="", read=later.read.where(is_read, "")).to_csv("later.csv", index=False)
    said = succeeds(*update("out/alma.ckpt", "new.ckpt", "--decisions", "decisions.csv")).out
    track = track_of("new.ckpt")
    assert "the model's own" in said and "Have a person label them" in said and not track.settled[is_new].any()
    assert track.settled[is_read & ~is_new].double().mean() > 0.9 and track.pending[is_audit & is_new].all()
    assert (
        track.wrong[track.settled].tolist()
        == (decided.label != later.kind)[track.settled.numpy()].where(decided.label != "", False).tolist()
    )
    later[["specimen"]].assign(kind="").to_csv("ids.csv", index=False)
    succeeds(*update("new.ckpt", "same.ckpt", cases="ids.csv"))
    assert track_of("same.ckpt").outcomes.equal(track.outcomes)
    first = later[is_read & is_new].index[:1]
    later.assign(kind=later.kind.where(later.index.isin(first), ""), read=later.read.where(is_read, "")).to_csv(
        "later.csv", index=False
    )
    assert '"species 7"' in succeeds(*update("new.ckpt", "newer.ckpt")).out
    succeeds(*update("newer.ckpt", "newest.ckpt"))
    assert track_of("newest.ckpt").settled[is_read & is_new].sum() >= 0.7 * (is_read & is_new).sum() - 1 > 0


def test_a_bought_label_replaces_the_models_own():
    table, controller = beetles(200, 0), ALMAController()
    data = source(table.assign(kind=table.kind.where(table.index < 100, "")), modalities=MODALITIES)
    model = fit(data, controller=controller, alpha=0.2)
    store = controller.job.store
    row = int(store.settled_by.any(1).nonzero()[0])
    other = (int(store.labels[row]) + 1) % 4
    Labeller(model.fitted, store, None, None).apply({store.cases.ids.iloc[row]: {"label": other, "price": 1}})
    store.settle()
    assert store.labels[row] == other
