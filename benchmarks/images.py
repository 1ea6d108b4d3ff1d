"""K-mers, shards and frozen features. Real barcodes and photos; the photos are listed many times over for size."""

import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.feature_extraction.text import CountVectorizer

from alma_lightning import ALMAController, TableDataModule
from alma_lightning.modalities.kinds.dna import count_kmers, letters_of
from benchmarks import data
from benchmarks.common import fit, measured, race


def kmers():
    reads = pd.read_csv(data.folder() / "barcodes" / "barcodes.csv.gz").sequence
    gapless = reads.str.replace("-", "").tolist()
    for k in (3, 5):
        names = [np.base_repr(code, 4).zfill(k).translate(str.maketrans("0123", "acgt")) for code in range(4**k)]
        peer = CountVectorizer(analyzer="char", ngram_range=(k, k), vocabulary=names)
        assert np.array_equal(count_kmers(letters_of(reads), k, np.arange(4**k)), peer.transform(gapless).toarray())
        times = race(
            2,
            ours=lambda k=k: count_kmers(letters_of(reads), k, np.arange(4**k)),
            peer=lambda peer=peer: peer.transform(gapless),
        )
        print(
            f"{k}-mers of {len(reads):,} barcodes, equal counts: {times['ours']:.3f} s, "
            f"CountVectorizer {times['peer'] / times['ours']:.0f} times as long."
        )


def photos(rows, folder, **image):
    table = pd.read_csv(data.folder() / "bioscan-photos" / "photos.csv").sample(rows, replace=True, random_state=0)
    table.assign(file=f"{data.folder() / 'bioscan-photos'}/" + table.file).to_csv(folder / f"{rows}.csv")
    modality = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "size": 64} | image
    return TableDataModule(folder / f"{rows}.csv", "quality", [modality], cache=folder)


def shards():
    """An epoch on 500 labelled photos at 64 by 64."""
    model, store = fit(photos(1000, data.SCRATCH, training="finetune", epochs=1), 0)
    rows = store.labelled.nonzero()[:, 0]
    learner = model.fitted.encoders[0].begin(store.cases, rows, rows[:0], store.labels, 0)
    optimizer = learner.configure_optimizers()

    def epoch(batches):
        for batch in batches:
            optimizer.zero_grad()
            learner.training_step(batch, 0).backward()
            optimizer.step()

    held = list(learner.batches())
    times = race(6, shards=lambda: epoch(learner.batches()), memory=lambda: epoch(held))
    print(
        f"ResNet-18 from shards: {len(rows) / times['shards']:.0f} images a second, "
        f"{times['memory'] / times['shards']:.0%} of the speed from memory."
    )


def rounds():
    tuned, frozen = photos(1000, data.SCRATCH, training="finetune"), photos(1000, data.SCRATCH)
    fit(frozen, 0)  # writes the shards and the features
    times = race(1, frozen=lambda: fit(frozen, 0, ALMAController()), tuned=lambda: fit(tuned, 0))
    print(
        f"Retraining on frozen features: {times['frozen']:.1f} s. "
        f"With 10 epochs of the backbone: {times['tuned'] / times['frozen']:.0f} times as long."
    )


def stream_all(rows, folder):
    """A job that trains a backbone for an epoch and scores every image. A tiny backbone lets the streaming show."""
    with patch("alma_lightning.files.shards.SHARD_IMAGES", 500):
        fit(photos(rows, folder, backbone="test_resnet", training="scratch", epochs=1), 0)


if __name__ == "__main__":
    if sys.argv[1:]:
        stream_all(int(sys.argv[1]), Path(sys.argv[2]))
    else:
        torch.manual_seed(0)
        kmers()
        shards()
        rounds()
        few, many = (measured("-m", "benchmarks.images", rows, data.SCRATCH)[1] for rows in (1500, 15_000))
        print(f"Peak memory at 3 and 30 shards: {few:.2f} and {many:.2f} GiB, {many / few - 1:+.0%}.")
