"""Free text in any script: TF-IDF of words and pairs of words, reduced by SVD; or a pretrained model's embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, layer_norm

from alma_lightning.cases import Cases
from alma_lightning.errors import require, require_positive
from alma_lightning.files.cells import strings
from alma_lightning.modalities import hub
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.language_model import LanguageModel
from alma_lightning.modalities.precision import plain_float32
from alma_lightning.modality import Modality

_MOST_TERMS = 12_000
_MOST_FITTED_ROWS = 20_000
_MOST_LETTERS = 100_000  # of a cell that are read
# These scripts put no spaces between words, so each of their letters counts as one. So does an emoji.
_ALONE = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{So}])"
_BETWEEN_WORDS = r"[^\pL\pM\pN\p{So}]+"
# As in HER2+ and HER2-, but not in well-known. Each becomes a symbol, which counts as a word.
_SIGNS = {r"([\pL\pN]\)?)[+⁺]": "\\1 \u2795 ", r"([\pL\pN]\)?)[-⁻\x{2013}\x{2212}]($|[^\pL\pN])": "\\1 \u2796 \\2"}
_PAIRING = np.uint64(0x9E3779B97F4A7C15)


@dataclass
class TextOptions:
    model: str | None = None  # a Hugging Face model, or a folder with one
    dimensions: int = 256  # without a model
    training: str = "frozen"
    encoder: Any = None
    epochs: int = 10
    revision: str | None = None  # of a model on the hub

    def __post_init__(self) -> None:
        require_positive(dimensions=self.dimensions, epochs=self.epochs)
        can_train = self.encoder or (self.model and self.training == "finetune")
        remedy = "To train, name a pretrained `model` with `training: finetune`, or an `encoder`."
        require(self.training == "frozen" or can_train, f"this text stays frozen. {remedy}")
        require(self.model or not self.revision, "`revision` is that of a `model`. Name one.")


class TextEncoder(Encoder):
    """Several columns are read as one text. Terms are kept as hashes, which a guessed word can be tested against."""

    Options = TextOptions

    def __init__(self, modality: Modality, fitted: dict[str, Any], model: LanguageModel | None = None) -> None:
        super().__init__(modality, fitted)
        self.model = model or (LanguageModel.rebuild(fitted["model"]) if "model" in fitted else None)
        self.trainable = self.options.training == "finetune" and not modality.encoder
        self.requires_grad_(self.trainable)

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        options = modality.kind_options()
        if options.model:
            with hub.for_modality(modality.name):
                model = LanguageModel.fetch(options.model, options.revision)
            return cls(modality, {"model": model.describe(), "width": model.width}, model)
        sample = _joined(cells.iloc[:: len(cells) // _MOST_FITTED_ROWS + 1])
        return cls(modality, _fit_topics(_with_signs(sample), options.dimensions) | {"signs": True})

    @classmethod
    def require_harmless(cls, fitted: dict[str, Any]) -> None:
        if "model" in fitted:
            hub.require_listed(fitted["model"]["config"])

    def forward(self, cells: pd.DataFrame) -> Tensor:
        if self.model:
            return self.embed(_joined(cells).to_pylist())
        texts = _with_signs(_joined(cells)) if self.fitted["signs"] else _joined(cells)
        rows, terms, weights = _tf_idf(texts, self.fitted["terms"].numpy(), self.fitted["rarity"].numpy())
        starts = torch.from_numpy(rows.searchsorted(np.arange(len(cells))))
        used, terms = np.unique(terms, return_inverse=True)
        topics = self.fitted["topics"][used].float() if len(used) else torch.zeros(1, self.width)
        entries, shares = torch.from_numpy(terms), torch.from_numpy(weights)
        sums = embedding_bag(entries, topics, starts, mode="sum", per_sample_weights=shares)
        return (sums - self.fitted["centre"]) / self.fitted["spread"]

    def describe_columns(self) -> dict[str, str]:
        return dict.fromkeys(self.modality.columns, "text")

    def add_head(self, classes: int) -> None:
        self.head = nn.Linear(self.width, classes)

    def examples(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[list[str]]:
        return (_joined(cases.cells(self.modality, rows)).to_pylist() for rows in batches)

    def live_features(self, examples: list[str]) -> Tensor:
        return layer_norm(self.outputs(examples), (self.width,))

    def for_head(self, examples: list[str], augmentations: Sequence[str] = ()) -> tuple[Tensor, Tensor]:
        return self.outputs(examples), torch.arange(len(examples))

    def outputs(self, texts: list[str]) -> Tensor:
        """The pretrained model's (texts, width), with their gradient."""
        assert self.model
        return self.model(texts)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> Tensor:
        self.eval()
        with plain_float32(self.device):
            return layer_norm(self.outputs(texts).cpu(), (self.width,))


