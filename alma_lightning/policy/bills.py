"""What a policy would cost on tuning rows, and whether one policy is really cheaper than another."""

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import self_calibrated
from alma_lightning.policy.terms import Terms

_ALPHA_SPREAD = 1.5
_ANSWERS_MARGIN = 0.6  # certifying the answers takes a margin, so that guarantee works at a lower error


def bills(terms: Terms, policy: Policy, routes: Routes, error_price: float = 0) -> Tensor:
    """Each row's bill, abstention included. The mean over three alphas smooths the luck of one threshold."""
    ends = [self_calibrated(policy, routes, alpha) for alpha in _alphas(terms)]
    abstaining = terms.price_of_abstaining(policy.prices.full)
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
    centre = terms.alpha * (_ANSWERS_MARGIN if terms.guarantee == "answers" else 1)
    return [centre / _ALPHA_SPREAD, centre, min(centre * _ALPHA_SPREAD, 0.99)]
