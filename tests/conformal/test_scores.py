import math

import numpy as np
import pytest
import torch
from mapie.classification import SplitConformalClassifier
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression

from alma_lightning.conformal.scores import (
    aps,
    group_weights,
    lac,
    reachable,
    rows_needed,
    threshold,
    thresholds_by_class,
)


def test_aps_counts_only_the_classes_strictly_above():
    scores = aps(torch.tensor([[0.2, 0.5, 0.3], [0.4, 0.4, 0.2], [1.0, 0.0, 0.0]], dtype=torch.float64))
    np.testing.assert_allclose(scores, [[0.8, 0, 0.5], [0, 0, 0.8], [0, 1, 1]])


@pytest.mark.parametrize(("rows", "alpha", "rank"), [(19, 0.05, 19), (39, 0.05, 38), (9, 0.7, 3), (100, 0.1, 91)])
def test_threshold_is_the_hand_worked_rank(rows, alpha, rank):
    assert threshold(torch.randperm(rows).double() + 1, alpha) == rank


def test_too_few_rows_give_an_infinite_threshold():
    assert rows_needed(0.05) == 19
    assert threshold(torch.rand(18), 0.05) == math.inf


@pytest.mark.parametrize("rows", [0, 5, 60, 400])
def test_thresholds_by_class_are_those_of_each_class_alone(rows):
    for seed in range(50):
        torch.manual_seed(seed)
        scores, labels = torch.randn(rows).double().round(decimals=1), torch.randint(6, (rows,))
        weights = group_weights(torch.randint(1 + rows * seed // 10, (rows,)) * 6 + labels)
        resample = torch.randint(max(rows, 1), (rows,)) if seed % 2 else slice(None)
        scores, labels, weights = (
            scores.masked_fill(scores < -1, -math.inf)[resample],
            labels[resample],
            weights[resample],
        )
        alphas = [0.05, 0.1, 0.7, 1, reachable(0.01, round(weights[labels == 4].sum().item())), 0.5, 0.3]
        alone = [threshold(scores[labels == k], alpha, weights[labels == k]) for k, alpha in enumerate(alphas)]
        assert thresholds_by_class(scores, labels, alphas, weights).tolist() == alone


def test_sets_against_mapie():
    features, labels = make_classification(1500, 10, n_informative=6, n_classes=4, random_state=0)
    model = LogisticRegression().fit(features[:500], labels[:500])
    peer = SplitConformalClassifier(model, 0.9, "lac").conformalize(features[500:999], labels[500:999])
    calibration, test = (lac(torch.tensor(model.predict_proba(part))) for part in (features[500:999], features[999:]))
    ours = (test <= threshold(calibration[range(499), labels[500:999]], 0.1)).numpy()
    theirs = peer.predict_set(features[999:])[1][..., 0]
    assert theirs.sum(1).max() > 1
    # MAPIE's quantile is up to one rank more cautious than the exact one.
    looser = (test <= calibration[range(499), labels[500:999]].kthvalue(451).values).numpy()
    assert (ours <= theirs).all() and (theirs <= looser).all()


def test_threshold_over_groups_by_hand():
    """Three groups weigh 1/4 each, and so does infinity. The group of 1, 2 and 9 gives each of its rows 1/12."""
    scores, groups = torch.tensor([1.0, 2, 9, 3, 4, 5]), torch.tensor([0, 0, 0, 1, 2, 2])
    found = [threshold(scores, alpha, group_weights(groups)) for alpha in (0.9, 0.5, 0.4, 0.25, 0.24)]
    assert found == [2, 4, 5, 9, math.inf]
