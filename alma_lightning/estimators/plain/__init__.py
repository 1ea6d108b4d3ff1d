"""The half of each estimator that predicts. Nothing here imports Lightning."""

from alma_lightning.estimators.plain.base import Belief, PlainEstimator, Rows
from alma_lightning.estimators.plain.duq import PlainDUQ
from alma_lightning.estimators.plain.ensemble import PlainEnsemble
from alma_lightning.estimators.plain.forest import PlainForest
from alma_lightning.estimators.plain.laplace import PlainLaplace
from alma_lightning.estimators.plain.neighbours import PlainNeighbours
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.estimators.plain.scikit import PlainScikit

__all__ = ["BUILT_IN", "Belief", "PlainEstimator", "Rows"]

# By the public name, which is the one that checkpoints store.
BUILT_IN: dict[str, type[PlainEstimator]] = {
    "DeepEnsemble": PlainEnsemble,
    "DUQ": PlainDUQ,
    "EvidentialKNN": PlainNeighbours,
    "LaplaceNetwork": PlainLaplace,
    "NearestReference": PlainReference,
    "RandomForest": PlainForest,
    "ScikitClassifier": PlainScikit,
}
