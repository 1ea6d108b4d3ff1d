import numpy as np
import pandas as pd
import torch
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning.cases import Split
from alma_lightning.datamodules import splitting
from alma_lightning.judging.evaluation import interval
from tests.support import source, specimens


def split_of(data):
    data.setup("fit")
    return pd.Series(data.cases.split, data.cases.ids).sort_index()


@given(st.integers(0, 10**6), st.integers(40, 300))
def test_a_group_never_straddles_and_each_split_gets_its_rows(seed, groups):
    random = np.random.default_rng(seed)
    names, usable = pd.Series(random.integers(groups, size=400)).astype(str), random.random(400) < 0.7
    split = splitting.deal(splitting.keys_of(names, seed), usable, splitting.Sizes(30, 0.2, 20))
    assert pd.Series(split).groupby(names).nunique().max() == 1
    wanted = {Split.TEST: 30, Split.CALIBRATION: round(0.2 * usable.sum()), Split.VALIDATION: 20}
    assert all(
        0 <= (usable & (split == part)).sum() - rows < names.value_counts().max() for part, rows in wanted.items()
    )


def test_the_split_follows_ids_not_row_order():
    assert split_of(source(specimens())).equals(split_of(source(specimens().iloc[::-1])))


def test_the_hash_that_checkpoints_rely_on_is_stable():
    assert splitting.keys_of(pd.Series(["007"])).tolist() == [-7781007999854861340]


def test_new_rows_never_bring_a_held_out_group_into_training():
    table = specimens().assign(tray=np.arange(400) // 4)
    data = source(table, group="tray")
    before, memory = split_of(data), data.describe_split()
    added = specimens(120, 1).assign(tray=np.arange(120))
    cases = source(pd.concat([added, table]), group="tray").restore_split(memory, data.cases.classes, Split.TRAIN)
    after = pd.Series(cases.split, cases.ids)
    assert after[before.index].equals(before)
    assert (after == Split.TRAIN).groupby(cases.groups.numpy()).nunique().max() == 1
    assert (after[added.specimen[100:]] == Split.TRAIN).all()


def test_intervals_against_tables_and_over_groups():
    hits = torch.arange(100) < 95
    np.testing.assert_allclose(interval(hits, torch.arange(100)), [0.8872, 0.9836], atol=1e-4)
    np.testing.assert_allclose(interval(hits.repeat(10), torch.arange(100).repeat(10)), [0.8872, 0.9836], atol=1e-4)
