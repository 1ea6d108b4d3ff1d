"""The search through clusters, against one that compares every pair of reads exactly."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from alma_lightning.references.clusters import _highest
from alma_lightning.references.index import Index
from alma_lightning.references.reads import ReadIndex, pack
from tests.simulated_device import simulated
from tests.support import needs_a_gpu


@pytest.fixture
def reads(monkeypatch):
    """Sixty species of very different sizes. The reads of one lie about 1% apart."""
    monkeypatch.setattr("alma_lightning.references.clusters._FEWEST_CLUSTERED", 100)
    random = np.random.default_rng(0)

    def mutated(letters, rate):
        return np.where(random.random(letters.shape) < rate, random.integers(4, size=letters.shape), letters)

    labels = np.arange(60).repeat(random.geometric(0.1, 60) + 1)
    species = mutated(random.integers(4, size=(1, 400)).repeat(60, 0), 0.1)
    return mutated(species[labels], 0.01).astype(np.uint8), torch.from_numpy(labels)


def eight_mers(read):
    return {min(bytes(read[at : at + 8]), bytes(3 - read[at : at + 8][::-1])) for at in range(len(read) - 7)}


def test_clusters_lose_no_nearest_reference(reads):
    letters, labels = reads
    rows, sets = torch.arange(len(labels)), list(map(eight_mers, letters))
    index = ReadIndex(pack(letters), labels, rows)
    assert len(index._clusters._of_centroids[0]) < len(labels) / 4
    assert (letters[index.nearest(pack(letters)).closest] == letters).all()
    found = index.nearest(pack(letters[::5]), rows[::5])
    shares = np.array([[len(one & other) / min(len(one), len(other)) for other in sets] for one in sets[::5]])
    shares[range(len(shares)), rows[::5]] = 0
    assert found.classes[:, 0].equal(labels[::5])
    assert np.isclose(found.distances[:, 0], 1 - shares.max(1), atol=2e-4).mean() > 0.97
    strangers = index.nearest_outside(pack(letters), labels, index.labels)
    assert (strangers.classes[:, :-1] >= 0).all() and (strangers.classes != labels[:, None]).all()


def test_a_search_owes_nothing_to_its_batch_or_its_device(reads):
    letters, labels = reads
    together = ReadIndex(pack(letters), labels, labels).nearest(pack(letters[:20]), labels[:20])
    with simulated("cuda"):
        index = ReadIndex(pack(letters), labels, labels, device=torch.device("cuda", 0))
        alone = [index.nearest(pack(letters[[row]]), labels[[row]]) for row in range(20)]
    assert all(map(torch.equal, together, map(torch.cat, zip(*alone, strict=True))))


@pytest.mark.parametrize("device", ["simulated", pytest.param("gpu", marks=needs_a_gpu)])
@pytest.mark.parametrize("search", [Index, ReadIndex])
def test_a_device_lists_the_same_classes_of_many_that_fit_alike(search, device):
    """Fifty classes share each reference."""
    letters, labels = np.random.default_rng(0).integers(4, size=(4, 400), dtype=np.uint8), torch.arange(200)
    points = (pack(letters) if search is ReadIndex else torch.eye(4)).repeat(50, 1)
    with nullcontext() if device == "gpu" else simulated("cuda"):
        there = search(points, labels, labels, device=torch.device("cuda", 0)).nearest(points[:4])
    assert there.classes.equal(search(points, labels, labels).nearest(points[:4]).classes)


def test_the_highest_of_many_classes_are_those_of_topk():
    scores = torch.rand(6007, 50)
    scores[-3:, :10] += 1  # past the last whole block
    assert _highest(scores, 24).equal(scores.T.topk(24).indices)
