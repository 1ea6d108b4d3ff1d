"""Users' own encoders, arrays, text and several photos. Generated data."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from alma_lightning import ALMAController, Encoder, InputError, Modality, TableDataModule, check_encoder, load
from alma_lightning.files.table import Table
from alma_lightning.own_classes import find_class
from alma_lightning.training.features import FeatureStore
from tests import own_parts
from tests.datamodules.test_images import paint
from tests.support import (
    CLASSES,
    MODALITIES,
    ROOT,
    config,
    encoded,
    encoder_of,
    fit,
    program,
    refusal,
    specimens,
    succeeds,
)

SIGNAL = {"name": "signal", "cost": 2, "kind": "array", "columns": ["signal"]}
NOTE = {"name": "note", "cost": 2, "kind": "text", "columns": ["note"]}


def signals(rows=400, seed=0):
    """A class's shape lies anywhere along the signal, so a convolution finds it and a flat table does not."""
    table, random = specimens(rows, seed), np.random.default_rng(seed)
    shapes = {"1": [3, 3, 3, 3], "NA": [3, -3, 3, -3], "bee": [3, 3, -3, -3]}
    values = random.normal(size=(rows, 120)) * 0.5
    for own, kind, start in zip(values, table.kind, random.integers(116, size=rows), strict=True):
        own[start : start + 4] += shapes[kind]
    return table.assign(signal=list(values.round(3)), word=table.kind + " word")


def data(table, *modalities):
    return TableDataModule(table, "kind", modalities, id="specimen", cache="cache")


def accuracy(model):
    return model.metrics["stages"][-1]["accuracy"]


@pytest.mark.parametrize("order", ["listed", "adaptive"])
def test_a_module_trains_beats_the_flat_table_and_loads(order):
    own = SIGNAL | {"encoder": own_parts.Convolution(filters=12), "epochs": 30}
    model, new = fit(data(signals(), MODALITIES[1], own), order=order), signals(50, 1)
    assert accuracy(model) > 0.9 > 0.75 > accuracy(fit(data(signals(), MODALITIES[1], SIGNAL), "flat"))
    assert load("out/alma.ckpt").decide(new).equals(model.decide(new))


@pytest.mark.slow
def test_a_checkpoint_says_what_to_import_and_imports_nothing():
    Path("mine.py").write_text((ROOT / "tests" / "own_parts.py").read_text() + "open('imported', 'w')")
    own = SIGNAL | {"encoder": {"class_path": "mine.Convolution", "init_args": {"filters": 4}}, "epochs": 2}
    signals().to_parquet("signals.parquet")
    succeeds("fit", "--config", config(modalities=[own], path="signals.parquet"))
    os.remove("imported")  # noqa: PTH107
    command = ["predict", "--ckpt_path", "out/alma.ckpt", "--input", "signals.parquet", "--output", "decided.csv"]
    assert "--import mine" in program(*command).stderr and not Path("imported").exists()
    assert program(*command, "--import", "mine").returncode == 0
    here = load("out/alma.ckpt").decide(signals())
    assert pd.read_csv("decided.csv").probability.tolist() == here.probability.tolist()


def test_a_frozen_module_keeps_its_weights_and_sees_each_case_once(monkeypatch):
    module, seen, forward = own_parts.Convolution(), [], own_parts.Convolution.forward
    monkeypatch.setattr(
        own_parts.Convolution, "forward", lambda self, rows: (seen.append(len(rows)), forward(self, rows))[1]
    )
    source = data(signals(), SIGNAL | {"encoder": module, "training": "frozen"})
    source.initial_labels = 50
    model = fit(source, controller=ALMAController(rounds=2, labels_per_round=10))
    assert len(model.metrics["rounds"]) == 3 and sum(seen) == 400 + 200 + 2  # also for its scale, and to try its code
    assert torch.equal(model.fitted.encoders[0].network.layers[0].weight, module.layers[0].weight)


@pytest.mark.parametrize(
    "encoder", [{"class_path": own_parts.Letters, "init_args": {"alphabet": "1Nb"}}, "tests.own_parts.Embedded"]
)
def test_an_encoder_of_ones_own(encoder):
    table, own = signals(), {"name": "word", "cost": 1, "columns": ["word"], "encoder": encoder, "epochs": 3}
    check_encoder(own, table)
    fit(data(table, own))
    assert load("out/alma.ckpt").decide(table).label.tolist() == table.kind.tolist()


