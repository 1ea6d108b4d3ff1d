"""What a checkpoint may hold of scikit-learn without being trusted: listed types, with checked attributes.

skops alone accepts any estimator with any attributes, and some attributes name a method to call or a folder to write.
"""

import io
import json
import re
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from alma_lightning.errors import require, require_trust

# Each package of scikit-learn, with those of its classes that predict from numbers alone.
_LISTED = {
    "_loss": "Interval (Half)?LogitLink MultinomialLogit (Cy)?(Half[A-Za-z]+|ExponentialLoss|HuberLoss)",
    "calibration": "CalibratedClassifierCV _CalibratedClassifier _SigmoidCalibration _TemperatureScaling",
    "compose": "ColumnTransformer",
    "decomposition": "(Incremental|Kernel)?PCA TruncatedSVD FastICA FactorAnalysis NMF",
    "discriminant_analysis": "(Linear|Quadratic)DiscriminantAnalysis",
    "dummy": "DummyClassifier",
    "ensemble": "(RandomForest|ExtraTrees|(Hist)?GradientBoosting|AdaBoost|Bagging|Voting|Stacking)Classifier "
    "TreePredictor _BinMapper",
    "feature_selection": "VarianceThreshold SelectFromModel RFE(CV)?",
    "gaussian_process": "GaussianProcessClassifier _BinaryGaussianProcessClassifierLaplace ConstantKernel Product RBF",
    "impute": "SimpleImputer KNNImputer MissingIndicator",
    "isotonic": "IsotonicRegression",
    "kernel_approximation": "Nystroem RBFSampler",
    "linear_model": "(LogisticRegression|RidgeClassifier)(CV)? (SGD|PassiveAggressive)Classifier Perceptron "
    "(Squared)?(Hinge|EpsilonInsensitive) ModifiedHuber",
    "metrics": "(Euclidean|Manhattan|Chebyshev|Minkowski)Distance64 _PassthroughScorer",
    "model_selection": "(Grid|Randomized)SearchCV (Stratified)?KFold",
    "multiclass": "OneVs(Rest|One)Classifier",
    "naive_bayes": "(Gaussian|Bernoulli|Multinomial|Complement|Categorical)NB",
    "neighbors": "(K|Radius)NeighborsClassifier NearestCentroid (KD|Ball)Tree",
    "neural_network": "MLPClassifier (Adam|SGD)Optimizer",
    "pipeline": "Pipeline FeatureUnion",
    "preprocessing": "(Standard|MinMax|MaxAbs|Robust)Scaler (Power|Quantile|Function)Transformer Normalizer Binarizer "
    "PolynomialFeatures KBinsDiscretizer (Label|OneHot|Ordinal)Encoder LabelBinarizer KernelCenterer",
    "svm": "(Nu|Linear)?SVC",
    "tree": "(Decision|Extra)TreeClassifier DecisionTreeRegressor Tree",
    "utils": "Bunch",
}
_DATA = re.compile(
    r"builtins\.(dict|list|tuple|set|slice|str|int|float|bool)|numpy\.(ndarray|dtype|bool_?|str_|(u?int|float)\d+)"
    r"|numpy\.ma\.MaskedArray|numpy\.random\.(mtrand\.RandomState|_generator\.Generator)|_loss\.Cy\w+(Loss|Error)"
)
# skops has other loaders, which bring back functions and methods, or call a constructor.
_LOADERS = re.compile(r"(Dict|List|Tuple|Set|Slice|Json|Type|(Nd|Masked)Array|DType|Random\w+|Object|Tree|Loss)Node")
# These name a folder or a function, or lead to compiled code that checks no index.
_MUST_BE_OFF = ("memory", "func", "inverse_func", "_preprocessor", "_in_fit", "is_categorical_", "_sparse")
# These name a method or an attribute.
_CHOICES = {
    "stack_method_": ("predict_proba", "decision_function", "predict", "drop"),
    "importance_getter": ("auto",),
    "_impl": (),
}
_VERSION = "_sklearn_version"
_DAMAGED = "The checkpoint's model is damaged. Fit it again."


def require_listed_types(content: bytes, description: dict[str, Any]) -> None:
    """Check the names in a skops file and in its classifier's settings, before anything is made of them."""
    for part in _parts([_schema(content), description], set()):
        if isinstance(part, dict) and "__loader__" in part:
            name = f"{part['__module__']}.{part['__class__']}"
            require_trust(_is_listed(name), name)
            require_trust(_LOADERS.fullmatch(part["__loader__"]), f"a function or a method of {name}")
        if isinstance(part, dict) and "class_path" in part:
            require_trust(_is_listed(part["class_path"]), part["class_path"])


def saved_versions(content: bytes) -> set[str]:
    """The versions of scikit-learn that the estimators in a skops file name as their own."""
    states = (part for part in _parts(_schema(content), set()) if isinstance(part, dict) and _VERSION in part)
    return {json.loads(state[_VERSION]["content"]) for state in states}


