"""Predicting, scoring a pool and calibrating, beside the peers. Generated data, equal threads."""

import sys
from unittest.mock import MagicMock

import torch
from baal.active.heuristics import BALD
from laplace import Laplace
from mapie.classification import SplitConformalClassifier
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import DataLoader, TensorDataset

from alma_lightning import DeepEnsemble, EvidentialKNN, LaplaceNetwork, RandomForest, Rows
from alma_lightning.conformal.scores import lac, threshold
from alma_lightning.training.together import fit_together
from alma_lightning.uncertainty import entropy
from benchmarks.common import measured, race, table


def generated(rows, classes=10):
    labels = torch.arange(rows) % classes
    return Rows(
        torch.randn(classes, 64, generator=torch.Generator().manual_seed(0))[labels] / 3 + torch.randn(rows, 64), labels
    )


def fitted(estimator, rows):
    estimator.begin(rows)
    fit_together([estimator])
    return estimator


def line(task, peer, ours, theirs):
    times = race(ours=ours, theirs=theirs)
    return [task, f"{times['ours']:.3f}", peer, f"{times['theirs']:.3f}", f"{times['ours'] / times['theirs']:.2f}"]


def forest():
    train, new = generated(5000), generated(100_000).features
    ours = fitted(RandomForest(), train)
    peer = RandomForestClassifier(100, min_samples_leaf=3, n_jobs=torch.get_num_threads()).fit(*train)
    yield line(
        "Forest, 100,000 rows",
        "scikit-learn `predict_proba`",
        lambda: ours.predict(new),
        lambda: peer.predict_proba(new.numpy()),
    )


def neighbours():
    new = generated(4000).features
    for classes in (10, 100):
        train = generated(100_000, classes)
        ours, peer = (
            fitted(EvidentialKNN(), train),
            NearestNeighbors(n_neighbors=10, algorithm="brute").fit(train.features.numpy()),
        )
        task = f"Evidential K-NN, 4,000 against 100,000 rows, {classes} classes"
        yield line(
            task,
            "scikit-learn brute force",
            lambda ours=ours: ours.predict(new),
            lambda peer=peer: peer.kneighbors(new.numpy()),
        )


def laplace():
    train, new = generated(2000), generated(20_000).features
    ours = fitted(LaplaceNetwork(epochs=5, prior_precision=1), train)
    peer = Laplace(ours.plain_network().float(), "classification")
    peer.fit(DataLoader(TensorDataset(*train), 256))
    theirs = lambda: [entropy(peer.predictive_samples(part, n_samples=100)) for part in new.split(1000)]  # noqa: E731
    yield line("Laplace, 100 draws, 20,000 rows", "laplace-torch", lambda: ours.predict(new), theirs)


def pool():
    new, ours = generated(200_000).features, fitted(DeepEnsemble(epochs=1), generated(2000))
    members = [
        fitted(LaplaceNetwork(epochs=1, prior_precision=1), generated(100)).plain_network().float() for _ in range(5)
    ]

    @torch.no_grad()
    def theirs():
        parts = (torch.stack([member(part).softmax(1) for member in members], 2).numpy() for part in new.split(1024))
        return BALD().get_uncertainties_generator(parts)

    yield line("Pool scoring, five members, 200,000 rows", "baal BALD", lambda: ours.predict_roughly(new), theirs)
    members_say = ours(new).detach()
    as_baal_wants = members_say.permute(1, 2, 0).contiguous().numpy()
    yield line(
        "Its uncertainty alone",
        "baal BALD",
        lambda: entropy(members_say),
        lambda: BALD().get_uncertainties(as_baal_wants),
    )


class Given(ClassifierMixin, BaseEstimator):
    """Hands MAPIE the probabilities, so that it is timed on its own work."""

    classes_, n_features_in_ = torch.arange(10).numpy(), 10

    def fit(self, X, y):
        return self

    def __sklearn_is_fitted__(self):
        return True

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(1)


def conformal():
    # TorchCP imports these for its losses and language models, which are not timed here.
    sys.modules.update(dict.fromkeys(["torchsort", "transformers", "torchcp.llm"], MagicMock()))
    from torchcp.classification.predictor import SplitPredictor
    from torchcp.classification.score import LAC

    labels = torch.randint(10, (100_000,))
    known, new = 3 * torch.eye(10)[labels].double() + torch.randn(100_000, 10), torch.randn(1_000_000, 10).double() * 3
    known, new = known.softmax(1), new.softmax(1)

    def ours():
        limit = threshold(lac(known)[torch.arange(len(labels)), labels], 0.05)
        return torch.cat([lac(chunk) <= limit for chunk in new.split(20_000)])  # `predict` works in chunks too

    def torchcp():
        predictor = SplitPredictor(LAC("identity"), alpha=0.05)
        predictor.calculate_threshold(known, labels)
        return predictor.predict_with_logits(new)

    def mapie():
        return (
            SplitConformalClassifier(Given(), 0.95).conformalize(known.numpy(), labels.numpy()).predict_set(new.numpy())
        )

    # On the textbook score the sets are equal. Ours also keeps the likeliest class, so that no set is empty.
    assert torch.equal(1 - new <= threshold(1 - known[torch.arange(len(labels)), labels], 0.05), torchcp().bool())
    for name, peer in {"TorchCP": torchcp, "MAPIE": mapie}.items():
        yield line("LAC: calibrate on 100,000, sets for a million", name, ours, peer)


if __name__ == "__main__":
    if sys.argv[1:]:
        model, rows = fitted(LaplaceNetwork(epochs=1, prior_precision=1), generated(500)), int(sys.argv[1])
        model.predict(torch.randn(1, 64).expand(rows, -1))
    else:
        rows = [row for part in (forest, neighbours, laplace, pool, conformal) for row in part()]
        table("Generated data", ["task", "ALMA, s", "peer", "peer, s", "ALMA's share of the peer's time"], rows)
        peaks = [measured("-m", "benchmarks.prediction", rows)[1] for rows in (20_000, 200_000)]
        print("Laplace's peak memory at 20,000 and 200,000 rows: {:.2f} and {:.2f} GiB.".format(*peaks))
