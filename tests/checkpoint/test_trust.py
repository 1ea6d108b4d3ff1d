"""A crafted checkpoint gets one line and touches no file. Each control shows that with `--trust` it would have."""

import io
import json
import shutil
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
import skops.io
import torch
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier, StackingClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KDTree, KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC
from torch import nn

from alma_lightning import AlmaWarning, Cascade, DeepEnsemble, Estimator, InputError, ScikitClassifier, load
from alma_lightning.estimators.names import describe_estimator, rebuild_estimator
from alma_lightning.own_classes import require_harmless_call
from tests.support import MODALITIES, ROOT, alma, config, fit, program, refusal, source, specimens, succeeds

SAVED = "fitted.predictor.estimators.0.saved"
FEATURES = np.random.default_rng(0).normal(size=(60, 4))
LABELS = np.arange(60) % 3
PREDICT = ["predict", "--ckpt_path", "crafted.ckpt", "--input", "specimens.csv", "--output", "decided.csv"]


class Caching(nn.Module):
    def __init__(self, folder=None, activation: Literal["relu", "tanh"] = "relu"):
        super().__init__()
        if folder:
            Path(folder).mkdir(exist_ok=True)

    def forward(self, features):
        return features


class Logging(Estimator):
    def __init__(self, file=None):
        super().__init__()
        if file:
            Path(file).touch()


def write_config():
    estimator = {"class_path": "ScikitClassifier", "init_args": {"members": 1}}
    return config(model={"estimator": estimator}, modalities=MODALITIES[:1])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("trust"))
        succeeds("fit", "--config", write_config())
    return folder


@pytest.fixture
def checkpoint(job):
    write_config()
    return torch.load(job / "out" / "alma.ckpt")


def with_member(checkpoint, member):
    content = member if isinstance(member, bytes) else skops.io.dumps([member])
    checkpoint["state_dict"][SAVED] = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    return checkpoint


def refused(checkpoint):
    """The message of `predict`, once every other way to open the file has refused it too."""
    torch.save(checkpoint, "crafted.ckpt")
    before = set(Path().rglob("*"))
    for opening in (load, Cascade.load_from_checkpoint):
        with pytest.raises(InputError):
            opening("crafted.ckpt")
    for command in ("export", "calibrate"):
        refusal(command, "--ckpt_path", "crafted.ckpt", "--output", "other.ckpt")
    message = refusal(*PREDICT)
    assert set(Path().rglob("*")) == before
    for command in ("test", "fit"):
        refusal(command, "--config", "job.yaml", "--ckpt_path", "crafted.ckpt")
    assert not Path("touched").exists()
    return message


def stacked_on_a_caching_pipeline():
    stack = StackingClassifier([("inner", GaussianNB())], cv=2).fit(FEATURES, LABELS)
    stack.estimators_ = [make_pipeline(StandardScaler(), StandardScaler(), memory="touched")]
    stack.stack_method_ = ["fit_transform"]
    return stack


@pytest.mark.slow
def test_a_stack_that_calls_another_method_writes_only_with_trust(checkpoint):
    assert "--trust" in refused(with_member(checkpoint, stacked_on_a_caching_pipeline()))
    done = program(*PREDICT)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and not Path("touched").exists()
    alma(*PREDICT, "--trust")
    assert Path("touched").exists()


def changed(model, **attributes):
    vars(model.fit(FEATURES, LABELS)).update(attributes)
    return model


@pytest.mark.parametrize(
    ("member", "words"),
    [
        (changed(StackingClassifier([("a", GaussianNB())], cv=2), stack_method_=["fit"]), "`stack_method_`"),
        (changed(make_pipeline(GaussianNB()), memory=""), "`memory`"),
        (changed(GaussianNB(), predict_proba=GaussianNB), "`predict_proba`"),
        (changed(GaussianNB(), other=StandardScaler().fit), "a method of"),
        (changed(GaussianNB(), other=np.exp), "exp"),
        (make_pipeline(FunctionTransformer(print), GaussianNB()), "builtins.print"),
        (changed(GaussianNB(), other={"deep": (np.array([SelectKBest(None)], object),)}), "SelectKBest"),
    ],
    ids=["stack", "memory", "hidden method", "bound method", "ufunc", "function", "unlisted"],
)
def test_what_is_not_listed_asks_for_trust(checkpoint, member, words):
    message = refused(with_member(checkpoint, member))
    assert words in message and "--trust" in message


