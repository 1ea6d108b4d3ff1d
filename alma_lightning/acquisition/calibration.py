"""From held-out rows to a certified policy. Validation rows choose it; calibration rows only set its thresholds."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alma_lightning.acquisition.policy import Believe, Outcome, Policy, Terms, outcome, walk
from alma_lightning.conformal import guarantees
from alma_lightning.conformal.guarantees import Routes
from alma_lightning.errors import require

_ROUNDING = 1e-9  # a score that ties with the threshold is in the set, whatever batch it was computed in


class Sample(NamedTuple):
    """Complete, labelled rows and the stages' view of them."""

    believe: Believe
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)

    def routes(self, policy: Policy) -> Routes:
        """Whole routes: under infinite thresholds, no row stops early."""
        endless = replace(policy, thresholds=torch.full_like(policy.thresholds, math.inf))
        return walk(endless, len(self.labels), self.believe).routes(self.labels)


def require_enough_rows(terms: Terms, groups: Tensor) -> None:
    have = len(groups.unique()) if terms.guarantee == "answers" else len(groups)
    needed = guarantees.calibration_rows_needed(terms.guarantee, terms.alpha, terms.delta)
    require(
        have >= needed,
        f"The {terms.guarantee} guarantee at alpha = {terms.alpha} needs at least {needed:,} calibration "
        f"{'rows' if have == len(groups) else 'groups'} and has {have:,}. Label and measure more rows in full, "
        "or raise `calibration` or `alpha`.",
    )


def certify(policy: Policy, terms: Terms, validation: Sample, calibration: Sample) -> Policy:
    require_enough_rows(terms, calibration.groups)
    routes = calibration.routes(policy)
    if terms.guarantee != "answers":
        return replace(policy, thresholds=_thresholds(policy, routes, lambda rows: terms.alpha))
    require(len(validation.labels), "The answers guarantee needs validation rows. Raise `validation`.")
    # The rows come in random order, so a group's first is a random one.
    first = torch.from_numpy(np.unique(calibration.groups.numpy(), return_index=True)[1])
    independent = Routes(routes.scores[:, first], routes.visited[:, first], routes.labels[first])
    common = guarantees.answers_threshold(
        independent, validation.routes(policy), policy.offsets, terms.alpha, terms.delta
    )
    return replace(policy, thresholds=(common - policy.offsets)[:, None].repeat(1, policy.following.shape[1]))


def rehearse(policy: Policy, routes: Routes, alpha: float) -> Outcome:
    """What the policy would do to validation rows if they set its thresholds, as strictly as their number allows."""
    thresholds = _thresholds(policy, routes, lambda rows: max(alpha, 1 / (rows + 0.999)))
    return outcome(routes, thresholds, policy.costs)


def _thresholds(policy: Policy, routes: Routes, alpha_for: Callable[[int], float]) -> Tensor:
    offsets, classes, alpha = policy.offsets, policy.following.shape[1], alpha_for(len(routes.labels))
    if policy.guarantee == "stage":
        thresholds = guarantees.stage_thresholds(routes, alpha)[:, None]
    elif policy.guarantee == "classwise":
        alphas = list(map(alpha_for, routes.labels.bincount(minlength=classes).tolist()))
        thresholds = guarantees.classwise_thresholds(routes, offsets, alphas) - offsets[:, None]
    else:
        thresholds = guarantees.cascade_threshold(routes, offsets, alpha) - offsets[:, None]
    return thresholds.expand(len(offsets), classes) + _ROUNDING
