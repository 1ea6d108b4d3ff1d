import struct
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy.stats import norm
from sklearn.feature_extraction.text import CountVectorizer

from alma_lightning import AlmaWarning, InputError, Modality
from alma_lightning.files import pictures
from alma_lightning.modalities.kinds.dna import DnaEncoder, count_kmers, letters_of
from alma_lightning.predictors.imputer import fit_factors, impute
from tests.support import encoded, encoder_of


def encoder(table, kind="table", **settings):
    modality = Modality("m", 1, list(table), kind, **settings)
    return partial(encoded, encoder_of(table, modality))


@pytest.mark.parametrize("encoding", ["rank", "standard"])
def test_one_wild_value_does_not_wreck_a_column(encoding):
    values = norm.ppf(np.linspace(0.005, 0.995, 199))
    encode = encoder(pd.DataFrame({"x": [*(20 + 3 * values), 4649]}), encoding=encoding)
    np.testing.assert_allclose(encode(pd.DataFrame({"x": [17, 20, 23, np.nan]}))[:, 0], [-1, 0, 1, 0], atol=0.05)


def test_categories_ignore_case_and_an_empty_number_is_flagged():
    encode = encoder(pd.DataFrame({"c": ["a", "a", "b", "b"], "x": [1, 1, np.nan, 1]}))
    assert encode(pd.DataFrame({"c": [" B.", "new"], "x": [np.nan, 1]})).tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]


def test_no_seam_at_the_date_line_and_any_part_may_be_missing():
    table = pd.DataFrame(
        {"lat": [10, 10, 10, np.nan], "Longitude": [179.999, -179.999, 0, 5], "country": ["Fiji", "Fiji", "", "Peru"]}
    )
    east, west, far, in_part = encoder(table, "geo")(table)
    assert (east - west).norm() < 0.01 < 1 < (east - far).norm() and in_part.isfinite().all()
    with pytest.raises(InputError, match="is no latitude"):
        encoder(table, "geo")(table.assign(lat=91.0))


@pytest.mark.parametrize("k", [1, 3, 4, 6, 9])
def test_kmers_against_scikit_learn(k):
    random = np.random.default_rng(k)
    reads = ["".join(random.choice(list("ACGTACGTACGTN"), random.integers(0, 700))) for _ in range(700)]
    kmers = DnaEncoder.fit(Modality("m", 1, ["s"], "dna", k=k), pd.DataFrame({"s": reads})).fitted["kmers"].numpy()
    names = [np.base_repr(code, 4).zfill(k).translate(str.maketrans("0123", "acgt")) for code in kmers]
    theirs = CountVectorizer(analyzer="char", ngram_range=(k, k), vocabulary=names).transform(reads).toarray()
    np.testing.assert_array_equal(count_kmers(letters_of(pd.Series(reads)), k, kmers), theirs)


def test_reads_as_labs_write_them():
    encode = encoder(pd.DataFrame({"s": ["ACGTTGCA", "GGGCCCAT"]}), "dna", k=3)
    clean, untidy, short = encode(pd.DataFrame({"s": ["ACGTTGCA", " acg-u\nTG.CAnnr ", "AC"]}))
    assert torch.equal(clean, untidy) and not short.any()
    with pytest.raises(InputError, match="protein"):
        encode(pd.DataFrame({"s": ["ACGT", "MKVLFE"]}))


def test_imputation_recovers_what_the_other_columns_imply():
    features = torch.randn(500, 2) @ torch.randn(2, 12)
    guess = impute(features * (torch.arange(12) < 8), torch.arange(12) < 8, fit_factors(features))
    assert (guess - features).square().mean() < 0.02 * features[:, 8:].square().mean()


def seen(path):
    return pictures.unpack(pictures.pack(Path(path), 32)).astype(int)


def test_every_kind_of_image_file_shows_the_same_picture():
    grey = np.linspace(0, 255, 64).astype(np.uint8)[None].repeat(64, 0)
    Image.fromarray(grey).convert("RGB").save("colour.png")
    Image.fromarray(grey).save("grey.jpg", quality=98)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.tif")
    Image.fromarray(np.dstack([0 * grey] * 3 + [255 - grey])).save("transparent.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save("turned.jpg", exif=exif, quality=98)
    Image.fromarray(grey.astype(np.float32) / 255).save("float.tif")
    Image.fromarray(grey.astype(np.float32)).save("float-255.tif")
    Image.fromarray(grey.astype(np.int32)).save("int.tif")
    for name in (
        "float.tif",
        "float-255.tif",
        "int.tif",
        "grey.jpg",
        "deep.png",
        "deep.tif",
        "transparent.png",
        "turned.jpg",
    ):
        assert np.abs(seen(name) - seen("colour.png")).max() <= 4, name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("side", [10_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side):
    Image.new("L", (1, 1)).save("small.png")
    png = bytearray(Path("small.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    Path("huge.png").write_bytes(png)
    with pytest.raises(InputError, match="pixels"):
        seen("huge.png")


@pytest.mark.parametrize("form", ["[{0}, {1}]", "{0}, {1}", "({0};{1})", "POINT ({1} {0})"])
def test_a_place_in_one_cell_is_its_latitude_and_longitude(form):
    apart = pd.DataFrame({"lat": [48.09, -3.5, np.nan], "lon": [11.29, -120, np.nan]})
    joined = pd.DataFrame({"coord": [form.format(48.09, 11.29), form.format(-3.5, -120), ""]})
    assert torch.equal(encoder(joined, "geo")(joined), encoder(apart, "geo")(apart))
    with pytest.raises(InputError, match="is no place"):
        encoder(joined, "geo")(pd.DataFrame({"coord": [form.format(120, 3)]}))


def test_an_option_of_another_kind_is_named():
    with pytest.warns(AlmaWarning, match="`k` has no effect on the kind table"):
        Modality.of({"name": "chart", "cost": 1, "columns": ["age"], "k": 99})


@pytest.mark.parametrize("name", ["site", "Trap site", "stateProvince", "SITE_ID", "parasite", "PLACENTA", "gestation"])
def test_only_a_whole_word_names_a_place(name):
    encoder = encoder_of(pd.DataFrame({name: list("aabb")}), Modality("seen", 1, [name]))
    encoder.serve_taxa()
    assert encoder.is_circumstance == (name not in ("parasite", "PLACENTA", "gestation"))


def test_a_tensor_of_another_shape_is_not_padded_to_its_neighbours():
    table = pd.DataFrame({"v": ["[1, 2, 3]", "[2, 4, 5]", "[1, 2]"]})
    encoder = encoder_of(table[:2], Modality("v", 1, ["v"], kind="tensor"))
    with pytest.raises(InputError, match=r"must have the shape \(3,\)"):
        encoded(encoder, table)
