import numpy as np
import pytest
import torch
from sklearn.ensemble import GradientBoostingClassifier, HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from alma_lightning import AlmaWarning, Estimator, InputError, Rows, ScikitClassifier, check_estimator, load
from tests.support import config, fit, source, specimens, succeeds


def trained(classifier):
    features = torch.randn(90, 3)
    estimator = ScikitClassifier(classifier, members=1)
    estimator.begin(Rows(features, features.argmax(1)))
    estimator.conclude()
    return estimator, features


@pytest.mark.parametrize(
    "classifier",
    [
        HistGradientBoostingClassifier(max_iter=5),
        GradientBoostingClassifier(n_estimators=5),
        RandomForestClassifier(5),
        KNeighborsClassifier(),
        MLPClassifier((8,), learning_rate_init=0.05, max_iter=20),
        SVC(class_weight={0: 2}),
        GaussianNB(),
    ],
    ids=lambda classifier: type(classifier).__name__,
)
def test_the_usual_classifiers_pass_the_check(classifier):
    check_estimator(ScikitClassifier(classifier, members=2))


def test_one_member_is_the_classifier_itself():
    estimator, features = trained(LogisticRegression(C=0.3))
    peer = LogisticRegression(C=0.3).fit(features.double(), features.argmax(1))
    np.testing.assert_allclose(estimator.predict(features).probabilities, peer.predict_proba(features.double()))


@pytest.mark.slow
def test_from_python_and_from_yaml_under_the_adaptive_order():
    model = fit(source(specimens()), "python", estimator=LogisticRegression(C=2), order="adaptive")
    own = {"class_path": "sklearn.linear_model.LogisticRegression", "init_args": {"C": 2}}
    succeeds("fit", "--config", config(model={"estimator": own, "order": "adaptive"}))
    first, second = (each.decide(specimens(50, 1)).drop(columns="model") for each in (load("out/alma.ckpt"), model))
    assert first.equals(second)


def test_margins_for_pairs_of_classes_are_not_taken_for_those_of_classes():
    found = []
    for shape in ("ovo", "ovr"):
        torch.manual_seed(0)
        estimator, features = trained(SVC(decision_function_shape=shape))
        found.append(estimator.predict(features).probabilities)
    assert torch.equal(*found)
    assert (found[0].argmax(1) == features.argmax(1)).double().mean() > 0.9


def test_a_classifier_of_another_version_is_named(monkeypatch):
    with monkeypatch.context() as older:
        older.setattr("sklearn.base.__version__", "1.2.0")
        estimator, _ = trained(LogisticRegression())
    with pytest.warns(AlmaWarning, match=r'fitted with scikit-learn "1\.2\.0", .* may decide otherwise') as said:
        estimator.open_saved()
    assert len(said) == 1
    monkeypatch.setattr(LogisticRegression, "predict_proba", lambda self, rows: self.a_newer_attribute_)
    with pytest.raises(InputError, match=r'scikit-learn "1\.2\.0", .* cannot read it'):
        estimator.open_saved()


def test_what_is_no_classifier_gets_one_line():
    with pytest.raises(InputError, match="is no classifier"):
        trained(LinearRegression())


def test_the_check_catches_what_is_learnt_outside_the_buffers():
    class Forgetful(Estimator):
        def finish(self, rows):
            self.centres = torch.stack([rows.features[rows.labels == k].mean(0) for k in range(self.classes)])

        def forward(self, features):
            return (-torch.cdist(features, self.centres.double())).softmax(1)[None]

    with pytest.raises(AssertionError, match="parameters or buffers"):
        check_estimator(Forgetful())


def test_a_classifier_that_cannot_predict_gets_one_line():
    with pytest.raises(InputError, match="KNeighborsClassifier cannot predict: Expected n_neighbors"):
        estimator, features = trained(KNeighborsClassifier(150))
        estimator.predict(features)
