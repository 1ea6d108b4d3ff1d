"""With probability 1 - delta, at most alpha of the answers are wrong (Learn then Test, Angelopoulos et al.)."""

import math

import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING, Outcome, Routes, cascade_scores
from alma_lightning.conformal.scores import first_of_each, threshold
from alma_lightning.errors import require
from alma_lightning.guarantees.base import Guarantee, percent

_CANDIDATE_THRESHOLDS = 100
_MARGIN = 0.6  # certifying takes a margin, so the error that it works at is this share of alpha


class RightAnswers(Guarantee):
    about_answers = True
    allows_cross = False
    if_nothing_is_answered = "No threshold could be certified. Add calibration rows, or raise alpha or delta."

    def statement(self) -> str:
        confidence, most = percent(1 - self.terms.delta), percent(self.terms.alpha)
        return f"With {confidence} confidence, at most {most} of the answers are wrong."

    def rows_needed(self, alpha: float) -> int:
        return math.ceil(math.log(self.terms.delta) / math.log1p(-alpha))

    def calibrate(self, calibration: Routes, tuning: Routes) -> Tensor:
        require(len(tuning.labels), "The answers guarantee needs validation rows. Raise `validation`.")
        return self._certified(calibration.take(first_of_each(calibration.groups)), tuning, self.terms.alpha)

    def tolerated(self, alpha: float, calibration_groups: int, tests: int) -> float:
        return alpha

    def threshold(self, routes: Routes, alpha: float) -> float:
        """In a search, the final set's threshold at a lower alpha stands in for a certified one."""
        return threshold(cascade_scores(routes), alpha, routes.weights)

    def likely_alphas(self, share: float = _MARGIN) -> list[float]:
        return super().likely_alphas(share)

    def foresee(self, routes: Routes, alpha: float, calibration_groups: int) -> Outcome:
        independent = routes.take(first_of_each(routes.groups)[:calibration_groups])
        return self.outcome(routes, self._certified(independent, routes, alpha))

    def _certified(self, independent: Routes, tuning: Routes, alpha: float) -> Tensor:
        """The tuning rows order the candidates, from the surest to pass to ever cheaper ones. The last to pass wins."""
        confidence = tuning.confidence[tuning.confidence.isfinite()].sort(descending=True).values
        evenly = confidence[:: max(len(confidence) // _CANDIDATE_THRESHOLDS, 1)].unique().flip(0) - 1e-6
        answer_at_once = evenly.new_tensor([-1e9])
        candidates = torch.cat([evenly, answer_at_once])
        candidates = candidates[_p_values(tuning, candidates, alpha).argmin() :]
        passed = int((_p_values(independent, candidates, alpha) <= self.terms.delta).cumprod(0).sum())
        limit = candidates[passed - 1].item() if passed else math.inf
        return candidates.new_full((tuning.bought.shape[1], 1), limit)


def _p_values(routes: Routes, candidates: Tensor, alpha: float) -> Tensor:
    """For each candidate, the chance of so few wrong answers if alpha of all answers were wrong."""
    from scipy.stats import binom  # slow to import

    # A step answers under the thresholds from the best confidence before it up to its own.
    lowest = routes.confidence_before
    highest = lowest.maximum(routes.confidence)

    def answers_among(steps: Tensor) -> Tensor:
        began = torch.searchsorted(lowest[steps].sort().values, candidates, right=True)
        ended = torch.searchsorted(highest[steps].sort().values, candidates, right=True)
        return began - ended

    answering = (routes.stage != NOTHING) & ~routes.set_aside
    wrong, answers = answers_among(answering & (routes.label_score > -math.inf)), answers_among(answering)
    return torch.from_numpy(binom.cdf(wrong.numpy(), answers.numpy(), alpha))
