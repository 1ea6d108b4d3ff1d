"""`max_requests`, and `explain`."""

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import Cascade, InputError, Modality, TableDataModule, load
from alma_lightning.policy import Prices
from tests.support import config, fit, refusal, source, specimens, succeeds

TESTS = ["a", "b", "c", "d"]
MODALITIES = [
    {"name": "chart", "cost": 0, "columns": ["chart"], "given": True},
    *({"name": name, "cost": 3, "columns": [name], "fees": {"visit": 2}} for name in TESTS),
]


def patients(count, seed):
    """Each test is a weak sign, so an unlimited case asks often."""
    random = np.random.default_rng(seed)
    sick = random.random(count) < 0.5
    table = pd.DataFrame({name: random.normal(1.7 * sick).round(2) for name in ["chart", *TESTS]})
    return table.assign(status=np.where(sick, "sick", "well"), id=[f"{seed}-{n}" for n in range(count)])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    fit(
        TableDataModule(patients(3000, 0), "status", MODALITIES, id="id"),
        folder,
        order="adaptive",
        alpha=0.04,
        max_requests=2,
    )
    return folder


def at_the_bench(model, truth):
    """Measure only what is asked for, until nothing is. Returns the decisions, and each case's visits."""
    known, visits = truth.assign(**dict.fromkeys(TESTS, np.nan)), np.zeros(len(truth), int)
    while ((decided := model.decide(known)).decision == "acquire").any():
        visits += decided.decision == "acquire"
        for name in TESTS:
            known[name] = truth[name].where(decided.next_modality.str.contains(name), known[name])
    assert (decided.cost == 3 * known[TESTS].notna().sum(axis=1) + 2 * (visits > 0)).all()
    return decided, visits


@pytest.mark.parametrize("limit", [1, 2, None])
def test_a_case_comes_back_no_more_often_than_allowed(folder, limit):
    model, new = Cascade.load_from_checkpoint(folder / "alma.ckpt"), patients(4000, 1)
    decided, visits = at_the_bench(model if limit == 2 else model.recalibrate(max_requests=limit), new)
    assert visits.max() == limit if limit else visits.max() > 2
    assert decided.equals(model.decide(new, read_all=False)) and (decided.decision == "answer").mean() > 0.9
    assert np.mean([status in own for status, own in zip(new.status, decided["set"], strict=True)]) > 0.935


def test_a_request_names_all_that_it_lacks_and_pays_a_fee_once(folder):
    succeeds("calibrate", "--ckpt_path", folder / "alma.ckpt", "--output", "one.ckpt", "--max_requests", 1)
    model, unsure = load("one.ckpt"), pd.DataFrame({"chart": [0.85]})
    first, *rest = asked = model.decide(unsure).next_modality[0].split("|")
    assert rest and model.decide(unsure.assign(**{rest[-1]: 1})).next_modality[0] == "|".join(asked[:-1])
    failed = model.decide(unsure.assign(**dict.fromkeys(asked, "failed")))
    assert (failed.decision[0], failed.next_modality[0]) == ("abstain", "")
    unsure.to_csv("new.csv", index=False)
    out = succeeds("predict", "--ckpt_path", "one.ckpt", "--input", "new.csv", "--output", "out.csv").out
    assert f"That is {3 * len(asked) + 2:.2f} in all" in out and f"Measure {first} for 1" in out


def test_the_report_counts_requests_and_prices_the_limit(folder):
    report = (folder / "report.html").read_text()
    assert "made none" in report and "The limit is 2." in report and "With the limit, the plan costs" in report
    assert "made 3" not in report and "at most 2 times" in (folder / "protocol.html").read_text()


def test_the_price_of_a_request_by_hand():
    prices = Prices([Modality(**each) for each in MODALITIES], max_cost=9)
    menu = torch.tensor([[0, 1, 1, 0, 0], [0, 1, 0, 0, 0], [0, 1, 1, 1, 0]]).bool()
    bought = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 0, 0, 0]]).bool()
    assert prices.of_requests(menu, bought, ~bought).tolist() == [[8, 5, np.inf], [3, np.inf, np.inf]]


@pytest.mark.parametrize(("message", "model"), [("`max_requests` needs", {}), ("from 1", {"max_requests": 0})])
def test_a_limit_that_cannot_be_kept_gets_one_line(message, model):
    assert message in refusal("fit", "--config", config(model={"max_requests": 2} | model))


@pytest.mark.parametrize(
    "settings", [{"order": "listed"}, {"order": "adaptive", "max_requests": 1}, {"order": "flowchart"}], ids=str
)
@pytest.mark.slow
def test_explain_tells_what_decide_did(settings):
    fit(source(specimens(600)), **settings)
    model, cases = load("out/alma.ckpt"), specimens(30, 1)
    for (_, case), decided in zip(cases.iterrows(), model.decide(cases, read_all=False).itertuples(), strict=True):
        steps = model.explain(case)
        last = steps.iloc[-1]
        assert ("|".join(steps.modality), "|".join(last["set"]), last.cost) == (
            decided.bought,
            decided.set,
            decided.cost,
        )
        assert max(last.probabilities.values()) == pytest.approx(decided.probability, abs=1e-5)
        results = {name: cell for own in steps.results for name, cell in own.items()}
        assert results and all(cell == case[name] or float(cell) == case[name] for name, cell in results.items())
        start = pd.Series(last.probabilities) - pd.DataFrame(list(steps.change)).sum()
        assert start.to_numpy() == pytest.approx(1 / 3, abs=0.12)


def test_explain_names_what_failed_and_what_is_awaited(model):
    steps = model.explain({"length": "failed", "colour": "red"})
    assert list(steps.status) == ["failed", "awaited"] and list(steps.modality) == ["look", "scale"]
    with pytest.raises(InputError, match="one case, not 2"):
        model.explain(specimens(2))