def test_the_check_catches_an_encoder_that_looks_at_its_batch():
    class Centred(Encoder):
        def forward(self, cells):
            return torch.tensor((cells - cells.mean()).to_numpy())

    with pytest.raises(AssertionError, match="no other row"):
        check_encoder(MODALITIES[2] | {"encoder": Centred}, specimens())


@pytest.mark.parametrize(
    "modality",
    [
        MODALITIES[0],
        SIGNAL,
        SIGNAL | {"encoder": own_parts.Convolution},
        NOTE | {"columns": ["word"]},
        {"name": "place", "cost": 1, "kind": "geo", "columns": ["lat"]},
        {"name": "dna", "cost": 1, "kind": "dna", "columns": ["read"]},
        {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "backbone": "test_resnet", "size": 32}
        | {"training": "scratch"},
    ],
    ids=lambda modality: modality["name"],
)
def test_the_built_in_kinds_pass_the_public_check(modality):
    random, table = np.random.default_rng(0), signals(12).assign(file=[f"{row}.png" for row in range(12)])
    for number, file in enumerate(table.file):
        paint(file, number, random)
    check_encoder(
        modality, table.assign(lat=table.length, read=["".join(random.choice(list("ACGT"), 80)) for _ in table.file])
    )


def test_arrays_in_every_spelling_give_the_same_features():
    values = np.array([[1.5, -2, 3e-3, 4], [0, 1, 2, 3]], np.float32)
    np.save("first.npy", values[0])
    encoder = encoder_of(pd.DataFrame({"signal": list(values)}), Modality(**SIGNAL))
    spellings = [
        "[1.5, -2, 0.003, 4]",
        str(values[0]),
        "1.5 -2 3e-3 4",
        "1,5; -2; 0,003; 4",
        "first.npy",
        values[0].tolist(),
    ]
    spellings.append("[[1.5, -2], [0.003, 4]]")
    cells = encoder.read(Table(pd.DataFrame({"signal": spellings}))).cells
    assert torch.equal(encoder.network_inputs(cells), torch.tensor(values[[0] * 7]))


@pytest.mark.parametrize(
    ("cell", "encoder", "words"),
    [
        (np.zeros(7), None, 'row 6 (case "00005"), column "signal": "a list of 7'),
        ("gone.npy", None, '"gone.npy" does not exist'),
        ("[1, 2, ..., 9]", None, "cut short"),
        (np.full(120, -99), "nan", '(case "00005")'),
        (np.zeros(120), "shape", 'of modality "signal" gave'),
    ],
)
def test_bad_arrays_and_encoders_get_one_line(cell, encoder, words):
    table = signals()
    table.at[5, "signal"] = cell
    own = SIGNAL | ({"encoder": {"class_path": own_parts.Broken, "init_args": {"how": encoder}}} if encoder else {})
    with pytest.raises(InputError) as refused:
        fit(data(table, own))
    assert words in str(refused.value) and "\n" not in str(refused.value)


def test_a_pickled_array_is_not_opened():
    np.save("objects.npy", np.array([{}], object))
    with pytest.raises(InputError, match="no even list"):
        fit(data(signals().assign(signal="objects.npy"), SIGNAL))


@pytest.mark.parametrize(
    ("modality", "words"),
    [
        (SIGNAL | {"encoder": "nowhere.Net"}, 'Cannot import "nowhere"'),
        (SIGNAL | {"encoder": "torch.nn.Linnear"}, 'no class "Linnear"'),
        (SIGNAL | {"encoder": "os.system"}, 'no class "system"'),
        (NOTE | {"options": {"model": "./no/such/model"}}, 'Modality "note": cannot load the model'),
        ({"kind": "image", "backbone": "resnet18.a9_in1k"}, 'Did you mean "resnet18.a'),
    ],
)
def test_a_name_that_does_not_exist_gets_one_line(modality, words):
    paint("a.png", 0, np.random.default_rng(0))
    table = specimens().assign(signal="1 2", note="a.png")
    assert words in refusal("fit", "--config", config(table, modalities=[NOTE | modality]))


def test_a_module_whose_arguments_cannot_be_told_must_be_passed_again():
    class Secretive(nn.Module):
        def __init__(self, size=2):
            super().__init__()
            self.layer = nn.Linear(size, 2)

    assert Modality(**SIGNAL, encoder=Secretive(5)).encoder["passed"]
    assert "passed" not in Modality(**SIGNAL, encoder=Secretive()).encoder


