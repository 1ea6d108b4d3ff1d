"""The verdict of one fit, on generated data."""

from contextlib import chdir
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom

from alma_lightning.conformal.monitoring import beyond_luck
from alma_lightning.judging.metrics import Check, Monitor, PlanCost, Savings
from alma_lightning.judging.validation import Fit, Validation
from alma_lightning.report.validation import findings
from alma_lightning.report.verdict import adoption, headline, saving, shown
from alma_lightning.report.words import cost, evidence
from benchmarks.verdict import verdicts
from tests.support import MODALITIES, config, fit, refusal, source, specimens, succeeds


def cost_of(cost, answered, ours=5.0, noise=1.0, kind="panel", names=("x",)):
    return PlanCost(kind, list(names), cost, answered, 0, cost, cost - ours, [cost - ours - noise, cost - ours + noise])


def verdict(*baselines, priced=False, answered=0.9):
    return Savings(cost_of(5, answered, noise=0, kind="learnt"), dict(enumerate(baselines)), 100, priced, 200)


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("verdict")):
        return fit(source(specimens())).results


def test_a_saving_is_claimed_only_against_the_best_rival():
    assert verdict(cost_of(20, 0.9), cost_of(9, 0.9)).claimed
    assert "ALMA saves 4.00 a case (95% interval 3.00 to 5.00)" in headline(verdict(cost_of(20, 0.9), cost_of(9, 0.9)))
    today = cost_of(5.5, 0.9, kind="current")
    assert not verdict(cost_of(20, 0.9), today).claimed and "today's panel" in headline(
        verdict(cost_of(20, 0.9), today)
    )
    assert not verdict(cost_of(9, 0.9), cost_of(10, 0.9, noise=6)).claimed


def test_no_saving_comes_from_a_price_that_the_user_never_set():
    leaves_more_open = verdict(cost_of(2, 0.6))  # 3 less on tests, for 0.3 more open cases
    assert not leaves_more_open.claimed and leaves_more_open.break_even(leaves_more_open.ranked()[0]) == pytest.approx(
        10
    )
    assert "cheaper if a referral costs you more than about 10.00" in headline(leaves_more_open)
    answers_more = verdict(cost_of(9, 1.0))
    assert not answers_more.claimed and "less than about 40.00" in headline(answers_more)


def test_a_rival_learns_its_own_panel():
    """The listed order cannot buy the assay alone, and its predictor has never seen that subset."""
    truth, stated = verdicts("a useless screen, listed first", seed=0, samples=10)
    assert -5 <= truth < -2 and not any(own.claimed for own in stated)
    assert sum("A fixed panel is better" in headline(own) for own in stated) >= 8


@pytest.mark.slow
def test_the_interval_holds_the_true_saving():
    truth, stated = verdicts("a useful screen", seed=0)
    intervals = [own.against_the_best().interval for own in stated]
    assert truth > 5 and sum(low <= truth <= high for low, high in intervals) >= 0.85 * len(intervals)
    assert sum(low <= 1.5 * truth <= high for low, high in intervals) < 0.2 * len(intervals)


def test_rivals_keep_the_cap_and_set_novel_cases_aside_too():
    model = fit(source(specimens(1000)), max_cost=4, novelty=0.2, current=["lab"])
    savings, novel = model.results.savings, model.results.test.novel
    assert novel > 0.02 and all(own.answered <= 1 - novel + 1e-9 for own in savings.baselines.values())
    assert {own.mean_cost for own in savings.baselines.values() if own.kind == "current"} == {10}
    assert all(own.mean_cost <= 4 for own in savings.baselines.values() if own.kind != "current")


def test_todays_panel_is_named_and_one_modality_gets_no_verdict():
    assert (
        "Today's panel costs 11.00 a case"
        in succeeds("fit", "--config", config(model={"current": ["look", "lab"]})).out
    )
    assert 'Did you mean "lab"' in refusal("fit", "--config", config(model={"current": ["labs"]}), "--restart")
    assert "Verdict" not in succeeds("fit", "--config", config(modalities=MODALITIES[2:])).out


