"""Shards that a user already has, as webdataset itself writes them."""

import gzip
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from webdataset import ShardWriter

from alma_lightning import AlmaWarning, load
from alma_lightning.files.readers import read_table
from tests.checkpoint.test_storage import Bomb
from tests.scale.trays import FROZEN, photo_table
from tests.support import MODALITIES, config, refusal, succeeds


@pytest.fixture
def table():
    Path("shards").mkdir()
    with ShardWriter("shards/part-%02d.tar", maxcount=50, verbose=0) as shards:
        for row in (table := photo_table()).itertuples():
            sample = {"__key__": f"tray/{row.specimen}", "png": Path(row.file).read_bytes(), "kind.txt": row.kind}
            sample |= {"json": {"gene_a": row.gene_a, "gene_b": row.gene_b}, "npy": np.arange(3) + row.Index}
            shards.write(sample | {"pkl": pickle.dumps(Bomb())})
    return table


def test_shards_are_fitted_and_decided_where_they_lie(table):
    modalities = [FROZEN | {"columns": ["photo"]}, MODALITIES[2]]
    succeeds("fit", "--config", config(path="shards/part-{00..03}.tar", id="id", modalities=modalities))
    assert not any(tarfile.open(copy).getnames() for copy in Path("cache").rglob("*.tar"))  # noqa: SIM115
    Path("packed.tgz").write_bytes(gzip.compress(Path("shards/part-00.tar").read_bytes()))
    from_files = load("out/alma.ckpt").decide(table.rename(columns={"file": "photo"}))
    for shards, cases in (("shards", 200), ("packed.tgz", 50)):
        succeeds("predict", "--ckpt_path", "out/alma.ckpt", "--input", shards, "--output", "d.parquet")
        decided = pd.read_parquet("d.parquet")
        assert decided.id.equals("tray/" + table.specimen[:cases].rename("id"))
        pd.testing.assert_frame_equal(decided.iloc[:, 1:], from_files.iloc[:cases, 1:], atol=1e-5)
    assert (from_files.label == table.kind).mean() > 0.8 and not Path("exploded").exists()


def test_init_drafts_a_config_for_shards(table):
    succeeds("init", "shards", "--label", "kind")
    modalities = yaml.safe_load(Path("shards.yaml").read_text())["data"]["init_args"]["modalities"]
    assert [each["columns"] for each in modalities if each.get("kind") == "image"] == [["photo"]]


@pytest.mark.parametrize("damage", ["cut between two cases", "cut in a photo", "overwritten"])
def test_a_damaged_shard_is_named_and_costs_only_its_own_cases(table, damage):
    shard = Path("shards/part-01.tar")
    with tarfile.open(shard) as tar:
        members = [member for member in tar if "00070" in member.name]
    content, first, last = shard.read_bytes(), members[0].offset, members[-1]
    spoilt = {
        "cut between two cases": content[:first],
        "cut in a photo": content[: last.offset_data + 100],
        "overwritten": content[:first].ljust(last.offset_data + 100, b"x") + content[last.offset_data + 100 :],
    }
    shard.write_bytes(spoilt[damage])
    with pytest.warns(AlmaWarning, match=r"part-01\.tar is cut short or damaged"):
        read = read_table(Path("shards"), ["id", "npy"])
    lost = {"cut between two cases": range(70, 100), "cut in a photo": range(71, 100), "overwritten": [70]}[damage]
    assert [int(name[-3:]) for name in read["id"]] == [cell[0] for cell in read["npy"]]
    assert set(range(200)) - {cell[0] for cell in read["npy"]} == set(lost)


def test_what_is_no_shard_gets_one_line(run):
    Path("a.tar").write_text("no archive")
    for shards, words in (("a.tar", "holds no samples"), ("a{1..2}.tar", "There is no file a1.tar")):
        assert words in refusal("predict", "--ckpt_path", run / "alma.ckpt", "--input", shards, "--output", "d.csv")