def _joined(cells: pd.DataFrame) -> pa.Array:
    parts = [strings(column).cast(pa.large_string()) for _, column in cells.items()]
    joined = pc.binary_join_element_wise(*parts, pa.scalar(" ", pa.large_string()))
    return pc.utf8_slice_codeunits(joined, 0, _MOST_LETTERS)


def _with_signs(texts: pa.Array) -> pa.Array:
    for sign, symbol in _SIGNS.items():
        texts = pc.replace_substring_regex(texts, sign, symbol)
    return texts


def _hashed_terms(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Each word and each pair of neighbours: its row, and its hash."""
    spaced = pc.replace_substring_regex(pc.utf8_lower(pc.utf8_normalize(texts, "NFKC")), _ALONE, r" \1 ")
    words = pc.utf8_split_whitespace(pc.utf8_trim_whitespace(pc.replace_substring_regex(spaced, _BETWEEN_WORDS, " ")))
    rows, coded = pc.list_parent_indices(words).to_numpy(), words.flatten().dictionary_encode()
    distinct = pd.util.hash_array(coded.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    hashes, within = distinct[coded.indices.to_numpy()], rows[1:] == rows[:-1]
    pairs = (hashes[:-1] * _PAIRING + hashes[1:])[within]
    return np.concatenate([rows, rows[1:][within]]), np.concatenate([hashes, pairs]).view(np.int64)


def _tf_idf(texts: pa.Array, known: np.ndarray, rarity: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the term and the weight of each entry, by rows. Every row has a length of 1."""
    rows, hashes = _hashed_terms(texts)
    places = known.searchsorted(hashes)
    found = known.take(places, mode="clip") == hashes
    entries, counts = np.unique(rows[found].astype(np.int64) * len(known) + places[found], return_counts=True)
    rows, terms = np.divmod(entries, len(known))
    weights = (1 + np.log(counts)) * rarity[terms]
    return rows, terms, (weights / np.sqrt(np.bincount(rows, weights**2))[rows]).astype(np.float32)


def _fit_topics(texts: pa.Array, dimensions: int) -> dict[str, Any]:
    from scipy.sparse import csr_array  # slow to import, and predicting does without
    from sklearn.utils.extmath import randomized_svd

    occurrences = pd.DataFrame(dict(zip(("row", "term"), _hashed_terms(texts), strict=True))).drop_duplicates()
    terms, counts = np.unique(occurrences.term, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[: min(max(int((counts > 1).sum()), 1), _MOST_TERMS)]
    terms, counts = terms[np.sort(commonest)], counts[np.sort(commonest)]
    rarity = 1 + np.log((1 + len(texts)) / (1 + counts))
    rows, columns, weights = _tf_idf(texts, terms, rarity)
    matrix = csr_array((weights, (rows, columns)), (len(texts), len(terms)))
    topics = torch.from_numpy(randomized_svd(matrix, min(dimensions, *matrix.shape), n_iter=3, random_state=0)[2].T)
    topics = topics.half().contiguous()
    scores = torch.from_numpy(matrix @ topics.float().numpy())
    # One spread for all, so that the strong topics stay strong.
    spread = scores.var(0, correction=0).mean().sqrt().item() or 1.0
    fitted = {"terms": torch.from_numpy(terms), "rarity": torch.from_numpy(rarity), "topics": topics}
    return fitted | {"centre": scores.mean(0), "spread": spread, "width": topics.shape[1]}