def test_a_plan_that_misses_a_class_is_not_to_be_adopted_whatever_it_saves():
    metrics = fit(source(specimens())).results
    metrics.savings = verdict(cost_of(20, 0.9))
    assert adoption(metrics)[0] == "Yes."
    metrics.savings = verdict(cost_of(2, 0.6))
    assert adoption(metrics) == (
        "It depends.",
        "It beats the best fixed panel if a referral costs you more than about 10.00.",
    )
    metrics.savings = verdict(cost_of(20, 0.9))
    metrics.classes[0].coverage, metrics.classes[0].coverage_interval = 0.3, [0.2, 0.4]
    assert adoption(metrics) == ("Not as it is.", f'It misses 70.0% of "{metrics.classes[0].name}".')
    holding = Monitor(60, 60, 0, 0, [Check("cases", 60, 1, 0.07, False, True)], False, "holds", [])
    assert (
        adoption(replace(metrics, monitor=holding))[0]
        == adoption(replace(metrics, class_count=500))[0]
        == "Not as it is."
    )
    metrics.test.coverage = 0.75
    assert adoption(metrics)[0] == "No."


def test_a_mean_over_different_panels_has_no_panels_name(metrics):
    def mean_over(*panels):
        savings = [verdict(cost_of(cost, 0.9, names=[name])) for name, cost in panels]
        return Validation.of("", [Fit("", replace(metrics, savings=one)) for one in savings]).savings

    assert mean_over(("TSH", 22), ("TSH", 22)).ranked()[0].modalities == ["TSH"]
    mixed = mean_over(("TSH", 22), ("T3", 12))
    assert mixed.ranked()[0].mean_cost == 17 and "the best fixed panel, which varies by fit" in headline(mixed)


@pytest.mark.parametrize("kind", ["panel", "current", "everything", "cheapest"])
def test_the_text_the_chart_and_the_table_mean_one_plan_by_one_name(kind, metrics):
    others = [other for other in ("panel", "current", "everything", "cheapest") if other != kind]
    savings = verdict(*(cost_of(20, 0.9, kind=other) for other in others), cost_of(9, 0.9, kind=kind))
    metrics = replace(metrics, savings=savings, terms=replace(metrics.terms, error_costs={"bee": 1}))
    name = "today's panel" if kind == "current" else "the best fixed panel"
    rows = {title.lower(): plan.mean_cost for title, plan in shown(savings, "buying everything")}
    assert len(rows) == 4 and {title for title, spent in rows.items() if spent == 9} == {name}
    for text in (adoption(metrics)[1], saving(savings), headline(savings), cost(metrics).split("With the price")[1]):
        assert {title for title in {*rows, "the best fixed panel"} if title in text} == {name}


def test_a_chosen_panel_that_refers_far_more_is_not_called_as_good():
    savings = verdict(cost_of(9, 0.95), answered=0.3)
    savings.cascade.kind = "panel"
    assert "cheaper if a referral costs you less than about 6.15" in headline(savings)


@pytest.mark.parametrize("guarantee", ["cascade", "classwise", "answers"])
def test_errors_beyond_alpha_are_never_called_in_line_with_the_guarantee(guarantee):
    metrics = fit(source(specimens(1000)), guarantee=guarantee, alpha=0.1).results

    def with_error(error):
        figures = {"coverage": 1 - error, "error_among_answered": error, "error_interval": [error - 0.1, error + 0.1]}
        parts = [replace(part, coverage=1 - error * (part is metrics.parts[-1])) for part in metrics.parts]
        return replace(metrics, test=replace(metrics.test, **figures), parts=parts)

    def over_fits(*errors):
        return findings(Validation.of("", [Fit("", with_error(error)) for error in errors]), metrics)["Guarantee"]

    for error, said in {
        0.1: "in line with the guarantee.",
        0.12: "could explain it.",
        0.6: "by more than chance.",
    }.items():
        assert evidence(with_error(error)).endswith(said) and said in over_fits(*[error] * 5)
    assert "in line" in over_fits(0.12, 0.06) and "worse than guaranteed. Single fits" in over_fits(0.05, 0.9)


def test_a_sound_guarantee_for_ten_classes_is_seldom_said_to_fall_short():
    """Scores are uniform, so a threshold's rank tells its misses. The control tests each class by its interval."""
    random = np.random.default_rng(0)
    rates = 1 - np.sort(random.random((300, 10, 199)))[..., 189]
    said = [beyond_luck(random.binomial(200, fit).max(), 200, 0.05, 199, 10) for fit in (*rates, *3 * rates)]
    control = binom.sf(random.binomial(200, rates).max(1) - 1, 200, 0.05) < 0.025
    assert np.mean(said[:300]) < 0.06 and control.mean() > 0.4 and np.mean(said[300:]) > 0.9
