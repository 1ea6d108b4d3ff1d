"""Fixed panels under scikit-learn's models, on the features and the rows that ALMA had."""

from itertools import product

import torch
from sklearn.model_selection import cross_val_predict

from alma_lightning.cases import Split


def panels(prices):
    """What is free is in every one."""
    every = torch.tensor(list(product([False, True], repeat=len(prices))))[1:]
    return every[every[:, prices.costs == 0].all(1)]


def parts(store, panel):
    """Features and labels to learn from, to calibrate on and to test on."""
    joined = torch.cat([own for own, bought in zip(store.features, panel, strict=True) if bought], 1).numpy()
    split, labels = store.cases.split.numpy(), store.cases.labels.numpy()
    chosen = {
        "learn": split <= Split.VALIDATION,
        "calibration": split == Split.CALIBRATION,
        "test": split == Split.TEST,
    }
    return {name: (joined[rows], labels[rows]) for name, rows in chosen.items()}


def out_of_fold(classifier, features, labels, folds=5):
    return cross_val_predict(classifier, features, labels, cv=folds, method="predict_proba")