def require_harmless_attributes(classifiers: list[Any]) -> None:
    """Check every object within these classifiers, before any of them predicts."""
    parts = list(_parts(classifiers, set()))
    for part in parts:
        attributes = part if isinstance(part, dict) else getattr(part, "__dict__", {})
        for key, value in attributes.items():
            name = str(key).rpartition("__")[2]  # a search sets its steps' attributes as step__name
            hides_a_method = not isinstance(part, dict | np.ndarray) and callable(getattr(type(part), key, None))
            require_trust(_is_harmless(name, value) and not hides_a_method, f"a {type(part).__name__} with `{key}`")
        _require_sound_indices(part)
    for part in parts:
        if type(part).__name__.endswith("NeighborsClassifier") and hasattr(part, "_fit_method"):
            require(type(part._fit_X) is np.ndarray, _DAMAGED)  # a search tree is easier to build again than to check
            part.fit(part._fit_X, part.classes_[part._y])


def require_sound_tree(left: np.ndarray, right: np.ndarray, feature: np.ndarray, leaf: np.ndarray, width: int) -> None:
    """Check that every descent ends in a leaf, and reads only features that exist. All arrays are (nodes,)."""
    node = np.arange(len(left))
    leads_onward = (node < left) & (node < right) & (np.maximum(left, right) < len(node))
    reads_a_feature = (feature >= 0) & (feature < int(width))
    require(len(node) and (leaf | (leads_onward & reads_a_feature)).all(), _DAMAGED)


def _schema(content: bytes) -> dict[str, Any]:
    return json.loads(zipfile.ZipFile(io.BytesIO(content)).read("schema.json")) if content else {}


def _is_listed(path: str) -> bool:
    found = re.fullmatch(r"sklearn\.(\w+)(\.(?!test|__)\w+)*\.(\w+)", path)
    if found:
        return any(re.fullmatch(names, found[3]) for names in _LISTED.get(found[1], "").split())
    return bool(_DATA.fullmatch(path))


def _is_harmless(name: str, value: Any) -> bool:
    if name in _MUST_BE_OFF:
        return value is None or value is False or (name == "is_categorical_" and not np.any(value))
    if name in _CHOICES:
        words = value if isinstance(value, list) else [value]
        return all(isinstance(word, str) and word in _CHOICES[name] for word in words)
    return True


def _require_sound_indices(model: Any) -> None:
    """Trees, boosting and support vectors predict in compiled code, which would read and write past an array's end."""
    if hasattr(model, "tree_"):
        tree = model.tree_
        require(tree.node_count <= tree.capacity and tree.value.size >= tree.node_count, _DAMAGED)
        leaf = tree.children_left == -1
        by_category = np.isin(getattr(tree, "split_kind", 0), (1, 2))  # from 1.10 on. A cell then indexes a bit set
        require(not (by_category & ~leaf).any(), _DAMAGED)
        require_sound_tree(tree.children_left, tree.children_right, tree.feature, leaf, model.n_features_in_)
    for iteration in getattr(model, "_predictors", []):
        for nodes in (predictor.nodes for predictor in iteration):
            require(not nodes["is_categorical"].any(), _DAMAGED)
            leaf = nodes["is_leaf"] != 0
            require_sound_tree(nodes["left"], nodes["right"], nodes["feature_idx"], leaf, model.n_features_in_)
    if type(model).__name__ == "GradientBoostingClassifier" and hasattr(model, "estimators_"):
        (width,) = {int(tree.n_features_in_) for tree in model.estimators_.flat}
        require(model._raw_predict_init(np.zeros((1, width))).shape == (1, model.estimators_.shape[1]), _DAMAGED)
    if hasattr(model, "_dual_coef_"):
        classes, vectors = len(model._n_support), len(model.support_)
        pairs = classes * (classes - 1) // 2
        require(model._n_support.min() >= 0 and model._n_support.sum(dtype=np.int64) == vectors, _DAMAGED)
        require(model.support_vectors_.shape == (vectors, model.n_features_in_), _DAMAGED)
        require(model._dual_coef_.shape == (classes - 1, vectors) and model._intercept_.shape == (pairs,), _DAMAGED)
        require(model._probA.shape == model._probB.shape and len(model._probA) in (0, pairs), _DAMAGED)
        require(model.kernel != "precomputed", _DAMAGED)


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the value and every object within it, once each."""
    if id(value) in seen or isinstance(value, type | str):
        return
    seen.add(id(value))
    yield value
    inner = list(getattr(value, "__dict__", {}).values())
    if isinstance(value, dict):
        inner += [*value, *value.values()]
    elif isinstance(value, list | tuple | set):
        inner += value
    elif isinstance(value, np.ndarray) and value.dtype == object:
        inner += np.asarray(value).ravel().tolist()
    for part in inner:
        yield from _parts(part, seen)
