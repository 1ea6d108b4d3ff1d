"""What every estimator must do, a user's own included."""

import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from alma_lightning import (
    DUQ,
    ALMAController,
    Cascade,
    DeepEnsemble,
    Estimator,
    EvidentialKNN,
    LaplaceNetwork,
    NearestReference,
    RandomForest,
    Rows,
    ScikitClassifier,
    check_estimator,
)
from alma_lightning.training.together import fit_together
from alma_lightning.uncertainty import MEASURES
from tests.own_parts import Residual
from tests.support import needs_a_gpu, source, specimens, trainer


class Centroids(Estimator):
    """Defined outside the package."""

    def __init__(self, members=4):
        super().__init__()
        self.members = members

    def build(self, width, classes):
        self.register_buffer("centres", torch.zeros(self.members, classes, width))

    def finish(self, rows):
        weights = torch.rand(self.members, 1, len(rows.labels), generator=torch.Generator().manual_seed(self.seed))
        weights = weights.to(self.device) * torch.nn.functional.one_hot(rows.labels, self.classes).T + 1e-9
        self.centres = weights @ rows.features / weights.sum(2, keepdim=True)

    def forward(self, features):
        return (-(features[None, :, None] - self.centres[:, None]).square().sum(3)).softmax(2)


SMALL = {"hidden": [16], "epochs": 40, "learning_rate": 0.02}
ESTIMATORS = {
    "ensemble": lambda: DeepEnsemble(**SMALL),
    "laplace": lambda: LaplaceNetwork(**SMALL),
    "laplace-all": lambda: LaplaceNetwork("all", samples=20, **SMALL),
    "duq": lambda: DUQ(**SMALL),
    "duq-paper": lambda: DUQ(paper=True, length_scale=1, gradient_penalty=0, **SMALL),
    "forest": lambda: RandomForest(trees=20),
    "neighbours": EvidentialKNN,
    "reference": NearestReference,
    "own": Centroids,
    "ensemble-own-network": lambda: DeepEnsemble(2, network=Residual, **SMALL),
    "laplace-own-network": lambda: LaplaceNetwork(
        network={"class_path": Residual, "init_args": {"hidden": 8}}, **SMALL
    ),
    "duq-own-network": lambda: DUQ(network="tests.own_parts.Residual", **SMALL),
    "scikit": lambda: ScikitClassifier(make_pipeline(StandardScaler(), LogisticRegression())),
}
pytestmark = pytest.mark.parametrize("make", ESTIMATORS.values(), ids=ESTIMATORS)


def blobs(rows, seed=0, noise=0.7):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % 3
    return Rows(2 * torch.eye(3, 5)[labels] + noise * torch.randn(rows, 5, generator=generator), labels)


def trained(make, rows, seed=0):
    estimator = make()
    estimator.begin(rows, seed=seed)
    fit_together([estimator])
    return estimator


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=needs_a_gpu)])
def test_fits_alone_under_a_plain_trainer_and_loads(make, accelerator):
    estimator, test = make(), blobs(300, 1)
    alone = trainer(accelerator=accelerator, devices=1, max_epochs=20, enable_checkpointing=False)
    alone.fit(estimator, DataLoader(TensorDataset(*blobs(150)), batch_size=50, shuffle=True))
    belief = estimator.predict(test.features)
    assert (belief.probabilities.argmax(1) == test.labels).float().mean() > 0.88
    alone.save_checkpoint("alone.ckpt")
    loaded = type(estimator).load_from_checkpoint("alone.ckpt", map_location="cpu", weights_only=True)
    torch.testing.assert_close(loaded.predict(test.features), belief)


def test_a_case_depends_on_no_other_row(make):
    estimator, features = trained(make, blobs(90)), blobs(60, 1).features
    for measure in MEASURES.values():
        whole, order = estimator.predict(features, measure), torch.randperm(60)[:7]
        assert all((part >= 0).all() for part in whole)
        torch.testing.assert_close(whole.probabilities.sum(1), torch.ones(60).double())
        for rows in (order, order[:1]):
            for part, among_all in zip(estimator.predict(features[rows], measure), whole, strict=True):
                torch.testing.assert_close(part, among_all[rows], atol=1e-7, rtol=1e-9)


def test_duplicates_constant_columns_and_certainty_stay_finite(make):
    rows = blobs(60, noise=0)
    estimator = trained(make, rows)
    for measure in MEASURES.values():
        assert all(
            part.isfinite().all() for part in estimator.predict(torch.cat([rows.features, 50 * rows.features]), measure)
        )


def test_eu_falls_as_labels_grow(make):
    features = blobs(300, 9).features
    few, many = (
        sum(trained(make, blobs(n, s), s).predict(features).epistemic.mean() for s in range(2)) for n in (12, 600)
    )
    assert many < few


def test_au_does_not_rise_with_an_informative_modality(make):
    (features, labels), test = blobs(300), blobs(300, 1).features
    one, three = (trained(make, Rows(features[:, :n], labels)).predict(test[:, :n]).aleatoric.mean() for n in (1, 3))
    assert three < one


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=needs_a_gpu)])
def test_serves_a_cascade_in_rounds_and_from_its_checkpoint(make, accelerator):
    model, controller = (
        Cascade(estimator=make() if make is NearestReference else [make(), "EvidentialKNN", make()]),
        ALMAController(rounds=1, labels_per_round=20),
    )
    trainer(callbacks=[controller], accelerator=accelerator, devices=1).fit(
        model, source(specimens(), initial_labels=60)
    )
    assert [each["labels"] for each in model.metrics["rounds"]] == [60, 80]
    assert model.metrics["stages"][-1]["accuracy"] > 0.8
    new = specimens(50, 1)
    assert Cascade.load_from_checkpoint("out/alma.ckpt").decide(new).equals(model.decide(new))


def test_passes_the_public_check(make):
    check_estimator(make())
