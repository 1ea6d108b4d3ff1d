"""Cases of two classes whose true probabilities are known, so that nothing has to be trained."""

import torch

from alma_lightning.beliefs import Belief
from alma_lightning.policy import Cohort


def evidence(labels, log_odds, features=()):
    def believe(rows, bought):
        second = log_odds(rows, bought).double().sigmoid()
        return Belief.blank([len(rows)], 2)._replace(probabilities=torch.stack([1 - second, second], 1))

    return Cohort(believe, labels, torch.arange(len(labels)), 2, features)


def signals(count, strengths):
    """Each modality's result is normal, around plus or minus its strength."""
    labels = torch.randint(2, (count,))
    results = torch.randn(count, len(strengths)) + (2 * labels[:, None] - 1) * strengths
    return evidence(labels, lambda rows, bought: (2 * strengths * results[rows] * bought).sum(1), results.split(1, 1))
