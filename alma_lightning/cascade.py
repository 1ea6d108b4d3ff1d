"""The LightningModule that users fit, save and ask."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import pandas as pd

from alma_lightning.checkpoint import storage
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.estimators import duq, ensemble, forest, laplace, neighbours  # noqa: F401  so a config can name them
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.names import find
from alma_lightning.inference.measurements import Acquire
from alma_lightning.policy.terms import Terms
from alma_lightning.training.module import JobModule
from alma_lightning.training.plan import Plan


class Cascade(JobModule):
    """Buys one modality after another for each case, until a conformal set holds one class.

    Args:
        alpha: The error that the promise allows.
        guarantee: What is promised. cascade: the final set holds the class. classwise: it does so within every
            class. answers: at most alpha of the answers are wrong. stage: the paper's, which covers each stage alone.
        estimator: DeepEnsemble, LaplaceNetwork, DUQ, RandomForest, EvidentialKNN or your own; or one per stage.
        measure: How to split uncertainty. DUQ and EvidentialKNN bring their own.
        delta: The chance that the answers guarantee fails.
        max_cost: The most to spend on one case.
        abstention_cost: What an unanswered case costs you. Null means twice the price of all modalities.
        economise: Let validation rows choose per-stage thresholds, skipped modalities and early abstention.
        reorder: Let validation rows choose the order of the modalities.
        order: listed buys the modalities in the order of their list. adaptive chooses each case's next one.
    """

    def __init__(
        self,
        alpha: float = 0.05,
        guarantee: Guarantee = "cascade",
        estimator: Estimator | str | list[Estimator | str] = "DeepEnsemble",
        measure: Literal["entropy", "variance", "credal"] = "entropy",
        delta: float = 0.05,
        max_cost: float | None = None,
        abstention_cost: float | None = None,
        economise: bool = True,
        reorder: bool = False,
        order: Literal["listed", "adaptive"] = "listed",
    ) -> None:
        terms = Terms(alpha, guarantee, delta, max_cost, abstention_cost, economise)
        given = estimator if isinstance(estimator, list) else [estimator]
        templates = [find(each)() if isinstance(each, str) else each for each in given]
        super().__init__(Plan(terms, templates, measure, reorder, order))

    def decide(self, cases: pd.DataFrame, acquire: Acquire | None = None) -> pd.DataFrame:
        """One decision for each row: answer, acquire or abstain.

        `acquire` maps a modality to a function. It gets the rows that need the modality and lack it, and returns
        their values; an empty one means that the measurement failed.
        """
        return self.require_fitted().decide(cases, acquire)

    def recalibrate(self, costs: Mapping[str, float] | None = None, **terms: Any) -> Self:
        """Change prices, alpha, guarantee, delta, max_cost, abstention_cost or economise, without retraining."""
        model = self.require_fitted()
        model.recalibrate(costs or {}, terms)
        self.plan.terms, self.metrics = model.terms, {}
        return self

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, map_location: Any = "cpu") -> Self:  # type: ignore[override]
        """Runs no code from the file, and needs no network. Fitted again, it has the same terms and estimators."""
        path, cascade = Path(checkpoint_path), cls()
        checkpoint = storage.load(path)
        with storage.reading(path):
            cascade.on_load_checkpoint(checkpoint)
            cascade.load_state_dict(checkpoint["state_dict"])
            cascade.plan = Plan.behind(cascade.require_fitted(), checkpoint["alma"].get("reorder", False))
        return cascade.to(map_location)
