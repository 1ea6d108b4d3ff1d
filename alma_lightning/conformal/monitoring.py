"""Does a guarantee still hold? A test that stays valid however often it is repeated as cases come in."""

import math

import torch

LEVEL = 0.025  # for the luck of the calibration, and as much again for the luck of the later cases
_LEVEL_OF_DOUBT = 0.05
_ODDS_RATIOS = torch.tensor([1.25, 1.5, 2, 3, 6], dtype=torch.float64)  # the rises in error that it looks for


def tolerated_rate(alpha: float, calibration_groups: int, tests: int = 1) -> float:
    """The guarantee is an average over calibrations, and one model's miss rate follows a Beta distribution."""
    from scipy.special import betaincinv  # slow to import

    misses = math.floor(alpha * (calibration_groups + 1) + 1e-9)
    return float(betaincinv(misses, calibration_groups + 1 - misses, 1 - LEVEL / tests)) if misses else alpha


def tolerated_loss(lost: float, rows: int) -> float:
    """The same for a mean of losses between 0 and 1, of which so much was `lost` on the held-out rows."""
    from scipy.special import betaincinv  # slow to import

    return float(betaincinv(lost + 1, max(rows - lost, 1), 1 - LEVEL))


def alarm(missed: float, cases: float, rate: float, tests: int = 1) -> bool:
    """A mixture of likelihood ratios. If at most `rate` are missed, it is a supermartingale, and by Ville's inequality
    it ever passes 1 / level with a chance of at most that level. That stays so if a miss may count for less than 1.
    """
    logs = missed * _ODDS_RATIOS.log() - cases * (1 - rate + rate * _ODDS_RATIOS).log()
    return bool(logs.logsumexp(0) - math.log(len(logs)) >= math.log(tests / LEVEL))


def too_many(missed: float, cases: float, rate: float) -> bool:
    """The ordinary binomial test. It notices more than `alarm`, and serves where a false sign costs little."""
    from scipy.special import betainc  # slow to import

    return missed > 0 and bool(betainc(missed, cases - missed + 1, rate) < _LEVEL_OF_DOUBT)


def beyond_luck(missed: int, cases: int, alpha: float, calibration_groups: int, tests: int) -> bool:
    """For one look at the test rows. With the luck of the calibration, a sound model's misses are beta-binomial."""
    from scipy.stats import betabinom  # slow to import

    draws = calibration_groups + 1
    return bool(betabinom.sf(missed - 1, cases, alpha * draws, (1 - alpha) * draws) < 2 * LEVEL / tests)
