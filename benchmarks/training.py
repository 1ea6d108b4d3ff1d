"""Five members trained as one stack, beside the peers. Generated data; equal layers, batches, epochs and threads."""

from itertools import pairwise

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from sklearn.datasets import make_classification
from sklearn.neural_network import MLPClassifier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty.methods import deep_ensembles
from torch_uncertainty.models.mlp import mlp, packed_mlp
from torch_uncertainty.routines import ClassificationRoutine
from torch_uncertainty.transforms import RepeatTarget

from alma_lightning import DeepEnsemble, Rows
from alma_lightning.training.together import fit_together, quiet_trainer
from benchmarks.common import race, table

MEMBERS, BATCH, RATE = 5, 256, 0.003


class Member(LightningModule):
    def __init__(self, widths):
        super().__init__()
        self.net = nn.Sequential(*(part for sizes in pairwise(widths) for part in (nn.Linear(*sizes), nn.ReLU())))[:-1]

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), RATE)


class Indexed(TensorDataset):
    """A whole batch in one indexing, so that a slow loader does not hold a peer back."""

    def __getitems__(self, rows):
        return [part[torch.tensor(rows)] for part in self.tensors]


def loader(rows):
    return DataLoader(Indexed(*rows), BATCH, shuffle=True, collate_fn=lambda batch: batch)


def generated(rows, width, classes):
    features, labels = make_classification(
        rows + 2000, width, n_informative=width // 2, n_classes=classes, class_sep=2, random_state=0
    )
    features, labels = torch.tensor((features - features.mean(0)) / features.std(0)).float(), torch.tensor(labels)
    return Rows(features[:rows], labels[:rows]), Rows(features[rows:], labels[rows:])


def trainer(epochs, **settings):
    return Trainer(**quiet_trainer("cpu") | {"max_epochs": epochs, "limit_val_batches": 0} | settings)


def compare(rows, width, hidden, classes, epochs):
    (train, test), widths, votes = generated(rows, width, classes), [width, *hidden, classes], {}

    def ours(name, compiled=False, batch=BATCH, **settings):
        model = DeepEnsemble(MEMBERS, hidden=hidden, epochs=epochs, batch_size=batch, learning_rate=RATE)
        model.begin(train)
        if compiled:
            model.loss = torch.compile(model.loss)
        trainer(-1, **settings).fit(model)
        votes[name] = lambda: model.predict(test.features).probabilities

    def one_by_one(name):
        members = [Member(widths) for _ in range(MEMBERS)]
        for member in members:
            trainer(epochs).fit(member, loader(train))
        votes[name] = lambda: sum(member.net(test.features).softmax(1) for member in members)

    def scikit_learn(name):
        settings = {
            "batch_size": min(BATCH, rows),
            "learning_rate_init": RATE,
            "max_iter": epochs,
            "n_iter_no_change": epochs,
        }
        members = [MLPClassifier(hidden, **settings).fit(*(part.numpy() for part in train)) for _ in range(MEMBERS)]
        votes[name] = lambda: torch.tensor(sum(member.predict_proba(test.features.numpy()) for member in members))

    def routine(name, model):
        optimizer, loss = torch.optim.AdamW(model.parameters(), RATE), nn.CrossEntropyLoss()
        module = ClassificationRoutine(
            model, classes, loss, is_ensemble=True, format_batch_fn=RepeatTarget(MEMBERS), optim_recipe=optimizer
        )
        trainer(epochs).fit(module, loader(train))
        votes[name] = lambda: model.eval()(test.features).softmax(1).view(MEMBERS, -1, classes).sum(0)

    ways = {
        "ALMA": ours,
        "ALMA, bf16-mixed": lambda name: ours(name, precision="bf16-mixed"),
        "ALMA, torch.compile (once compiled)": lambda name: ours(name, compiled=True),
        "ALMA, batches of 1,024": lambda name: ours(name, batch=1024),
        "A Lightning fit per member": one_by_one,
        "scikit-learn MLP": scikit_learn,
        "torch-uncertainty, looped": lambda name: routine(name, deep_ensembles(mlp(width, classes, hidden), MEMBERS)),
        "torch-uncertainty, packed": lambda name: routine(
            name, packed_mlp(width, classes, hidden, MEMBERS, alpha=MEMBERS)
        ),
    }
    square = torch.randn(2048, 2048)
    times = race(
        **{name: lambda name=name, way=way: way(name) for name, way in ways.items()},
        products=lambda: [square @ square for _ in range(5)],
    )
    accuracy = {name: (vote().argmax(1) == test.labels).float().mean() for name, vote in votes.items()}
    lines = [
        [name, f"{times[name]:.2f}", f"{times[name] / times['ALMA']:.1f}", f"{accuracy[name]:.3f}"] for name in ways
    ]
    table(
        f"{rows:,} x {width}, hidden {hidden}, {epochs} epochs",
        ["trainer", "seconds", "times ALMA's", "accuracy"],
        lines,
    )
    weights = [inputs * outputs for inputs, outputs in pairwise(widths)]
    work = 2 * (3 * sum(weights) - weights[0]) * MEMBERS * rows * epochs  # the input needs no gradient
    peak = 5 * 2 * 2048**3 / times["products"]
    for name in ("ALMA", "ALMA, batches of 1,024"):
        print(f"{name}: {work / times[name] / peak:.0%} of the {peak / 1e9:.0f} GFLOP/s of a 2048 x 2048 product.")


def repeats(count=100, sampled=3):
    """The study's stack: 100 repeats of five members on 85 x 13. The peer is timed on three repeats and scaled."""
    train, _ = generated(85, 13, 3)

    def stacked():
        models = [DeepEnsemble(MEMBERS, hidden=[100, 20]) for _ in range(count)]
        for seed, model in enumerate(models):
            model.begin(train, seed=MEMBERS * seed)
        fit_together(models)

    times = race(
        1,
        ours=stacked,
        peer=lambda: [trainer(200).fit(Member([13, 100, 20, 3]), loader(train)) for _ in range(MEMBERS * sampled)],
    )
    peer = times["peer"] * count / sampled
    print(
        f"\n{count} repeats as one stack: {times['ours']:.1f} s. "
        f"A Lightning fit per member: {peer:.0f} s, {np.round(peer / times['ours'])} times as long."
    )


if __name__ == "__main__":
    compare(85, 13, [100, 20], 3, 200)
    compare(20_000, 64, [200, 50], 10, 6)
    repeats()
