"""Any scikit-learn classifier."""

import warnings
from typing import Any

import numpy as np
import torch

from alma_lightning.checkpoint.classifiers import require_harmless_attributes, require_listed_types
from alma_lightning.errors import InputError, Untrusted, require, require_extra, require_positive, warn
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.scikit import PlainScikit, create_classifier
from alma_lightning.own_classes import OwnClass, is_plain, named, path_of


class ScikitClassifier(PlainScikit, Estimator):
    """Each member is a copy that learns from a random 80% of the rows. It is saved through skops.

    Args:
        classifier: As module.Class, or with `class_path` and `init_args`. From Python, the classifier itself.
        members: How many copies. One learns from all rows, and has no epistemic uncertainty.
    """

    def __init__(self, classifier: OwnClass = "sklearn.linear_model.LogisticRegression", members: int = 5) -> None:
        super().__init__()
        require_positive(members=members)
        require_extra("skops", "sklearn")
        is_object = hasattr(classifier, "get_params") and not isinstance(classifier, type)
        self.classifier = self.settings["classifier"] = _describe(classifier) if is_object else dict(named(classifier))
        self.members = members

    def finish(self, rows: Rows) -> None:
        features, labels = rows.features.cpu().double().numpy(), rows.labels.cpu().numpy()
        self.fitted_members = [self._fit_member(member, features, labels) for member in range(self.members)]
        content = require_extra("skops.io", "sklearn").dumps(self.fitted_members)
        self.saved = torch.frombuffer(bytearray(content), dtype=torch.uint8).to(self.anchor.device)
        try:
            require_listed_types(content, self.classifier)
            require_harmless_attributes([self.fitted_members, create_classifier(self.classifier)])
        except Untrusted:
            warn(f"A checkpoint with this {self.classifier['class_path']} opens only with --trust, or `trust=True`.")

    def _fit_member(self, member: int, features: np.ndarray, labels: np.ndarray) -> Any:
        name, random = self.classifier["class_path"], np.random.default_rng([self.seed, member])
        # The rows are drawn within each class, so that no member lacks one.
        rank = np.lexsort([random.random(len(labels)), labels]).argsort() - np.searchsorted(np.sort(labels), labels)
        quota = (np.bincount(labels) * 4 // 5).clip(1)
        chosen = (rank < quota[labels]) | (self.members == 1)
        try:
            classifier = create_classifier(self.classifier)
            unseeded = [key for key, seed in classifier.get_params().items() if "random_state" in key and seed is None]
            classifier.set_params(**dict.fromkeys(unseeded, int(random.integers(2**31))))
            # A margin is wanted for each class, and "ovo" gives one for each pair.
            shapes = [key for key in classifier.get_params() if key.endswith("decision_function_shape")]
            classifier.set_params(**dict.fromkeys(shapes, "ovr"))
            with warnings.catch_warnings(action="ignore"):
                classifier.fit(features[chosen], labels[chosen])
        except (ValueError, TypeError) as error:
            raise InputError(f"{name} cannot be fitted: {' '.join(str(error).split())}") from error
        require(hasattr(classifier, "classes_"), f"{name} is no classifier.")
        return classifier


def _describe(value: Any) -> Any:
    """Plain data for a classifier's settings, and for those of the estimators within it."""
    if hasattr(value, "get_params"):
        arguments = {name: _describe(setting) for name, setting in value.get_params(deep=False).items()}
        return {"class_path": path_of(type(value)), "init_args": arguments}
    if isinstance(value, tuple):
        return {"tuple": list(map(_describe, value))}
    if isinstance(value, list):
        return list(map(_describe, value))
    if isinstance(value, dict) and not is_plain(value):  # such as weights by class number
        return {"pairs": [_describe(list(pair)) for pair in value.items()]}
    value = value.tolist() if hasattr(value, "tolist") and not isinstance(value, type) else value
    require(is_plain(value), f"A checkpoint cannot hold the classifier's setting {value!r}. Use numbers and text.")
    return value
