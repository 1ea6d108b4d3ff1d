"""The verdict of one fit, on generated data."""

import pytest

from alma_lightning.judging.metrics import Bill, Savings
from alma_lightning.report.verdict import headline
from benchmarks.verdict import verdicts
from tests.support import MODALITIES, config, fit, refusal, source, specimens, succeeds


def bill(cost, answered, ours=5.0, noise=1.0, kind="panel", names=("x",)):
    return Bill(kind, list(names), cost, answered, 0, cost, cost - ours, [cost - ours - noise, cost - ours + noise])


def verdict(*rivals, priced=False, answered=0.9):
    return Savings(bill(5, answered, noise=0, kind="learnt"), dict(enumerate(rivals)), 100, priced, 200)


def test_a_saving_is_claimed_only_against_the_best_rival():
    assert verdict(bill(20, 0.9), bill(9, 0.9)).claimed
    assert "ALMA saves 4.00 a case (95% interval 3.00 to 5.00)" in headline(verdict(bill(20, 0.9), bill(9, 0.9)))
    today = bill(5.5, 0.9, kind="current")
    assert not verdict(bill(20, 0.9), today).claimed and "today's panel" in headline(verdict(bill(20, 0.9), today))
    assert not verdict(bill(9, 0.9), bill(10, 0.9, noise=6)).claimed


def test_no_saving_comes_from_a_price_that_the_user_never_set():
    leaves_more_open = verdict(bill(2, 0.6))  # 3 less on tests, for 0.3 more open cases
    assert not leaves_more_open.claimed and leaves_more_open.break_even(leaves_more_open.ranked()[0]) == pytest.approx(
        10
    )
    assert "cheaper if an open case costs you more than about 10.00" in headline(leaves_more_open)
    answers_more = verdict(bill(9, 1.0))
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
    assert novel > 0.02 and all(own.answered <= 1 - novel + 1e-9 for own in savings.rivals.values())
    assert {own.mean_cost for own in savings.rivals.values() if own.kind == "current"} == {10}
    assert all(own.mean_cost <= 4 for own in savings.rivals.values() if own.kind != "current")


def test_todays_panel_is_named_and_one_modality_gets_no_verdict():
    assert (
        "Today's panel costs 11.00 a case"
        in succeeds("fit", "--config", config(model={"current": ["look", "lab"]})).out
    )
    assert 'Did you mean "lab"' in refusal("fit", "--config", config(model={"current": ["labs"]}), "--restart")
    assert "Verdict" not in succeeds("fit", "--config", config(modalities=MODALITIES[2:])).out
