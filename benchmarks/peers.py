"""Two methods that ALMA's plans must beat, built from scikit-learn alone. Neither guarantees anything."""

from itertools import product

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import QuantileTransformer, StandardScaler

_SHARES_SPENT_EARLY = 5  # that are tried, for each class


def _panel_probabilities(known, sick, new):
    """Of being sick, out of fold and for the new rows, from the better of two models."""
    linear = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler(), LogisticRegression(C=0.3, max_iter=300)
    )
    folds, tried = StratifiedKFold(4, shuffle=True, random_state=0), []
    for model in (linear, HistGradientBoostingClassifier(max_iter=60, max_depth=3)):
        tried.append((cross_val_predict(model, known, sick, cv=folds, method="predict_proba")[:, 1], model))
    out_of_fold, model = min(tried, key=lambda pair: log_loss(sick, pair[0]))
    return out_of_fold, model.fit(known, sick).predict_proba(new)[:, 1]


def _grey_zone(probabilities, sick, misses, alarms):
    of_sick, of_well = np.sort(probabilities[sick]), -np.sort(-probabilities[~sick])
    low, high = of_sick[misses] if misses < len(of_sick) else 2, of_well[alarms] if alarms < len(of_well) else -1
    return (low, high) if low <= high else ((low + high) / 2, (low + high) / 2)


def _calls(probabilities, zone):
    """1 for sick, 0 for well, and -1 within the grey zone."""
    return np.select([probabilities < zone[0], probabilities > zone[1]], [0, 1], -1)


def reflex_rule(known, sick, new, modalities, alphas, referral):
    """The new rows' calls and costs, by the cheapest nested panels that keep the alphas (sick, well) out of fold."""
    columns, panels = {}, {}
    for modality in modalities:
        both = pd.concat([known, new])[modality.columns]
        columns[modality.name] = pd.get_dummies(both).astype(float).to_numpy()
    for wanted in product(*([True] if not modality.cost else [False, True] for modality in modalities)):
        if chosen := [modality for modality, is_wanted in zip(modalities, wanted, strict=True) if is_wanted]:
            inputs = np.hstack([columns[modality.name] for modality in chosen])
            found = _panel_probabilities(inputs[: len(known)], sick, inputs[len(known) :])
            panels[frozenset(modality.name for modality in chosen)] = *found, sum(modality.cost for modality in chosen)
    allowed = [max(int(alpha * (rows.sum() + 1)) - 1, 0) for alpha, rows in zip(alphas, (sick, ~sick), strict=True)]
    early = list(product(*(np.unique(np.linspace(0, most, _SHARES_SPENT_EARLY).astype(int)) for most in allowed)))

    def rules():
        for first, second in ((panels[a], panels[b]) for a, b in product(panels, panels) if a < b):
            for errors in early:
                calls = _calls(first[0], zone := _grey_zone(first[0], sick, *errors))
                left = allowed[0] - (sick & (calls == 0)).sum(), allowed[1] - (~sick & (calls == 1)).sum()
                later = _grey_zone(second[0][calls < 0], sick[calls < 0], *left)
                referred = (calls < 0) & (_calls(second[0], later) < 0)
                yield (
                    np.where(calls < 0, second[2], first[2]).mean() + referral * referred.mean(),
                    first,
                    second,
                    zone,
                    later,
                )

    _, first, second, zone, later = min(rules(), key=lambda rule: rule[0])
    goes_on = (calls := _calls(first[1], zone)) < 0
    return np.where(goes_on, _calls(second[1], later), calls), np.where(goes_on, second[2], first[2])


def forward_cascade(known, labels, new, truths, steps=30):
    """Accuracy as a function of the mean number of features: forward selection, boosting with a linear model for each
    start of the order, and a stop once the likeliest class is sure enough.
    """
    ranked = QuantileTransformer(n_quantiles=200, random_state=0).fit(known)
    known, new, order = 3 * ranked.transform(known), 3 * ranked.transform(new), []
    members, probabilities = np.eye(labels.max() + 1)[labels], []
    residuals = members - members.mean(0)
    for _ in range(steps):
        design = np.column_stack([np.ones(len(known)), known[:, order]])
        fresh = known - design @ np.linalg.lstsq(design, known)[0]
        gains = np.square(fresh.T @ residuals).sum(1) / (np.square(fresh).sum(0) + 1e-6)
        gains[order] = -1

        def loss(column):
            linear = LogisticRegression(max_iter=200).fit(inputs := known[:, [*order, column]], labels)
            return log_loss(labels, linear.predict_proba(inputs))

        order.append(min(np.argsort(-gains)[:4], key=loss))
        trees = HistGradientBoostingClassifier(max_iter=60, learning_rate=0.15, max_leaf_nodes=12)
        both = VotingClassifier([("trees", trees), ("linear", LogisticRegression(max_iter=200))], voting="soft")
        probabilities.append(both.fit(known[:, order], labels).predict_proba(new[:, order]))
        residuals = members - both.named_estimators_["linear"].predict_proba(known[:, order])
    probabilities, points = np.stack(probabilities), []
    for sure in 1 - np.geomspace(0.9, 1e-4, 300):
        stops = probabilities.max(2) >= sure
        step = np.where(stops.any(0), stops.argmax(0), steps - 1)
        points.append([step.mean() + 1, (probabilities[step, np.arange(len(step))].argmax(1) == truths).mean()])
    return lambda features: np.interp(features, *np.transpose(points))
