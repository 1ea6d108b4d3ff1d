"""The terms that labs think in, on generated cases. Each guarantee has a control that fails."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import AlmaWarning, Cascade, TableDataModule, load
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy.walking import walk
from tests.guarantees.test_matrix import cohort_of
from tests.support import MODALITIES, ROOT, config, fit, refusal, specimens, succeeds

ALPHAS = {"1": 0.02, "NA": 0.3, "bee": 0.1}


def two_sites(rows, seed):
    """The south measures badly."""
    table, random = specimens(rows, seed), np.random.default_rng([seed, 1])
    south = random.random(rows) < 0.3
    for column in ("length", "weight", "gene_a", "gene_b"):
        table[column] += (south * random.normal(0, 0.6, rows)).round(2)
    return table.assign(site=np.where(south, "south", "north"), tray=range(rows))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    fit(TableDataModule(two_sites(3000, 0), "kind", MODALITIES, strata="site"), folder, alpha=0.1)
    return folder / "alma.ckpt"


def over_splits(model, strata=None):
    """The new rows' chance of being covered, over 100 draws of 400 calibration rows."""
    table, policy, guarantee = two_sites(12_000, 1), model.calibrated.policy, model.calibrated.guarantee
    pool = cohort_of(model, table).remembering()
    pool.strata = torch.tensor((table.site == "south").to_numpy()).long()
    routes, covered = walk(pool, policy, guarantee), []
    for _ in range(100):
        held_out = HeldOutCohorts(pool.first(0), pool.take(torch.randperm(len(pool))[:400]), strata, None, False)
        covered.append(guarantee.outcome(routes, held_out.thresholds(policy, guarantee)).covered)
    return table.assign(covered=torch.stack(covered).double().mean(0))


def test_strata_keep_the_promise_where_one_threshold_breaks_it(checkpoint):
    apart = over_splits(load(checkpoint), ["north", "south"]).groupby("site").covered.mean()
    together = over_splits(load(checkpoint)).groupby("site").covered.mean()
    assert apart.between(0.89, 0.92).all() and together["south"] < 0.85


def test_deciding_uses_each_cases_stratum_and_promises_nothing_to_an_unknown_one(checkpoint):
    model, new = load(checkpoint), two_sites(4000, 2)
    decided = model.decide(new.assign(site=new.site.str.upper()))
    covered = pd.Series([kind in own.split("|") for kind, own in zip(new.kind, decided["set"], strict=True)])
    assert covered.groupby(new.site).mean().min() > 0.85 and set(decided.promised) == {"yes"}
    with pytest.warns(AlmaWarning, match="strictest thresholds"):
        elsewhere = model.decide(new.assign(site="east"))
    assert set(elsewhere.promised) == {"no"} and (elsewhere.cost >= decided.cost).all()


def test_an_alpha_for_each_class_holds_where_their_mean_does_not(checkpoint):
    def coverage(alpha):
        model = (
            Cascade.load_from_checkpoint(checkpoint).recalibrate(guarantee="classwise", alpha=alpha, strata=None).fitted
        )
        return over_splits(model).groupby("kind").covered.mean()

    own, control = coverage(ALPHAS), coverage(0.14)
    assert all(own[name] > 1 - alpha - 0.008 for name, alpha in ALPHAS.items()) and own["NA"] < 0.9
    assert control["1"] < 0.96


@pytest.mark.parametrize("order", ["listed", "adaptive"])
@pytest.mark.slow
def test_priced_errors_shift_the_answers_and_every_case_gets_one(order):
    new, model = specimens(3000, 1), fit(TableDataModule(specimens(1500), "kind", MODALITIES), order=order)

    def total(prices):
        decided = model.recalibrate(guarantee="none", error_costs=prices).decide(new, read_all=False)
        assert set(decided.decision) == {"answer"} and set(decided.promised) == {"no"}
        return (decided.cost + new.kind.map(dear) * (decided.label != new.kind)).mean(), (
            decided.label[new.kind == "bee"] != "bee"
        ).mean()

    dear, cheap = {"1": 30, "NA": 30, "bee": 600}, {"1": 30, "NA": 30, "bee": 30}
    (aware, missed), (unaware, missed_unaware) = total(dear), total(cheap)
    assert aware < 0.7 * unaware and missed < missed_unaware / 3 and aware < 14 + 30 * 0.1


