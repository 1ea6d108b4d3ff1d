"""Fitted scikit-learn classifiers, kept as the bytes that skops writes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma_lightning.checkpoint.classifiers import require_harmless_attributes, require_listed_types, saved_versions
from alma_lightning.errors import InputError, Untrusted, require, require_extra, some, warn
from alma_lightning.estimators.plain.base import PlainEstimator
from alma_lightning.own_classes import find_class


class PlainScikit(PlainEstimator):
    most_classes = 2000
    trusted = False  # may it load more than is known to be harmless?
    classifier: dict[str, Any]  # its class and its settings
    saved: Tensor  # bytes

    def build(self, width: int, classes: int) -> None:
        self.register_buffer("saved", torch.empty(0, dtype=torch.uint8))
        self.fitted_members: list[Any] = []
        self.register_load_state_dict_post_hook(PlainScikit.open_saved)

    def forward(self, features: Tensor) -> Tensor:
        from joblib import parallel_config  # slow to import

        rows = features.cpu().numpy()
        members = torch.zeros(len(self.fitted_members), len(rows), self.classes, dtype=torch.float64)
        with parallel_config("threading"):  # whatever `n_jobs` says, no process starts and no file is shared
            for probabilities, member in zip(members, self.fitted_members, strict=True):
                try:
                    probabilities[:, np.asarray(member.classes_).tolist()] = _probabilities(member, rows)
                except ValueError as error:
                    cause = " ".join(str(error).split())
                    raise InputError(f"{type(member).__name__} cannot predict: {cause}") from error
        return members.to(features.device)

    def open_saved(self, *_: Any) -> None:
        """Make the members from their bytes. The settings are checked too, since a later training would use them."""
        skops = require_extra("skops.io", "sklearn")
        content = self.saved.cpu().numpy().tobytes()
        if not self.trusted:
            require_listed_types(content, self.classifier)
        with _minding_the_version(content):
            members = skops.loads(content, trusted=skops.get_untrusted_types(data=content)) if content else []
            if not self.trusted:
                require_harmless_attributes([members, create_classifier(self.classifier)])
            self.fitted_members = members
            self(torch.zeros(1, self.width, dtype=torch.float64))  # a damaged member fails now, and not amid the cases


@contextmanager
def _minding_the_version(content: bytes) -> Iterator[None]:
    """scikit-learn does not promise to read what another of its versions has saved."""
    import sklearn.exceptions  # slow to import

    if not (others := saved_versions(content) - {sklearn.__version__}):
        yield
        return
    found = (
        f"The checkpoint's classifier was fitted with scikit-learn {some(others)}, and this is {sklearn.__version__}"
    )
    try:
        with warnings.catch_warnings(action="ignore", category=sklearn.exceptions.InconsistentVersionWarning):
            yield
    except Untrusted:
        raise
    except Exception as error:  # any attribute may have come or gone
        raise InputError(f"{found}, which cannot read it. Install that version, or fit again.") from error
    warn(f"{found}, so it may decide otherwise. Install that version, or fit again.")


def create_classifier(description: Any) -> Any:
    """Make an unfitted classifier, or one of its settings, from plain data."""
    if isinstance(description, list):
        return list(map(create_classifier, description))
    if not isinstance(description, dict):
        return description
    if "class_path" in description:
        arguments = description.get("init_args") or {}
        kind = _scikit_class(description["class_path"])
        return kind(**{name: create_classifier(value) for name, value in arguments.items()})
    if set(description) == {"tuple"}:
        return tuple(create_classifier(description["tuple"]))
    return dict(create_classifier(description["pairs"])) if set(description) == {"pairs"} else description


def _scikit_class(path: str) -> Any:
    """scikit-learn's own classes may be imported. A user's must be imported already."""
    import sklearn  # slow to import

    module, _, name = path.rpartition(".")
    if not module.startswith("sklearn."):
        return find_class(path, sklearn.base.BaseEstimator)
    try:
        found = getattr(import_module(module), name, None)
    except ModuleNotFoundError:
        found = None
    require(isinstance(found, type), f"{path} is no class of scikit-learn {sklearn.__version__}.")
    return found


def _probabilities(member: Any, rows: np.ndarray) -> Tensor:
    if hasattr(member, "predict_proba"):
        return torch.from_numpy(np.asarray(member.predict_proba(rows), np.float64))
    if hasattr(member, "decision_function"):
        margins = torch.from_numpy(np.asarray(member.decision_function(rows), np.float64))
        return (torch.stack([-margins, margins], 1) if margins.ndim == 1 else 2 * margins).softmax(1)
    return torch.from_numpy(member.predict(rows)[:, None] == member.classes_).double()
