"""Fitted scikit-learn classifiers, kept as the bytes that skops writes."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma_lightning.errors import require, require_extra
from alma_lightning.estimators.plain.base import PlainEstimator
from alma_lightning.own_classes import find_class

_DAMAGED = "The checkpoint's scikit-learn model is damaged. Fit it again."


class PlainScikit(PlainEstimator):
    most_classes = 2000
    saved: Tensor  # bytes

    def build(self, width: int, classes: int) -> None:
        self.register_buffer("saved", torch.empty(0, dtype=torch.uint8))
        self.fitted_members: list[Any] = []
        self.register_load_state_dict_post_hook(PlainScikit._open_saved)

    def forward(self, features: Tensor) -> Tensor:
        rows = features.cpu().numpy()
        members = torch.zeros(len(self.fitted_members), len(rows), self.classes, dtype=torch.float64)
        for own, member in zip(members, self.fitted_members, strict=True):
            own[:, np.asarray(member.classes_).tolist()] = _probabilities(member, rows)
        return members.to(features.device)

    def _open_saved(self, *_: Any) -> None:
        if not len(self.saved):
            return
        skops, content = require_extra("skops.io", "sklearn"), self.saved.cpu().numpy().tobytes()
        self.fitted_members = skops.loads(content, trusted=trusted_types(content))
        for part in _parts(self.fitted_members, set()):
            _require_sound_trees(part)


def scikit_class(path: str) -> Any:
    """scikit-learn's own may be imported. A user's must be imported already."""
    from sklearn.base import BaseEstimator

    module, _, name = path.rpartition(".")
    if _is_scikit_module(module):
        try:
            found = getattr(import_module(module), name, None)
        except ModuleNotFoundError:
            found = None
        own = isinstance(found, type) and _is_scikit_module(found.__module__)
        require(own, f"{path} is no class of scikit-learn {import_module('sklearn').__version__}.")
        return found
    return find_class(path, BaseEstimator)


def trusted_types(content: bytes) -> list[str]:
    """Those that skops does not trust by itself, if each is a class that may be made. No function is."""
    names = require_extra("skops.io", "sklearn").get_untrusted_types(data=content)
    for name in names:
        if name not in ("numpy.dtype", "_loss.CyHalfBinomialLoss", "_loss.CyHalfMultinomialLoss"):
            scikit_class(name)
    return names


def _is_scikit_module(name: str) -> bool:
    return name.startswith("sklearn.") and not any(part in name for part in ("test", "datasets", "externals", "__"))


def _probabilities(member: Any, rows: np.ndarray) -> Tensor:
    if hasattr(member, "predict_proba"):
        return torch.from_numpy(np.asarray(member.predict_proba(rows), np.float64))
    if hasattr(member, "decision_function"):
        margins = torch.from_numpy(np.asarray(member.decision_function(rows), np.float64))
        return (torch.stack([-margins, margins], 1) if margins.ndim == 1 else 2 * margins).softmax(1)
    return torch.from_numpy(member.predict(rows)[:, None] == member.classes_).double()


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """Every object within a fitted model."""
    if id(value) in seen or isinstance(value, type):
        return
    seen.add(id(value))
    yield value
    if isinstance(value, np.ndarray):
        inner = list(value.flat) if value.dtype == object else []
    elif isinstance(value, list | tuple):
        inner = list(value)
    else:
        inner = list((value if isinstance(value, dict) else getattr(value, "__dict__", {})).values())
    for each in inner:
        yield from _parts(each, seen)


def _require_sound_trees(part: Any) -> None:
    """The compiled code checks no index, and these come from a file."""
    width = getattr(part, "n_features_in_", 0)
    if hasattr(part, "tree_"):
        tree = part.tree_
        _require_sound(tree.children_left, tree.children_right, tree.feature, tree.children_left == -1, width)
    for predictor in (each for step in getattr(part, "_predictors", []) for each in step):
        nodes = predictor.nodes
        _require_sound(nodes["left"], nodes["right"], nodes["feature_idx"], nodes["is_leaf"].astype(bool), width)


def _require_sound(left: np.ndarray, right: np.ndarray, feature: np.ndarray, leaf: np.ndarray, width: int) -> None:
    own = np.arange(len(left))
    onward = (own < left) & (own < right) & (np.maximum(left, right) < len(own))
    require(len(own) and (leaf | (onward & (feature >= 0) & (feature < width))).all(), _DAMAGED)