def past_the_end(what):
    if what == "support vectors":
        return changed(SVC(), _dual_coef_=np.zeros((2, 1)))
    model = RandomForestClassifier(2) if what == "child" else GradientBoostingClassifier(n_estimators=2)
    model.fit(FEATURES, LABELS)
    if what == "child":
        model.estimators_[0].tree_.children_left[0] = 10**6
    elif what == "feature":
        model.estimators_[1, 0].tree_.feature[0], model.estimators_[1, 0].n_features_in_ = 10**6, 10**7
    else:
        model.estimators_ = np.tile(model.estimators_, (1, 50))
    return model


@pytest.mark.parametrize("what", ["child", "feature", "outputs", "support vectors"])
@pytest.mark.slow
def test_an_index_past_its_array_never_reaches_compiled_code(checkpoint, what):
    assert "damaged" in refused(with_member(checkpoint, past_the_end(what)))


def test_a_search_tree_is_built_anew(checkpoint):
    model = KNeighborsClassifier().fit(FEATURES, LABELS)
    right = model.predict_proba(FEATURES)
    model._tree.get_arrays()[1][:] = 10**9
    torch.save(with_member(checkpoint, model), "crafted.ckpt")
    (member,) = load("crafted.ckpt").predictor.estimators[0].fitted_members
    np.testing.assert_array_equal(member.predict_proba(FEATURES), right)


def test_a_search_tree_in_place_of_the_rows_is_refused(checkpoint):
    tree = KDTree(FEATURES)
    tree.get_arrays()[1][:] = 10**10
    assert "damaged" in refused(with_member(checkpoint, changed(KNeighborsClassifier(), _fit_X=tree)))


@pytest.mark.parametrize("grid", [{}, {"memory": np.array([""], object)}])
def test_nothing_but_a_search_for_neighbours_is_fitted_on_opening(checkpoint, grid, monkeypatch):
    search = GridSearchCV(make_pipeline(StandardScaler(), GaussianNB()), {}, cv=2)
    search = changed(search, scorer_=None, param_grid=grid, _fit_method="x", _fit_X=FEATURES, _y=LABELS)
    monkeypatch.setattr(GridSearchCV, "fit", lambda *_: Path("touched").touch())
    torch.save(with_member(checkpoint, search), "crafted.ckpt")
    assert (alma(*PREDICT).error is not None) == bool(grid) and not Path("touched").exists()


def test_any_field_that_is_tampered_with_gives_one_line_or_decisions(checkpoint):
    model, refusals = checkpoint["alma"]["model"], 0
    parts = [model, model["calibrated"], model["calibrated"]["policy"], model["encoders"][0], model["terms"]]
    for part, key in [(own, name) for own in parts for name in own]:
        part[key], kept = "x", part[key]
        torch.save(checkpoint, "crafted.ckpt")
        part[key] = kept
        error = alma(*PREDICT).error
        refusals += error is not None
        assert error is None or (error.startswith("Error: ") and "\n" not in error), key
    assert refusals > 20


def test_a_module_that_a_listed_name_hides_in_is_not_imported(checkpoint):
    with zipfile.ZipFile(io.BytesIO(skops.io.dumps([GaussianNB()]))) as archive:
        schema = json.loads(archive.read("schema.json"))
    schema["content"][0]["__module__"] = "trap"
    Path("trap.py").write_text("open('touched', 'w')")
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("schema.json", json.dumps(schema))
    assert "trap.GaussianNB" in refused(with_member(checkpoint, content.getvalue()))


@pytest.mark.parametrize("setting", [{"memory": "touched"}, {"steps": {"pairs": [["inner__memory", "touched"]]}}])
def test_settings_that_a_later_training_would_use_are_checked_too(checkpoint, setting):
    pipeline = {"class_path": "sklearn.pipeline.Pipeline", "init_args": {"steps": []} | setting}
    checkpoint["alma"]["model"]["estimators"][0]["settings"]["classifier"] = pipeline
    assert "memory`" in refused(checkpoint)


def test_a_setting_cannot_grant_trust(checkpoint):
    checkpoint["alma"]["model"]["estimators"][0]["settings"]["trusted"] = True
    refused(with_member(checkpoint, stacked_on_a_caching_pipeline()))


def test_an_unlisted_classifier_fits_with_a_warning_and_opens_with_trust():
    with pytest.warns(AlmaWarning, match="only with --trust"):
        classifier = {"class_path": "sklearn.semi_supervised.LabelSpreading"}
        model = fit(source(specimens(), modalities=MODALITIES[:1]), estimator=ScikitClassifier(classifier, 1))
    with pytest.raises(InputError, match="LabelSpreading"):
        load("out/alma.ckpt")
    for opening in (load, Cascade.load_from_checkpoint):
        assert opening("out/alma.ckpt", trust=True).decide(specimens(20, 1)).equals(model.decide(specimens(20, 1)))
    succeeds("test", "--config", config(modalities=MODALITIES[:1]), "--ckpt_path", "out/alma.ckpt", "--trust")
    succeeds("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt", "--trust")


