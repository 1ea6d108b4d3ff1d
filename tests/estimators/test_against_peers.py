import numpy as np
import pytest
import torch
from laplace import Laplace
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import NearestNeighbors
from torch.utils.data import DataLoader, TensorDataset

from alma_lightning import DUQ, Cascade, DeepEnsemble, EvidentialKNN, InputError, LaplaceNetwork, RandomForest, Rows
from alma_lightning.estimators.plain.layers import stacked_mlp
from alma_lightning.estimators.plain.neighbours import nearest_rows
from alma_lightning.training.together import fit_together
from alma_lightning.uncertainty import MEASURES
from tests.estimators.test_conformance import blobs, trained


def test_a_stacked_member_equals_the_member_trained_alone():
    rows, validation, settings = blobs(100), blobs(40, 1), {"hidden": [20, 8], "batch_size": 32, "patience": 2}
    stack = DeepEnsemble(3, **settings)
    stack.begin(rows, validation, seed=5)
    fit_together([stack])
    for member in range(3):
        alone = DeepEnsemble(1, **settings)
        alone.begin(rows, validation, seed=5 + member)
        fit_together([alone])
        torch.testing.assert_close(alone(rows.features)[0], stack(rows.features)[member], atol=1e-4, rtol=0)
    assert not torch.allclose(*stack(rows.features)[:2], atol=1e-2)


def test_many_cases_with_unused_inputs_get_the_outputs_of_the_plain_layers():
    torch.manual_seed(0)
    net, inputs = stacked_mlp(3, [6, 9, 4]), torch.randn(6, 700, dtype=torch.float64)
    for parameter in net.parameters():
        parameter.data.normal_()
    inputs[2], inputs[4, :-1] = 0, 0
    expected = net(inputs.expand(3, -1, -1))
    torch.testing.assert_close(net.of_members(inputs.expand(3, -1, -1), slice(None)), expected)
    torch.testing.assert_close(net.of_members(inputs[None], slice(1, 2)), expected[1:2])


def test_training_against_a_plain_torch_loop():
    rows, ensemble = blobs(50), LaplaceNetwork(hidden=[8], epochs=20)
    ensemble.begin(rows)
    plain = ensemble.plain_network()
    optimizer = torch.optim.AdamW(plain.parameters(), ensemble.learning_rate, weight_decay=ensemble.weight_decay)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(plain(rows.features.double()), rows.labels).backward()
        optimizer.step()
    fit_together([ensemble])
    torch.testing.assert_close(ensemble.plain_network().state_dict(), plain.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", [DeepEnsemble, LaplaceNetwork, DUQ])
def test_repeats_trained_together_end_as_they_would_alone(kind):
    make = lambda: kind(hidden=[8], epochs=20)  # noqa: E731
    together = [make(), make()]
    for seed, estimator in enumerate(together):
        estimator.begin(blobs(40, seed), seed=10 * seed)
    fit_together(together)
    features = blobs(20, 7).features
    torch.testing.assert_close(
        together[1].predict(features), trained(make, blobs(40, 1), 10).predict(features), atol=2e-3, rtol=0
    )


@pytest.mark.parametrize("weights", ["last_layer", "all"])
def test_against_laplace_torchs_predictive(weights):
    rows, features = blobs(60), 1.5 * blobs(20, 1).features.double()
    ours = trained(lambda: LaplaceNetwork(weights, samples=20_000, hidden=[6], epochs=60), rows)
    peer = Laplace(ours.plain_network(), "classification", weights, "kron")
    peer.fit(DataLoader(TensorDataset(rows.features.double(), rows.labels), batch_size=60))
    peer.optimize_prior_precision(pred_type="glm", method="marglik")
    theirs, mine = peer.predictive_samples(features, pred_type="glm", n_samples=20_000), ours(features).detach()
    assert theirs.std(0).max() > 0.05
    torch.testing.assert_close((mine.mean(0), mine.std(0)), (theirs.mean(0), theirs.std(0)), atol=0.012, rtol=0)


def test_against_scikit_learns_trees():
    rows, features = blobs(200, noise=1.5), blobs(80, 1).features
    ours = trained(lambda: RandomForest(trees=15), rows, seed=4)
    peer = RandomForestClassifier(15, min_samples_leaf=3, random_state=4).fit(*rows)
    members = torch.tensor(np.stack([tree.predict_proba(features.numpy()) for tree in peer.estimators_]))
    torch.testing.assert_close(ours(features), members)
    for measure in MEASURES.values():
        torch.testing.assert_close(
            tuple(ours.predict(features, measure)), (members.mean(0), *measure(members)), atol=1e-5, rtol=0
        )


def test_a_forest_with_a_wild_index_is_refused():
    forest = trained(lambda: RandomForest(trees=2), blobs(60))
    forest.left[0] = 10**9
    with pytest.raises(InputError, match="damaged"):
        forest.predict(torch.zeros(1, 5))


@pytest.mark.parametrize("rows", [10, 700, 5000])
def test_against_scikit_learns_neighbours(rows):
    points, queries = torch.randn(rows, 6).double(), torch.randn(300, 6).double()
    distances, nearest = NearestNeighbors(n_neighbors=10).fit(points).kneighbors(queries)
    squares, found = nearest_rows(queries, points, 10)
    np.testing.assert_array_equal(found, nearest)
    np.testing.assert_allclose(squares, distances**2, atol=1e-9)


def test_tied_neighbours_go_to_the_first():
    assert nearest_rows(torch.ones(2, 3).double(), torch.ones(999, 3).double(), 3)[1].tolist() == [[0, 1, 2]] * 2


def test_what_cannot_work_gets_a_clear_message():
    with pytest.raises(InputError, match="brings its own measure"):
        Cascade(estimator="DUQ", measure="credal")
    with pytest.raises(InputError, match='Did you mean "RandomForest"'):
        Cascade(estimator="RandomForrest")
    with pytest.raises(InputError, match="6 rows for 10 neighbours"):
        trained(EvidentialKNN, blobs(6))
    with pytest.raises(InputError, match="Lower its learning_rate"):
        trained(lambda: DeepEnsemble(learning_rate=1e30), blobs(30))
    with pytest.raises(InputError, match="singular"):
        trained(lambda: LaplaceNetwork(prior_precision=1e-300, epochs=1), Rows(torch.zeros(6, 2), torch.arange(6) % 2))


def test_the_curvature_for_many_classes_is_laplace_torchs_own():
    from laplace import Laplace

    from alma_lightning.estimators.curvature import LastLayerCurvature

    network = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.ReLU(), torch.nn.Linear(6, 5)).double()
    rows = torch.utils.data.TensorDataset(torch.randn(70, 4).double(), torch.arange(70) % 5)
    ours, theirs = (Laplace(network, "classification", backend=own) for own in (LastLayerCurvature, None))
    for posterior in (ours, theirs):
        posterior.fit(torch.utils.data.DataLoader(rows, batch_size=32))
    torch.testing.assert_close(ours.posterior_precision.to_matrix(), theirs.posterior_precision.to_matrix())
    torch.testing.assert_close(ours.log_marginal_likelihood(), theirs.log_marginal_likelihood())
