"""A network for one modality and a search of references for another. Generated specimens."""

import numpy as np
import pandas as pd
import pytest

from alma_lightning import Cascade, DeepEnsemble, InputError, TableDataModule, load
from tests.references.test_species import DNA, RANKS, insects
from tests.support import DEFAULTS, QUICK, fit, succeeds

LOOK = {"name": "look", "cost": 1, "columns": ["look_*"], "encoding": "standard"}


def photographed(species=12, each=60, seed=0):
    """Four of 40 traits tell the species. The nearest reference is mostly near in the others."""
    table = insects(species, each, seed, letters=200)
    number, traits = np.arange(len(table)) // each, np.random.default_rng(seed).normal(size=(len(table), 40))
    traits[:, :4] += 6 * (number[:, None] >> np.arange(4) & 1)
    return table.join(pd.DataFrame(traits.round(2)).add_prefix("look_"))


def fitted(estimator, folder="out", **settings):
    data = TableDataModule(photographed(), "species", [LOOK, DNA], id="specimen", ranks=RANKS)
    return fit(data, folder, estimator=estimator, **DEFAULTS | {"alpha": 0.1, "alpha_new": None} | settings)


@pytest.mark.slow
def test_each_modality_is_served_by_its_own_and_new_species_can_be_added():
    pooled, new = fitted([DeepEnsemble(**QUICK), "NearestReference"], novelty=0.02), photographed(each=50, seed=1)
    searched = fitted("NearestReference", "searched")

    def accuracy(model, modalities):
        return (model.beliefs(new, modalities).iloc[:, :12].idxmax(axis=1) == new.species).mean()

    assert accuracy(pooled, "look") > 0.85 > accuracy(searched, "look") + 0.2
    assert min(accuracy(pooled, "barcode"), accuracy(pooled, None)) > 0.99
    decided = pooled.decide(new, read_all=False)
    assert pooled.fitted.order == "adaptive" and (decided.label == new.species).mean() > 0.88
    assert decided.cost.mean() < searched.decide(new).cost.mean() / 2
    assert load("out/alma.ckpt").decide(new, read_all=False).equals(decided)
    again = Cascade.load_from_checkpoint("out/alma.ckpt").hparams["estimator"]
    assert [each["name"] for each in again] == ["DeepEnsemble", "NearestReference"]

    later = photographed(13, 4, seed=2).tail(4)
    later.head(2).to_csv("verified.csv", index=False)
    succeeds("update", "--ckpt_path", "out/alma.ckpt", "--input", "verified.csv", "--output", "grown.ckpt")
    grown = load("grown.ckpt")
    assert grown.beliefs(later.tail(2)).iloc[:, :13].idxmax(axis=1).tolist() == ["G4 s12"] * 2


def test_the_modalities_that_are_not_searched_share_one_estimator():
    place = {"name": "place", "cost": 2, "columns": ["lat"]}
    with pytest.raises(InputError, match="share one estimator"):
        data = TableDataModule(photographed(), "species", [LOOK, place, DNA], id="specimen")
        fit(data, estimator=["DUQ", "RandomForest", "NearestReference"])