@pytest.mark.parametrize("budget", [4, 7])
def test_a_budget_is_met_and_its_promise_kept(checkpoint, budget):
    model, new = Cascade.load_from_checkpoint(checkpoint).recalibrate(mean_cost=budget, strata=None), two_sites(6000, 3)
    decided = model.decide(new)
    missed = np.mean([kind not in own.split("|") for kind, own in zip(new.kind, decided["set"], strict=True)])
    # One calibration is off by some 15%.
    assert decided.cost.mean() == pytest.approx(budget, rel=0.3) and missed < model.fitted.terms.alpha + 0.04


def test_calibrate_changes_them_all(checkpoint):
    def calibrated(*flags):
        Path("new.ckpt").unlink(missing_ok=True)
        return succeeds("calibrate", "--ckpt_path", checkpoint, "--output", "new.ckpt", *flags).out

    assert '95% of "1", 70% of "NA"' in calibrated(
        "--guarantee", "classwise", "--alpha", "{1: 0.05, NA: 0.3, Bee: 0.1}"
    )
    assert 'each value of "colour"' in calibrated("--strata", "colour") and load("new.ckpt").layout.strata == "colour"
    assert "a mean cost of 6.00 buys" in calibrated("--mean_cost", 6)
    assert "Nothing is guaranteed" in calibrated(
        "--guarantee", "none", "--error_costs", "{1: 9, NA: 9, bee: 90}", "--without", "strata"
    )
    command = ["calibrate", "--output", "other.ckpt", "--ckpt_path"]
    assert 'Did you mean "site"' in refusal(*command, checkpoint, "--strata", "sight")
    assert "Fit again with `novelty`" in refusal(*command, checkpoint, "--novelty", 0.05)
    assert "kept no strata" in refusal(
        *command, ROOT / "tests/format-1/default-ensemble/alma.ckpt", "--strata", "colour"
    )
    succeeds("export", "--ckpt_path", checkpoint, "--output", "shared.ckpt")
    assert "exported" in refusal(*command, "shared.ckpt", "--mean_cost", 6)
    assert load("shared.ckpt").decide(two_sites(50, 1)).equals(load(checkpoint).decide(two_sites(50, 1)))


@pytest.mark.parametrize(
    ("model", "data", "words"),
    [
        ({"alpha": ALPHAS}, {}, "needs `guarantee: balanced` or `classwise`"),
        ({"guarantee": "none"}, {}, "Price errors under `error_costs`"),
        ({"guarantee": "none", "error_costs": ALPHAS, "mean_cost": 5}, {}, "Remove one of them"),
        ({"mean_cost": 5, "alpha": 0.1}, {}, "Remove `alpha` or `mean_cost`"),
        ({"mean_cost": 5, "max_cost": 4}, {}, "above `max_cost`"),
        ({"mean_cost": 0.5}, {}, "the cheapest plan costs"),
        ({"error_costs": {"1": 1, "NA": 1, "bea": 1}}, {}, 'no such class. Did you mean "bee"'),
        ({"error_costs": {"bee": 1}}, {}, 'Add one for "1", "NA"'),
        ({"guarantee": "none", "error_costs": ALPHAS}, {"strata": "site"}, "makes none"),
        ({}, {"strata": "sight"}, 'no column "sight" (the strata)'),
        ({"alpha": 0.02}, {"strata": "site"}, 'calibration rows where "site" is "south" and has'),
        (
            {"guarantee": "classwise", "alpha": 0.08},
            {"strata": "site"},
            'calibration rows where "site" is "south" and has',
        ),
    ],
)
def test_terms_that_cannot_hold_get_one_line(model, data, words):
    assert words in refusal("fit", "--config", config(two_sites(400, 0), model, **data))
