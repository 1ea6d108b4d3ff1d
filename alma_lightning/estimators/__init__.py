"""A stage's model. Each is a LightningModule that a plain Trainer can fit alone."""

from alma_lightning.estimators.base import Belief, Estimator, Rows
from alma_lightning.estimators.duq import DUQ
from alma_lightning.estimators.ensemble import DeepEnsemble
from alma_lightning.estimators.forest import RandomForest
from alma_lightning.estimators.laplace import LaplaceNetwork
from alma_lightning.estimators.neighbours import EvidentialKNN

__all__ = ["DUQ", "Belief", "DeepEnsemble", "Estimator", "EvidentialKNN", "LaplaceNetwork", "RandomForest", "Rows"]
