"""Probabilities, AU and EU for any subset."""

import numpy as np
import pytest

from alma_lightning import InputError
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