@pytest.mark.parametrize(
    "words", [["red wing", "long leg", "soft hair"], ["红色翅膀", "长腿", "软毛"], ["लाल पंख", "लंबी टांग", "मुलायम बाल"]]
)
def test_text_in_any_script_and_empty_text_is_missing(words):
    table, random = specimens(), np.random.default_rng(0)
    filler = ["".join(random.choice(list("的一是在不了"), 5)) for _ in table.kind]
    table["note"] = filler + table.kind.map(dict(zip(CLASSES, words, strict=True))).radd(" " * words[0].isascii()) + "!"
    model = fit(data(table, NOTE))
    assert accuracy(model) > 0.95
    decided = model.decide(table.head(3).assign(note=["", "  ", "never seen before"]))
    assert decided.decision[:2].tolist() == ["acquire"] * 2 and decided.bought[2] == "note"


def test_several_photos_of_which_some_are_missing():
    table, random = specimens(200), np.random.default_rng(0)
    for view in ("dorsal", "lateral"):
        table[view] = [f"{view}{row}.png" for row in range(200)]
        for file, kind in zip(table[view], table.kind, strict=True):
            paint(file, CLASSES.index(kind), random)
    table.loc[::3, "dorsal"], table.loc[1::3, "lateral"] = None, "-"
    photo = {"name": "photo", "cost": 1, "kind": "image", "columns": ["dorsal", "lateral"], "size": 32}
    source = data(table, photo | {"backbone": "test_resnet", "training": "scratch", "epochs": 4})
    model = fit(source)
    encoder = model.fitted.encoders[0]
    torch.testing.assert_close(
        encoded(encoder, source.cases.written), FeatureStore(source.cases, [encoder]).features[0], atol=1e-3, rtol=0
    )
    assert accuracy(model) > 0.85
    assert model.decide(table.head(1).assign(dorsal=None, lateral=None)).decision[0] == "acquire"


@pytest.mark.parametrize("backbone", ["crossvit_tiny_240", "halonet26t", "test_vit"])
def test_a_backbone_with_a_fixed_input_size(backbone):
    paint("a.png", 0, np.random.default_rng(0))
    modality, cells = (
        Modality("photo", 1, ["file"], "image", backbone=backbone, training="scratch"),
        pd.DataFrame({"file": ["a.png"]}),
    )
    encoder = encoder_of(cells, modality)
    assert encoded(encoder, cells).shape == (1, encoder.width)


@pytest.mark.parametrize(
    "modality",
    [
        NOTE | {"options": {"model": "sentence-transformers/all-MiniLM-L6-v2"}},
        NOTE | {"kind": "image", "backbone": "hf-hub:timm/resnet18.a1_in1k", "size": 32},
    ],
    ids=["text", "image"],
)
@pytest.mark.slow
def test_a_model_from_the_hub_decides_alike_without_a_network(modality):
    table = specimens(150).assign(note=lambda table: table.kind + ".png")
    for number, name in enumerate(CLASSES):
        paint(f"{name}.png", number, np.random.default_rng(0))
    succeeds("fit", "--config", config(table, modalities=[modality]))
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": "nothing"}
    done = program(
        "predict", "--ckpt_path", "out/alma.ckpt", "--input", "specimens.csv", "--output", "a.csv", env=offline
    )
    assert done.returncode == 0, done.stderr
    assert pd.read_csv("a.csv", dtype=str, keep_default_na=False).label.tolist() == table.kind.tolist()


def test_an_argument_kept_under_another_name_is_noticed():
    class Scaled(nn.Module):
        def __init__(self, gain=1.0):
            super().__init__()
            self.factor = gain

    assert Modality(**SIGNAL, encoder=Scaled(100.0)).encoder["passed"]


@pytest.mark.parametrize("path", ["__main__.Flatten", "__main__.Encoder"])
def test_a_librarys_class_does_not_stand_in_for_the_users(path):
    with pytest.raises(InputError):
        find_class(path)


def test_a_list_without_numbers_is_not_measured():
    model, hollow = (
        fit(data(signals(), SIGNAL), estimator="EvidentialKNN"),
        ["[]", "[nan, NaN]", [], np.full(120, np.nan)],
    )
    assert set(model.decide(signals(4).assign(signal=hollow)).decision) == {"acquire"}
