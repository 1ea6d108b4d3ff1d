"""Checks to run on an estimator, an encoder or a policy of your own. The built-in ones pass the same."""

import io
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.beliefs import Belief
from alma_lightning.cases import Cases, Layout
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.errors import InputError, quote
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.names import describe_estimator, rebuild_estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.files.table import Table
from alma_lightning.guarantees import guarantee_for
from alma_lightning.modalities import Modality
from alma_lightning.modalities.own import fit_encoder, rebuild_encoder
from alma_lightning.own_classes import import_classes
from alma_lightning.policy import Cohort, Policy, Prices, Reading, Terms, walk
from alma_lightning.policy.storing import describe_policy, rebuild_policy, require_storable
from alma_lightning.training.together import fit_together

_CLASSES, _WIDTH = 3, 6


def check_estimator(estimator: Estimator) -> None:
    """Train copies of it on generated rows. Raises AssertionError, with the rule that it breaks."""
    import_classes(estimator.settings)
    generator, labels = torch.Generator().manual_seed(0), torch.arange(360) % _CLASSES
    features = 3 * torch.eye(_CLASSES, _WIDTH)[labels] + torch.randn(len(labels), _WIDTH, generator=generator) * 0.7
    train, new = Rows(features[:240], labels[:240]), features[240:]

    def trained(rows: Rows) -> Any:
        copy: Any = rebuild_estimator(describe_estimator(estimator), trainable=True, trust=True)
        copy.shape(_WIDTH, _CLASSES).begin(rows, seed=1)
        fit_together([copy])
        return copy

    first = _keeps("it can be made again from its arguments, and trained", lambda: trained(train))
    belief = _keeps("forward gives probabilities (members, cases, classes)", lambda: first.predict(new))
    _holds("probabilities are 0 or more and sum to 1", _close(belief.probabilities.abs().sum(1), torch.ones(len(new))))
    _holds("AU and EU are finite, and 0 or more", all(((part > -1e-9) & part.isfinite()).all() for part in belief))
    _holds("it tells three clear clusters apart", (belief.probabilities.argmax(1) == labels[240:]).float().mean() > 0.8)
    alone = torch.cat([first.predict(row[None]).probabilities for row in new[:5]])
    _holds("a case's belief depends on no other row", _close(alone, belief.probabilities[:5]))
    again = trained(train).predict(new)
    _holds("the same seed gives the same model", _close(again.probabilities, belief.probabilities))

    def reloaded() -> Tensor:
        copy = rebuild_estimator(describe_estimator(estimator), trainable=False, trust=True).shape(_WIDTH, _CLASSES)
        copy.load_state_dict(_through_a_checkpoint(first.state_dict()))
        return copy.predict(new).probabilities

    rule = "all that it learns is in parameters or buffers"
    _holds(rule, _close(_keeps(rule, reloaded), belief.probabilities))
    two_classes = Rows(*(part[train.labels != 1] for part in train))
    rule = "it trains when a class has no row, and stays finite far away"
    _keeps(rule, lambda: trained(two_classes).predict(50 * new))


def check_encoder(modality: Modality | dict[str, Any], table: pd.DataFrame) -> None:
    """Fit the modality's encoder on some rows of your table. Raises AssertionError, with the rule that it breaks."""
    checked, whole = Modality.of(modality), Table(table)
    role = f"modality {quote(checked.name)}"
    checked = replace(checked, columns=[name for pattern in checked.columns for name in whole.expand(pattern, role)])
    parsed = checked.encoder_class.read_to_fit(checked, Table(table[checked.columns]))
    parsed.check(parsed.gaps.present)
    present = torch.from_numpy(parsed.gaps.present)
    _holds("at least three rows of the table have the modality", present.sum() >= 3)
    cases = Cases.unsplit(Table(table), Layout(None, []), pd.Series(table.index), [checked], {checked.name: parsed})
    rows = present.nonzero()[:, 0]
    cells, before = cases.cells(checked, rows[:50]), table[checked.columns].astype("str")
    encoder = _keeps("it can be fitted", lambda: fit_encoder(checked, cases, rows))
    features = _keeps("forward takes the cells", lambda: encoder(cells))
    sound = features.shape == (len(cells), encoder.width) and features.dtype == torch.float32
    _holds("forward gives finite float32 features (cases, width)", sound and features.isfinite().all())
    _holds("the same cells give the same features", _close(encoder(cells), features))
    alone = torch.cat([encoder(cells.iloc[[row]]) for row in range(3)])
    _holds("a case's features depend on no other row", _close(alone, features[:3], 1e-3))
    _holds("it leaves the table as it is", table[checked.columns].astype("str").equals(before))

    def reloaded() -> Tensor:
        fitted, weights = _through_a_checkpoint([encoder.fitted, encoder.state_dict()])
        copy = rebuild_encoder(Modality(**plain_data(vars(checked))), fitted, trust=True)
        copy.load_state_dict(weights)
        return copy(cells)

    rule = "all that it learns is in `fitted`, as numbers, text, lists, dicts and tensors, or in parameters"
    _holds(rule, _close(_keeps(rule, reloaded), features))


