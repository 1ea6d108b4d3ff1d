"""What a policy would cost on tuning rows, and whether one policy is really cheaper than another."""

import math

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.conformal.guarantees import Routes
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import self_calibrated
from alma_lightning.policy.terms import Terms

_ALPHA_SPREAD = 1.5
_DRAWS = 8
_WEIGHT_OF_LABELS = 0.5
_ANSWERS_MARGIN = 0.6  # certifying the answers takes a margin, so that guarantee works at a lower error


def bills(terms: Terms, policy: Policy, routes: Routes, error_price: float = 0) -> Tensor:
    """Each row's bill, abstention included. A mean over several calibrations smooths the luck of one threshold."""
    abstaining = terms.price_of_abstaining(policy.prices.full)
    if terms.guarantee == "none":
        end = self_calibrated(policy, routes, terms.alpha)
        # One dear error is mostly luck, so what the predictor expected counts too.
        expected = terms.error_prices.mean() * (-routes.runner_up.gather(0, end.step[None])[0]).exp()
        errors = expected.lerp(terms.error_prices[routes.labels] * ~end.covered, _WEIGHT_OF_LABELS)
        return end.cost + errors.where(end.answered, abstaining)
    if terms.guarantee == "classwise" and terms.calibration_groups:
        # A class has few calibration rows, and one unlucky threshold blocks every other class's answers.
        count = min(round(terms.calibration_groups / routes.weights.mean().item()), 4 * len(routes.labels))
        draws = torch.randint(len(routes.labels), (_DRAWS, count), generator=seeds.generator("calibration"))
        ends = [self_calibrated(policy, routes, terms.alpha, rows) for rows in draws]
    else:
        ends = [self_calibrated(policy, routes, alpha) for alpha in _alphas(terms)]
    return torch.stack([end.cost + abstaining * ~end.answered + error_price * ~end.covered for end in ends]).mean(0)


def marginal_error_price(terms: Terms, policy: Policy, routes: Routes) -> float:
    """What one more error saves. With errors priced so, a policy that dodges one by luck shows as noise."""
    strict, _, loose = (self_calibrated(policy, routes, alpha) for alpha in _alphas(terms))
    errors = max(int(strict.covered.sum() - loose.covered.sum()), 1)
    return max((strict.cost - loose.cost).sum().item(), 0) / errors


def clearly_cheaper(candidate: Tensor, incumbent: Tensor) -> bool:
    """Do the same rows' bills fall by more than the standard error of that fall?"""
    savings = incumbent - candidate
    return bool(savings.mean() > savings.std() / len(savings) ** 0.5 + 1e-12)


def _alphas(terms: Terms) -> list[float]:
    """The error that a calibration really gives strays the further from alpha, the fewer rows it may miss."""
    centre = terms.alpha * (_ANSWERS_MARGIN if terms.guarantee == "answers" else 1)
    if not terms.calibration_groups:
        return [centre / _ALPHA_SPREAD, centre, min(centre * _ALPHA_SPREAD, 0.99)]
    spread = math.exp(1.2 / math.sqrt(max(centre * terms.calibration_groups, 1)))
    return [centre / max(spread, 1.15), centre, min(centre * min(max(spread, 1.15), _ALPHA_SPREAD), 0.99)]
