"""`order: adaptive`, on generated cases."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from alma_lightning import ALMAController, DeepEnsemble, InputError, TableDataModule, load, trace_case
from alma_lightning.beliefs import Belief
from alma_lightning.guarantees import guarantee_for
from alma_lightning.planning.adaptive_search import choose_adaptive_policy
from alma_lightning.policy import Cohort
from alma_lightning.policy.learnt import LearntPolicy
from alma_lightning.policy.walking import walk
from alma_lightning.predictors.linear import Discriminant
from alma_lightning.report.summary import summarise
from alma_lightning.training import job as jobs
from tests.datamodules.test_images import SCRATCH, paint
from tests.guarantees.test_matrix import cohort_of
from tests.support import CLASSES, MODALITIES, QUICK, config, fit, program, refusal, source, specimens, succeeds
from tests.training.test_resume import AtStep, Killed, die

FORKED = [
    {"name": "left", "cost": 5, "columns": ["left"]},
    {"name": "right", "cost": 5, "columns": ["right"]},
    {"name": "side", "cost": 1, "columns": ["side"]},
]


def forked(rows=1200, seed=0):
    """A cheap modality tells which of two dear ones holds the class. The best cost is 6; any fixed order pays 8.5."""
    random = np.random.default_rng(seed)
    kind, side = random.integers(2, size=(2, rows))
    left, right = (
        np.where(side == own, kind, random.integers(2, size=rows)) + random.normal(0, 0.1, rows) for own in (0, 1)
    )
    return pd.DataFrame({"kind": kind.astype(str), "side": side, "left": left, "right": right, "tray": np.arange(rows)})


def adaptive(table, modalities, **settings):
    return fit(TableDataModule(table, "kind", modalities), order="adaptive", **settings)


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    data = TableDataModule(forked(), "kind", FORKED)
    return fit(data, tmp_path_factory.mktemp("fork"), order="adaptive", estimator=DeepEnsemble(hidden=[32]), alpha=0.01)


def test_each_case_buys_only_what_it_needs(fork):
    new = forked(500, 1)
    decided = fork.decide(new)
    assert isinstance(fork.fitted.calibrated.policy, LearntPolicy) and "chosen for it" in summarise(fork.results)
    assert decided.cost.mean() < 6.6 and (decided.label == new.kind).mean() > 0.96
    assert (decided.bought == np.where(new.side == 0, "side|left", "side|right")).mean() > 0.85


def exactly(rows):
    """The fork under its true probabilities. `side` moves none of them, so beliefs cannot say what to buy."""
    features = [torch.tensor(rows[[each["name"]]].to_numpy(), dtype=torch.float32) for each in FORKED]

    def believe(own, bought):
        left, right, side = (each[own, 0].double() for each in features)
        evidence = [((result - 0.5) * 100).sigmoid().where(bought[:, n], 0.5) for n, result in enumerate((left, right))]
        chance = torch.lerp(*evidence, side.where(bought[:, 2], 0.5)).clamp(1e-4, 1 - 1e-4)
        return Belief(torch.stack([1 - chance, chance], 1), torch.zeros_like(chance), torch.zeros_like(chance))

    return Cohort(believe, torch.tensor(rows.kind.astype(int)), torch.arange(len(rows)), 2, features)


def test_a_result_that_says_only_what_to_buy_is_followed(fork, monkeypatch):
    def cohort(seed):
        return exactly(forked(1000, seed))

    def bill():
        policy, guarantee = choose_adaptive_policy(guarantee_for(fork.fitted.terms), fork.fitted.prices, cohort(1))
        thresholds = guarantee.calibrate(walk(cohort(2), policy, guarantee), None)
        end = guarantee.outcome(walk(cohort(3), policy, guarantee), thresholds)
        return (end.cost + 22 * ~end.answered).mean()

    assert bill() <= 1.03 * 6
    monkeypatch.setattr("alma_lightning.planning.value_iteration.fit_projections", lambda *_: [])
    assert bill() > 7


@pytest.mark.slow
def test_the_rounds_and_the_trace_follow_the_plan_that_runs():
    data = TableDataModule(forked(900), "kind", FORKED, initial_labels=400)
    model = fit(
        data, controller=ALMAController(1, 20), order="adaptive", estimator=DeepEnsemble(hidden=[32]), alpha=0.02
    )
    last = model.metrics["rounds"][-1]
    assert last["labels"] == 420 and last["bill"] < 7.5  # down the list, it would be 11
    for _, case in forked(4, 1).groupby("tray"):
        assert "|".join(trace_case(model, data, case, max_labels=0).stage) == model.decide(case).bought.item()


def test_predict_measure_and_predict_again_ends_as_with_everything_at_hand(fork):
    whole = forked(100, 2)
    cases = whole.assign(side=np.nan, left=np.nan, right=np.nan).astype({"side": float})
    while len(waiting := (decided := fork.decide(cases)).query("decision == 'acquire'")):
        for row, modality in waiting.next_modality.items():
            cases.loc[row, modality] = whole.loc[row, modality]
    assert decided.equals(fork.decide(whole))


@pytest.mark.slow
def test_coverage_over_200_splits_and_a_control_that_tunes_on_calibration_rows():
    model = adaptive(specimens(600), MODALITIES, alpha=0.1).fitted
    pool = cohort_of(model, specimens(4000, 1).assign(tray=range(4000))).tabulated(3)
    guarantee, honest, peeking = model.calibrated.guarantee, [], []
    routes = walk(pool, model.calibrated.policy, guarantee)
    shifts = 2 * torch.randn(12, 3, dtype=torch.float64)  # as many policies, which differ in each modality's offset
    others = [routes.with_offsets(routes.offsets + shift[routes.stage]) for shift in shifts]

    def coverage(own, rows):
        return guarantee.outcome(own, guarantee.calibrate(own.take(rows), None)).covered.double().mean()

    for _ in range(200):
        rows = torch.randperm(len(pool))[:29]
        honest.append(coverage(routes, rows))
        best = np.argmin([guarantee.rehearse(own.take(rows), 0.1).cost.mean() for own in others])
        peeking.append(coverage(others[best], rows))
    assert np.mean(honest) > 0.89 > np.mean(peeking)


@pytest.mark.slow
def test_noise_does_not_beat_the_one_modality_that_tells():
    table = forked(400).assign(side=lambda table: table.kind, left=np.random.default_rng(1).normal(size=400))
    model = adaptive(table, FORKED)
    assert set(model.decide(table).bought) == {"side"}
    model = adaptive(table, FORKED, abstention_cost=100)
    assert model.metrics["chosen"]["modalities"] == ["side"] and "A fixed panel is as good" in summarise(model.results)


@pytest.mark.slow
def test_given_after_fees_a_cap_and_failures():
    look, scale, lab = MODALITIES
    fee = {"fees": {"handling": 2}}
    modalities = [lab | fee | {"after": ["scale"]}, scale | fee, look | {"given": True}]
    model, new = adaptive(specimens(), modalities), specimens(300, 1)
    decided = model.decide(new)
    prices = {"look": 1, "look|scale": 6, "look|scale|lab": 16}
    assert decided.bought.map(prices).equals(decided.cost.astype("int64")) and decided.bought.nunique() > 1
    failed = model.decide(new.assign(weight="failed"))
    assert set(failed.bought) <= {"look", "look|lab"} and (failed.promised[failed.bought == "look|lab"] == "no").all()
    assert {16} <= set(failed.cost) <= {1, 6, 16}  # the test that failed is paid for
    assert model.recalibrate(max_cost=15).decide(new.assign(weight="failed")).cost.max() == 6
    assert model.recalibrate(max_cost=10).decide(new).cost.max() <= 6


@pytest.mark.parametrize("estimator", ["RandomForest", "EvidentialKNN", "DUQ", "LaplaceNetwork", "NearestReference"])
@pytest.mark.slow
def test_every_estimator_learns_from_partly_measured_rows(estimator):
    table = specimens()
    table.loc[::3, ["gene_a", "gene_b"]], table.loc[1::5, ["length", "colour"]] = np.nan, np.nan
    own = {"class_path": estimator, "init_args": {"hidden": [16], "epochs": 3, "learning_rate": 0.02}}
    own = {"DUQ": own, "LaplaceNetwork": own, "RandomForest": own | {"init_args": {"trees": 10}}}.get(
        estimator, estimator
    )
    succeeds("fit", "--config", config(table, {"order": "adaptive", "estimator": own}))
    decided = load("out/alma.ckpt").decide(new := specimens(300, 1))
    assert np.mean([kind in own.split("|") for kind, own in zip(new.kind, decided["set"], strict=True)]) > 0.87
    assert (
        (decided.decision == "answer").mean() > 0.6 and (decided.epistemic >= 0).all() and decided.aleatoric.max() > 0
    )


def test_the_linear_candidate_is_discriminant_analysis_on_each_subset():
    labels, mixing = torch.arange(3000) % 3, torch.randn(2, 6)
    features = torch.randn(3, 6)[labels] + torch.randn(3000, 2) @ mixing + torch.randn(3000, 6)
    owners, everything = torch.arange(6) // 2, torch.ones(3000, 3, dtype=torch.bool)
    model = Discriminant.fit(features, everything, owners, labels, 3)
    for subset in torch.tensor([[1, 0, 1], [0, 1, 0], [1, 1, 1]]).bool():
        ours = model.log_likelihoods(features * subset[owners], subset.expand(3000, -1)).softmax(1)
        peer = (
            LinearDiscriminantAnalysis()
            .fit(features[:, subset[owners]], labels)
            .predict_proba(features[:, subset[owners]])
        )
        assert np.abs(ours.numpy() - peer).mean() < 0.05  # ours shrinks the covariance a little
        assert (ours.argmax(1).numpy() == peer.argmax(1)).mean() > 0.93


@pytest.mark.slow
def test_rounds_resume_and_two_ranks_end_alike(monkeypatch):
    monkeypatch.setattr(jobs, "SAVE_EVERY", 0)
    rounds = {"rounds": 1, "labels_per_round": 20}

    def run(folder, **settings):
        return fit(
            source(specimens(), initial_labels=60), folder, ALMAController(**rounds), order="adaptive", **settings
        )

    unbroken = run("whole")
    with pytest.raises(Killed):
        run("killed", callbacks=[AtStep(160, die)])
    job = config(model={"order": "adaptive"}, controller=rounds, initial_labels=60)
    done = program("fit", "--config", job, "--trainer.devices", 2, "--trainer.strategy", "ddp")
    assert done.returncode == 0 and "2 ranks" in done.stdout, done.stderr
    for other in (run("killed", resume="killed/last.ckpt"), load("out/alma.ckpt")):
        assert other.decide(specimens(200, 1)).equals(unbroken.decide(specimens(200, 1)))
    assert [each["labels"] for each in unbroken.metrics["rounds"]] == [60, 80]


def test_photos_places_and_dna():
    table, random = specimens(240), np.random.default_rng(0)
    kinds = table.kind.map(CLASSES.index)
    table = table.assign(file=[f"{row}.png" for row in table.index], lat=kinds + random.normal(size=240))
    table["read"] = ["".join(random.choice(list("ACGT" + "A" * kind * 2), 200)) for kind in kinds]
    for file, kind in zip(table.file, kinds, strict=True):
        paint(file, kind, random)
    others = [
        {"name": "place", "cost": 1, "kind": "geo", "columns": ["lat"]},
        {"name": "dna", "cost": 9, "kind": "dna", "columns": ["read"], "k": 2},
    ]
    model = fit(source(table, modalities=[SCRATCH, *others]), order="adaptive", estimator=DeepEnsemble(**QUICK))
    assert model.metrics["stages"][-1]["accuracy"] > 0.9 and load("out/alma.ckpt").decide(table).equals(
        model.decide(table)
    )


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        ({"reorder": True}, [], "`reorder` has a meaning only for a list"),
        ({"guarantee": "stage"}, [], "`guarantee: stage` has a meaning only"),
        ({"estimator": ["DUQ"] * 3}, [], "An estimator for each stage has"),
        ({}, [{"alone": True}], "`alone`"),
        ({}, [{"after": ["scale"]}, {"after": ["look"]}], "runs in a circle"),
        ({}, [{"fees": {"draw": 1}}, {"fees": {"draw": 2}}], 'The fee "draw" is 1'),
        ({"max_cost": 3}, [{"given": True}, {"given": True}], "what is `given` costs 4"),
    ],
)
def test_what_cannot_work_gets_one_line_before_any_training(model, changes, words, tmp_path):
    modalities = [own | change for own, change in zip(MODALITIES, [*changes, {}, {}, {}], strict=False)]
    assert words in refusal("fit", "--config", config(model=model | {"order": "adaptive"}, modalities=modalities))
    assert not list(tmp_path.glob("out/*.ckpt"))


@pytest.mark.slow
def test_a_long_list_shares_one_predictor_and_keeps_its_order():
    table = specimens().assign(**{f"x{n}": np.random.default_rng(n).normal(size=400) for n in range(11)})
    modalities = MODALITIES + [{"name": f"x{n}", "cost": 1, "columns": [f"x{n}"]} for n in range(11)]
    model = fit(TableDataModule(table, "kind", modalities))
    names = [modality["name"] for modality in modalities]
    routes = [[names.index(name) for name in route.split("|")] for route in model.decide(table).bought]
    assert len(model.fitted.predictor.estimators) == 1 and all(
        route == sorted(route) and not route[0] for route in routes
    )
    with pytest.raises(InputError, match="every class"):
        model.recalibrate(error_costs={"bee": 1})
