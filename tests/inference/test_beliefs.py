"""Probabilities, AU and EU for any subset."""

import numpy as np
import pandas as pd
import pytest

from alma_lightning import Cascade, InputError
from tests.support import CLASSES, specimens


def test_they_are_those_on_which_the_decisions_rest(model):
    cases = specimens(100, 1)
    decided = model.decide(cases)
    assert decided.bought.nunique() > 1
    for bought, own in decided.groupby("bought"):
        beliefs = model.beliefs(cases.loc[own.index], bought.split("|"))
        np.testing.assert_allclose(beliefs[CLASSES].sum(axis=1), 1)
        np.testing.assert_allclose(beliefs[CLASSES].max(axis=1), own.probability, atol=1e-4)
        np.testing.assert_allclose(beliefs[["aleatoric", "epistemic"]], own[["aleatoric", "epistemic"]], atol=1e-4)


def test_only_the_subset_is_read_and_a_case_that_lacks_it_gets_nan(model):
    cases = specimens(20, 1)
    alone = cases[["weight"]].mask(cases.index.to_series() == 3, axis=0)
    beliefs = model.beliefs(alone, "scale")
    assert beliefs.loc[3].isna().all()
    np.testing.assert_allclose(beliefs.drop(3), model.beliefs(cases, "scale").drop(3))
    with pytest.raises(InputError, match="scael"):
        model.beliefs(cases, "scael")


def test_a_mask_goes_by_the_cases_index_and_has_no_gaps(model):
    cases = specimens(6, 1)
    mask = pd.DataFrame({"look": True, "lab": [True, False] * 3})
    pd.testing.assert_frame_equal(model.beliefs(cases, mask[::-1]), model.beliefs(cases, mask))
    with pytest.raises(InputError, match="empty cells"):
        model.beliefs(cases, mask.assign(lab=float("nan")))


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda model: model.decide(specimens(2), acquire=print), "maps each modality"),
        (lambda model: model.decide("cases.csv"), "must be a DataFrame"),
        (lambda model: model.explain("00001"), "takes a row"),
        (lambda model: Cascade(alpha="0.1"), "between 0 and 1"),
    ],
)
def test_an_argument_of_another_type_gets_one_line(model, call, words):
    with pytest.raises(InputError, match=words):
        call(model)