@pytest.mark.parametrize("place", ["encoder", "network", "estimator"])
def test_a_class_of_the_users_gets_no_text_from_the_file(checkpoint, place):
    model = checkpoint["alma"]["model"]
    caching = {"class_path": f"{__name__}.Caching", "init_args": {"folder": "touched"}}
    if place == "encoder":
        model["modalities"][0]["encoder"] = caching
    elif place == "network":
        model["estimators"] = [{"name": "DeepEnsemble", "settings": {"members": 1, "network": caching}}]
    else:
        model["estimators"] = [{"name": f"{__name__}.Logging", "settings": {"file": "touched"}}]
    assert 'the text "touched"' in refused(checkpoint)
    alma(*PREDICT, "--trust")
    assert Path("touched").exists()


@pytest.mark.parametrize("path", ["torchmetrics.MeanMetric", "torch.fx.GraphModule"])
def test_a_librarys_module_asks_for_trust(checkpoint, path):
    checkpoint["alma"]["model"]["modalities"][0]["encoder"] = {"class_path": path, "init_args": {}}
    assert "the library class" in refused(checkpoint)


def test_text_opens_if_the_class_offers_it_or_the_user_has_written_it():
    network = {"class_path": Caching, "init_args": {"folder": "kept"}}
    fit(source(specimens()), estimator=DeepEnsemble(2, epochs=2, network=network))
    assert load("out/alma.ckpt").classes
    checkpoint = torch.load("out/alma.ckpt")
    for estimator in checkpoint["alma"]["model"]["estimators"]:
        estimator["settings"]["network"]["init_args"] = {"activation": "tanh"}
    torch.save(checkpoint, "offered.ckpt")
    assert load("offered.ckpt").classes


class Layers(nn.Identity):
    def __init__(self, acts=("relu", "tanh"), last: "Literal['elu', 'gelu'] | None" = None):
        super().__init__()


def test_each_argument_offers_its_own_text_however_it_is_annotated():
    require_harmless_call(Layers, {"acts": ["tanh", "relu"], "last": "elu"})
    for text in ("elu", "<class 'inspect._empty'>", "relu'touched'tanh", 'relu"touched"tanh'):
        with pytest.raises(InputError, match="for `acts`"):
            require_harmless_call(Layers, {"acts": [text]})


def test_a_users_estimator_keeps_its_own_names():
    class Wary(Estimator):
        def __init__(self, network=2, trusted=0.9):
            super().__init__()
            self.network, self.trusted = network, trusted

    rebuilt = rebuild_estimator(describe_estimator(Wary()), trainable=False, trust=False)
    assert (rebuilt.network, rebuilt.trusted) == (2, 0.9)


def test_a_language_model_that_could_fetch_a_backbone_asks_for_trust():
    config()
    checkpoint = torch.load(ROOT / "tests" / "format-2" / "every-kind" / "alma.ckpt")
    checkpoint["alma"]["model"]["encoders"][5]["model"]["config"] = json.dumps({"model_type": "timm_backbone"})
    assert '"timm_backbone"' in refused(checkpoint)


def test_a_savers_state_names_no_file_to_overwrite(checkpoint, job):
    (saver,) = (state for key, state in checkpoint["callbacks"].items() if key.startswith("ModelCheckpoint"))
    saver["best_model_path"] = "out/checkpoints/../../touched"
    torch.save(checkpoint, "crafted.ckpt")
    shutil.copy(job / "out" / "alma.rows", ".")
    succeeds("fit", "--config", "job.yaml", "--ckpt_path", "crafted.ckpt")
    assert Path("out/alma.ckpt").exists() and not Path("touched").exists()


def test_a_version_under_which_lightning_would_migrate_the_state_is_refused(checkpoint):
    legacy = {"checkpoint_callback_best_model_path": "touched", "checkpoint_callback_best_model_score": 0.0}
    assert "damaged" in refused(checkpoint | legacy | {"pytorch-lightning_version": "0.9.0"})


@pytest.mark.parametrize("loss", ["squared_error", "huber", "epsilon_insensitive", "squared_epsilon_insensitive"])
def test_every_loss_of_sgd_is_listed(checkpoint, loss):
    torch.save(with_member(checkpoint, SGDClassifier(loss=loss).fit(FEATURES, LABELS)), "crafted.ckpt")
    assert load("crafted.ckpt").classes