def check_policy(kind: type[Policy], **settings: Any) -> None:
    """Let its candidates decide on generated cases. Raises AssertionError, with the rule that it breaks."""
    generator, labels = torch.Generator().manual_seed(0), torch.arange(300) % _CLASSES
    signals = [strength * torch.eye(_CLASSES)[labels] for strength in (0.5, 1, 1.5, 2)]
    features = [signal + torch.randn(signal.shape, generator=generator) for signal in signals]
    modalities = [Modality(f"m{n}", 2**n, [f"m{n}"], after=["m1"] * (n == 3)) for n in range(len(features))]

    def believe(rows: Tensor, bought: Tensor) -> Belief:
        probabilities = (torch.stack(features, 1)[rows] * bought[..., None]).sum(1).double().softmax(1)
        return Belief.blank([len(rows)], _CLASSES)._replace(probabilities=probabilities)

    rows, guarantee = Cohort(believe, labels, torch.arange(len(labels)), _CLASSES, features), guarantee_for(Terms())
    unlabelled = replace(rows, labels=torch.zeros_like(labels))

    def fail_some(cases: Tensor, asked: Tensor) -> Tensor:
        return torch.where(cases % 7 == asked, Reading.FAILED, Reading.PRESENT)

    def walked(policy: Policy, cases: Cohort) -> Tensor:
        routes = walk(cases, policy, guarantee, read=fail_some)
        return torch.cat([routes.purchases, routes.offsets.amax(0)[:, None].nan_to_num(neginf=0)], 1)

    for prices in (Prices(modalities), Prices(modalities, max_cost=11)):
        policies = _keeps(
            "`candidates` makes it", lambda prices=prices: list(kind.candidates(prices, rows, **settings))
        )
        _holds("`candidates` gives at least one", policies)
        for policy in policies:
            routes = _keeps("it asks only for what a case may buy", partial(walked, policy, unlabelled))
            _holds("every case buys something", (routes[:, 0] >= 0).all())
            _holds("the same cases take the same routes", _close(walked(policy, unlabelled), routes))
            _holds("a case's route depends on no other row", _close(walked(policy, unlabelled.first(9)), routes[:9]))
            rule = "all that it learns is in its fields, as numbers, text and tensors"
            saved = _keeps(rule, lambda policy=policy: _through_a_checkpoint(describe_policy(require_storable(policy))))
            again = _keeps(rule, partial(rebuild_policy, saved, prices, trust=True))
            _holds(rule, _close(walked(again, unlabelled), routes))


def _through_a_checkpoint(content: Any) -> Any:
    file = io.BytesIO()
    torch.save(content, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def _close(first: Tensor, second: Tensor, tolerance: float = 1e-5) -> bool:
    return first.shape == second.shape and torch.allclose(first.double(), second.double(), atol=tolerance)


def _holds(rule: str, condition: object) -> None:
    if not condition:
        raise AssertionError(f"This rule is broken: {rule}.")


def _keeps(rule: str, work: Callable[..., Any]) -> Any:
    try:
        return work()
    except Exception as error:
        cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        raise AssertionError(f"This rule is broken: {rule}. {cause}") from error
