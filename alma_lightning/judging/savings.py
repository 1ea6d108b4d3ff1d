"""What the cascade saves on test rows, against what a lab might do instead under the same promise."""

from torch import Tensor

from alma_lightning.conformal.routes import Outcome
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.intervals import mean, mean_interval
from alma_lightning.judging.metrics import Bill, Savings
from alma_lightning.planning.adaptive_search import rival_panels
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import Cohort, walk

_MOST_TEST_ROWS = 20_000


def savings(model: FittedModel, held_out: HeldOutCohorts, test: Cohort, end: Outcome) -> Savings | None:
    """Tuning rows choose the best panel, and calibration rows set each rival's thresholds."""
    guarantee, terms = held_out.guarantee(model.terms), model.terms
    if len(held_out.tuning) < 2 or not guarantee.allows_any_route:
        return None
    test, ours = test.first(_MOST_TEST_ROWS), end.take(slice(_MOST_TEST_ROWS))
    abstaining = guarantee.price_of_an_open_case(model.prices.full)
    error_prices = terms.error_prices[test.labels] if terms.error_costs else 0.0

    def totals(own: Outcome) -> Tensor:
        return own.cost + abstaining * ~own.answered + error_prices * own.wrong

    def bill(own: Outcome, modalities: list[int]) -> Bill:
        saved = totals(own) - totals(ours)
        shares = mean(own.cost), mean(own.answered), mean(own.wrong), mean(totals(own))
        return Bill(*shares, [model.names[each] for each in modalities], mean(saved), mean_interval(saved, test.groups))

    panels, guarantee = rival_panels(guarantee, model.prices, held_out.tuning)
    rivals = {}
    for name, policy in panels.items():
        theirs = guarantee.outcome(walk(test, policy, guarantee), held_out.thresholds(policy, guarantee))
        rivals[name] = bill(theirs, policy.describe_choice()[1])
    return Savings(bill(ours, []), rivals, abstaining)
