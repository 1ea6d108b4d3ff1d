"""Which predictor a cascade gets."""

from collections.abc import Sequence

from alma_lightning.estimators.plain import PlainEstimator
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.modalities import Modality
from alma_lightning.predictors.base import Predictor
from alma_lightning.predictors.flowchart import FlowchartPredictor
from alma_lightning.predictors.pooled import PooledPredictor
from alma_lightning.predictors.prefix import PrefixPredictor
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.predictors.subset import SubsetPredictor

_MOST_PREFIXES = 12  # beyond it, training a network for each takes far longer than one for all
_KINDS = PrefixPredictor, SubsetPredictor, ReferencePredictor, PooledPredictor, FlowchartPredictor
PREDICTORS = {kind.__name__: kind for kind in _KINDS}  # as checkpoints name them


def predictor_class(
    in_folds: bool, skipping: bool, templates: Sequence[PlainEstimator], modalities: Sequence[Modality]
) -> type[Predictor]:
    if any(references := [isinstance(template, PlainReference) for template in templates]):
        return ReferencePredictor if all(references) else PooledPredictor
    alike = len(templates) == 1 and templates[0].members_as_folds and not any(modality.alone for modality in modalities)
    # A user's own network may count on being given a prefix's features, and nothing else.
    is_unbound = not templates[0].settings.get("network") or len(modalities) > _MOST_PREFIXES
    return SubsetPredictor if in_folds or (alike and skipping and is_unbound) else PrefixPredictor
