"""The fitted model: encoders, a predictor and a calibrated policy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, Self

import pandas as pd
from torch import nn

from alma_lightning import drift
from alma_lightning.cases import Layout
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.estimators.names import describe_estimator, rebuild_estimator
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.deciding import Acquire, Decider
from alma_lightning.inference.forecast import forecast
from alma_lightning.modalities import Encoder, Modality
from alma_lightning.modalities.own import rebuild_encoder
from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import certify
from alma_lightning.policy.failures import failure_margins
from alma_lightning.policy.orders import ORDERS
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.walk import first_modality
from alma_lightning.predictors.base import CompleteRows, Predictor


class HeldOut(NamedTuple):
    """The rows that a model keeps so that it can be calibrated again."""

    tuning: CompleteRows
    calibration: CompleteRows


class FittedModel(nn.Module):
    """What `alma_lightning.load` returns. Its public parts are `decide` and `classes`."""

    def __init__(
        self,
        order: str,
        encoders: Sequence[Encoder],
        predictor: Predictor,
        classes: list[str],
        terms: Terms,
        layout: Layout,
    ) -> None:
        super().__init__()
        self.order, self.classes, self.terms, self.layout = order, classes, terms, layout
        self.encoders: Any = nn.ModuleList(encoders)
        self.predictor = predictor
        self.held_out: HeldOut | None = None
        self._calibrated: Calibrated | None = None
        for encoder in encoders:
            if encoder.trainable:
                encoder.add_head(len(classes))

    def decide(self, cases: pd.DataFrame, acquire: Acquire | None = None) -> pd.DataFrame:
        """One decision for each row: answer, acquire or abstain.

        `acquire` maps a modality to a function. It gets the rows that need the modality and lack it, and returns
        their values; an empty one means that the measurement failed.
        """
        decider = self.decider(acquire)
        decisions = decider.decide(cases)
        decider.warn_of_drift()
        return decisions

    def decider(self, acquire: Acquire | None = None) -> Decider:
        self._require_known(acquire or {})
        return Decider(list(self.encoders), self.predictor, self.calibrated, self.classes, self.layout, acquire)

    @property
    def modalities(self) -> list[Modality]:
        return [encoder.modality for encoder in self.encoders]

    @property
    def names(self) -> list[str]:
        return [modality.name for modality in self.modalities]

    @property
    def prices(self) -> Prices:
        return Prices(self.modalities, self.terms.max_cost)

    @property
    def calibrated(self) -> Calibrated:
        if self._calibrated is None:
            raise InputError("This cascade is not calibrated yet. Let `fit` finish, and use its alma.ckpt.")
        return self._calibrated

    @property
    def is_calibrated(self) -> bool:
        return self._calibrated is not None

    def adopt(self, calibrated: Calibrated | None) -> None:
        """Take the calibration that another rank has made; or None, when training goes on."""
        self._calibrated = calibrated

    def backtest(self, rows: CompleteRows) -> Backtest:
        return Backtest.of(self.predictor, rows)

    def backtest_tuning(self, rows: CompleteRows) -> Backtest:
        return Backtest.of_tuning(self.predictor, rows)

    def calibrate(self, held_out: HeldOut) -> None:
        """Choose the policy on the tuning rows, and then set its thresholds on the calibration rows."""
        self._calibrated, self.held_out = self._calibration(held_out, self.terms, self.modalities), held_out

    def recalibrate(self, costs: Mapping[str, float], changes: Mapping[str, Any]) -> None:
        """Under other prices or terms. If they are refused, nothing changes."""
        if self.calibrated and self.held_out is None:
            raise InputError("An exported checkpoint has no calibration rows. Use the alma.ckpt that `fit` wrote.")
        assert self.held_out
        self._require_known(costs)
        modalities = [replace(each, cost=costs.get(each.name, each.cost)) for each in self.modalities]
        terms = replace(self.terms, **changes)
        self._calibrated = self._calibration(self.held_out, terms, modalities)
        self.reprice(modalities, terms)

    def reprice(self, modalities: Sequence[Modality], terms: Terms) -> None:
        """Take these terms, and the prices of these modalities."""
        by_name = {modality.name: modality for modality in modalities}
        for encoder in self.encoders:
            encoder.modality = encoder.modality.priced_as(by_name[encoder.modality.name])
        self.terms = terms

    def forecast(self) -> dict[str, Any]:
        """What can be said without test rows."""
        if self.calibrated.forecast is None:  # format 1 did not store it
            assert self.held_out
            tuning, calibration = map(self.backtest, self.held_out)
            policy, thresholds = self.calibrated.policy, self.calibrated.thresholds
            self.calibrated.forecast = forecast(policy, thresholds, self.terms, self.classes, tuning, calibration)
        return self.calibrated.forecast

    def describe(self) -> dict[str, Any]:
        """Plain data, from which `rebuild` makes the same model, ready for its weights."""
        return {
            "order": self.order,
            "terms": self.terms.describe(),
            "classes": self.classes,
            "layout": self.layout._asdict(),
            "modalities": plain_data(list(map(asdict, self.modalities))),
            "encoders": [encoder.fitted for encoder in self.encoders],
            "estimators": list(map(describe_estimator, self.predictor.estimators)),
            "measure": self.predictor.measure,
            "predictor": self.predictor.fitted,
            "calibrated": self._calibrated and self._calibrated.describe(),
            "held_out": self.held_out and [rows._asdict() for rows in self.held_out],
        }

    @classmethod
    def rebuild(cls, saved: dict[str, Any], trainable: bool) -> Self:
        """Unless `trainable`, the built-in estimators are plain modules, and Lightning is not imported."""
        modalities, classes = [Modality(**each) for each in saved["modalities"]], saved["classes"]
        encoders = [rebuild_encoder(each, own) for each, own in zip(modalities, saved["encoders"], strict=True)]
        estimators = [rebuild_estimator(each, trainable) for each in saved["estimators"]]
        kind = ORDERS[saved["order"]].predictor
        predictor = kind(encoders, estimators, len(classes), saved["measure"], saved["predictor"])
        model = cls(saved["order"], encoders, predictor, classes, Terms(**saved["terms"]), Layout(**saved["layout"]))
        if saved["calibrated"]:
            model.adopt(Calibrated.rebuild(saved["calibrated"], model.prices))
        if saved["held_out"]:
            model.held_out = HeldOut(*(CompleteRows(**rows) for rows in saved["held_out"]))
        return model

    def _calibration(self, held_out: HeldOut, terms: Terms, modalities: list[Modality]) -> Calibrated:
        ORDERS[self.order].check(terms, modalities)
        tuning, calibration = self.backtest_tuning(held_out.tuning), self.backtest(held_out.calibration)
        policy = ORDERS[self.order].choose_policy(terms, Prices(modalities, terms.max_cost), tuning)
        thresholds = certify(policy, terms, tuning, calibration)
        margins = failure_margins(policy, thresholds, calibration)
        expected = forecast(policy, thresholds, terms, self.classes, tuning, calibration)
        expected["order"], expected["chosen"] = self.order, self._choice(policy)
        first = first_modality(policy, len(self.classes))
        profile = drift.profile(held_out.calibration.features[first])
        return Calibrated(policy, thresholds, margins, first, profile, expected)

    def _choice(self, policy: Policy) -> dict[str, Any]:
        chosen: dict[str, Any] = policy.describe_choice() | {"predictor": self.predictor.describe_choice()}
        return chosen | {"modalities": [self.names[modality] for modality in chosen["modalities"]]}

    def _require_known(self, names: Iterable[str]) -> None:
        for name in names:
            require(name in self.names, f"There is no modality {quote(name)}.{suggest(name, self.names)}")
