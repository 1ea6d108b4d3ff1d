"""The LightningModule that users fit, save and ask."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

import pandas as pd
from lightning.pytorch import Callback
from sklearn.base import BaseEstimator
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from alma_lightning.batches import Batch
from alma_lightning.checkpoint import storage
from alma_lightning.controller import ALMAController
from alma_lightning.errors import require
from alma_lightning.estimators import duq, ensemble, forest, laplace, neighbours, reference  # noqa: F401  for configs
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.names import find
from alma_lightning.estimators.scikit import ScikitClassifier
from alma_lightning.inference.measurements import Acquire
from alma_lightning.inference.model import Case, Modalities
from alma_lightning.judging.frontier import frontier
from alma_lightning.modalities import Modality
from alma_lightning.own_classes import OwnClass, import_classes, vouch_for
from alma_lightning.planning.calibrating import recalibrate
from alma_lightning.policy import USUAL_ALPHA, Terms
from alma_lightning.training.distributed import handle_requeue
from alma_lightning.training.folder import LAST
from alma_lightning.training.module import JobModule
from alma_lightning.training.optimising import Optimising
from alma_lightning.training.plan import Plan, check_modalities
from alma_lightning.training.sources import begin_call
from alma_lightning.training.trainer import require_honoured_callbacks
from alma_lightning.updating.later import Later
from alma_lightning.updating.update import update
from alma_lightning.upstream import callbacks_of

AnyEstimator: TypeAlias = Estimator | BaseEstimator | str
ByClass = dict[Any, float]  # YAML reads a class named 1 as a number


class Cascade(JobModule):
    """Buys one modality after another for each case, until a conformal set holds one class.

    Args:
        alpha: The error that the guarantee allows. Under balanced or classwise, also one for each class:
            {sick: 0.02}. A class that is not listed gets 0.05.
        guarantee: What is guaranteed. balanced: the final set holds the class, within every class or pool of rare
            classes. classwise: the same, with no pools. cascade: it does so on average over all cases. answers: at
            most alpha of the answers are wrong. stage: the paper's, which covers each stage alone.
            none: nothing; spend least on measurements and `error_costs` together.
        estimator: DeepEnsemble, LaplaceNetwork, DUQ, RandomForest, EvidentialKNN, NearestReference, a scikit-learn
            classifier or your own; or a list with one for each modality. Null means DeepEnsemble, and NearestReference
            for the reads of a table with `ranks`.
        measure: How to split uncertainty. DUQ and EvidentialKNN bring their own.
        delta: The chance that the answers guarantee fails.
        max_cost: The most to spend on one case.
        abstention_cost: What an unanswered case costs you. Null means that a case is referred only once the tests
            that could settle it were tried; under `guarantee: none`, that every case is answered.
        economise: Let the tuning rows choose per-stage thresholds, skipped modalities and early abstention.
        reorder: Let validation rows choose the order of the modalities.
        order: adaptive chooses each case's next modality. flowchart does so by a few questions that a person can
            follow, and needs no estimator. listed buys them in the order of their list. Null means adaptive, or listed
            with a setting that has a meaning only for a list.
        error_costs: The price of a wrong answer, by true class, as in {sick: 5000, well: 500}.
        mean_cost: The most to spend on a case on average. Alpha then follows from it.
        novelty: The share of ordinary cases that may be set aside as unlike any seen, such as 0.02.
        optimizer: For every training by gradient descent, in place of its own.
        lr_scheduler: Steps once an epoch, and starts anew with each training.
        min_probability: Never answer when less sure than this. auto means 1 - 4 alpha and at least 0.5, or none
            under `error_costs` and `guarantee: stage`. 0 lifts it. Some classes may have their own: {well: 0.99}.
        current: The modalities that every case gets today. The verdict counts that panel among the baselines.
        within_orders: A case may buy only what was ordered for it, so records with gaps calibrate and test too.
        max_questions: The most questions in a flowchart. Null means 15.
        max_requests: How often a case may ask for measurements, under the adaptive order. It may ask for several.
        joint: The encoders that learn do so together with the estimator, and not each under a head of its own.
        modalities: Those in the batches of your own loaders, each with a name, a cost and perhaps an encoder. A table
            names its own.
        confirm: The modalities without which a class is never the answer, as in {diabetes: [glucose]}.
        policy: A Policy of your own, as module.Class or with `class_path` and `init_args`. It competes with ALMA's.
        audit: The usual share of answers whose true class is to be checked, such as 0.05. Unfamiliar cases get four
            times that. `alma update` then keeps the guarantee while the cases change.
        alpha_new: The share of new taxa's specimens that may get a known name. auto means 0.1 with `ranks` or
            references, or the least that the number of taxa allows. Null lifts it.
        rank: One of the data's `ranks`, such as genus. An answer at that rank is enough, and the guarantee is about it.
    """

    def __init__(
        self,
        alpha: float | ByClass = 0.05,
        guarantee: str = "balanced",
        estimator: AnyEstimator | list[AnyEstimator] | None = None,
        measure: Literal["entropy", "variance", "credal"] = "entropy",
        delta: float = 0.05,
        max_cost: float | None = None,
        abstention_cost: float | None = None,
        economise: bool = True,
        reorder: bool = False,
        order: Literal["adaptive", "listed", "flowchart"] | None = None,
        error_costs: ByClass | None = None,
        mean_cost: float | None = None,
        novelty: float | None = None,
        optimizer: Callable[[Iterable], Optimizer] | None = None,
        lr_scheduler: Callable[[Optimizer], LRScheduler] | None = None,
        min_probability: float | ByClass | Literal["auto"] | None = "auto",
        current: list[str | int] | None = None,
        within_orders: bool = False,
        max_questions: int | None = None,
        max_requests: int | None = None,
        joint: bool = False,
        modalities: list[dict[str, Any]] | None = None,
        *,
        confirm: dict[Any, Any] | None = None,
        policy: OwnClass = None,
        audit: float | None = None,
        alpha_new: float | Literal["auto"] | None = "auto",
        rank: str | None = None,
    ) -> None:
        terms = Terms(USUAL_ALPHA, guarantee, delta, max_cost, abstention_cost, economise, novelty=novelty)
        terms = terms.changed(alpha=alpha, error_costs=error_costs, mean_cost=mean_cost)
        terms = terms.changed(min_probability=min_probability, current=current, max_requests=max_requests)
        terms = terms.changed(confirm=confirm, policy=policy, audit=audit, alpha_new=alpha_new, rank=rank)
        given = estimator if isinstance(estimator, list) else ["DeepEnsemble" if estimator is None else estimator]
        templates = list(map(_template, given))
        plan = Plan(terms, templates, measure, reorder, order, within_orders, max_questions, joint)
        plan.chooses_estimators = estimator is None
        super().__init__(plan, Optimising(optimizer, lr_scheduler), list(map(Modality.of_batches, modalities or ())))
        if modalities is not None:
            check_modalities(self.modalities)
        self.save_hyperparameters(plan.describe())

    def configure_callbacks(self) -> list[Callback]:
        """A plain Trainer gets a controller that buys no labels."""
        if self.trainer.state.fn == "fit":
            require_honoured_callbacks(self.trainer)
        begin_call(self.trainer)
        handle_requeue(self.trainer, Path(self.trainer.default_root_dir, LAST))  # before the data is prepared
        has_one = any(isinstance(callback, ALMAController) for callback in callbacks_of(self.trainer))
        return [] if has_one else [ALMAController()]

    def decide(
        self,
        cases: pd.DataFrame | Batch,
        acquire: Acquire | None = None,
        read_all: bool = True,
        budget: float | None = None,
    ) -> pd.DataFrame:
        """Decide on each row, as the model that `load` returns does."""
        return self.require_fitted().decide(cases, acquire, read_all, budget)

    def explain(self, case: Case) -> pd.DataFrame:
        """One case's route, result by result, as the model that `load` returns gives it."""
        return self.require_fitted().explain(case)

    def beliefs(self, cases: pd.DataFrame | Batch, modalities: Modalities = None) -> pd.DataFrame:
        """Probabilities, AU, EU and `unfamiliar` from some modalities, as the model that `load` returns gives them."""
        return self.require_fitted().beliefs(cases, modalities)

    def frontier(self, cases: pd.DataFrame | None = None) -> pd.DataFrame:
        """Cost, error and share answered at each alpha, from the cheapest plan to the dearest.

        They are those of the tuning rows, or of these `cases`, which need their labels and every modality.
        """
        return frontier(self.require_fitted(), cases)

    def recalibrate(self, costs: Mapping[str, float] | None = None, **terms: Any) -> Self:
        """Change prices, `strata`, or any term, such as alpha or novelty, without retraining."""
        model = self.require_fitted()
        recalibrate(model, costs or {}, terms)
        self.plan.terms, self.results, self.metrics = model.terms, None, {}
        self.hparams.update(self.plan.describe())
        return self

    def update(
        self, cases: pd.DataFrame | Batch, decisions: pd.DataFrame | None = None, deadline: int | None = None
    ) -> Self:
        """Learn from later cases and their labels, and follow the audits among the `decisions` that they were given."""
        self.record.require_rows()
        model = self.require_fitted()
        update(model, self.record.split, Later.in_memory(model, cases, decisions), deadline)
        self.plan.terms, self.results, self.metrics = model.terms, None, {}
        return self

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = "cpu", trust: bool = False, modalities: Sequence[Any] = ()
    ) -> Self:
        """Open it as `load` does. Fitted again, it has the same settings and estimators."""
        path, cascade = Path(checkpoint_path), cls()
        cascade.trust, cascade.now.passed = trust, modalities
        checkpoint = storage.load(path)
        with storage.reading(path):
            cascade.on_load_checkpoint(checkpoint)
            cascade.load_state_dict(checkpoint["state_dict"])
            cascade.plan = Plan.behind(cascade.require_fitted(), checkpoint["alma"]["reorder"])
        cascade.hparams.update(cascade.plan.describe())
        cascade.modalities = [
            modality for modality in cascade.require_fitted().modalities if modality.encoder_class.takes_batches
        ]
        return cascade.to(map_location)


def _template(given: AnyEstimator) -> Estimator:
    if isinstance(given, BaseEstimator) or (isinstance(given, str) and given.startswith("sklearn.")):
        given = ScikitClassifier(given)
    template = find(given)() if isinstance(given, str) else given
    remedy = "Pass a module as DeepEnsemble(network=...), and a class with its brackets."
    require(isinstance(template, Estimator), f"{type(template).__name__} is no estimator. {remedy}")
    import_classes(template.settings)
    vouch_for(type(template), template.settings)
    return template
