"""A least probability for answers, on generated cases."""

import numpy as np
import pandas as pd
import pytest

from alma_lightning import TableDataModule
from alma_lightning.report.words import cautions
from tests.support import fit, refusal, specimens

TERMS = {
    "cascade": {"alpha": 0.2},
    "classwise": {"alpha": 0.3},
    "answers": {"alpha": 0.3},
    "stage": {"alpha": 0.2},
    "none": {"error_costs": {"1": 30, "NA": 10, "bee": 5}},
}


@pytest.mark.parametrize("guarantee", TERMS)
def test_no_answer_is_less_sure_and_the_promise_stands(model, guarantee):
    cases = specimens(1500, 1)
    free = model.recalibrate(guarantee=guarantee, **TERMS[guarantee]).decide(cases)
    floored = model.recalibrate(min_probability=0.9).decide(cases)
    answers = floored[floored.decision == "answer"]
    assert free.probability[free.decision == "answer"].min() < 0.8 and answers.probability.min() >= 0.9
    assert len(answers) > 500 and (answers.label == cases.kind[answers.index]).mean() > 0.9


def test_a_step_that_guesses_is_named_and_the_remedy_works():
    random = np.random.default_rng(0)
    sick, at_home = random.random((2, 4000)) < [[0.5], [0.2]]
    told = np.where(random.random(4000) < 0.75, sick, ~sick)
    table = pd.DataFrame({"sick": sick, "place": np.where(at_home, np.where(told, "a", "b"), "c")})
    table["assay"] = random.normal(8 * sick)
    modalities = [{"name": name, "cost": cost, "columns": [name]} for name, cost in (("place", 1), ("assay", 40))]

    def warnings(**terms):
        return " ".join(cautions(fit(TableDataModule(table, "sick", modalities), **terms).results))

    assert 'answers given after "place"' in (said := warnings()) and "`min_probability: 0.9`" in said
    assert "answers given after" not in warnings(min_probability=0.9)


def test_a_percentage_is_refused(run):
    command = ["calibrate", "--ckpt_path", run / "alma.ckpt", "--output", "new.ckpt"]
    assert "between 0 and 1" in refusal(*command, "--min_probability", 90)
