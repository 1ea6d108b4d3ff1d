"""What the cascade saves on rows that neither it nor any baseline has seen."""

import torch
from torch import Tensor

from alma_lightning.conformal.routes import Outcome
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.baselines import STEPWISE, Baseline, baselines_of, believed_by, without_the_limit
from alma_lightning.judging.intervals import mean, mean_interval
from alma_lightning.judging.metrics import PlanCost, Savings
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import Cohort, Reading, walk
from alma_lightning.predictors.base import TrainingData

_MOST_ROWS = 20_000


def savings(model: FittedModel, data: TrainingData, rows: Cohort) -> Savings | None:
    """There is no verdict where there is no choice of panel, or no fair baseline."""
    guarantee, terms = model.calibrated.guarantee, model.terms
    fair = model.predictor.serves_any_subset or data.labelled.any()
    if not (fair and model.held_out and len(model.names) > 1 and guarantee.allows_any_route and len(rows)):
        return None
    held_out, rows = HeldOutCohorts.of(model, model.layout.strata), rows.first(_MOST_ROWS)
    if len(held_out.tuning) < 2:
        return None
    cascade_end = model.decider().walk(rows, lambda asking, _: torch.full_like(asking, Reading.PRESENT))[1]
    referral_price = guarantee.price_of_a_referral(model.prices.full)
    priced = bool(terms.abstention_cost) or not guarantee.calibrates
    error_prices = terms.error_prices[rows.labels] if terms.error_costs else 0.0

    def totals(end: Outcome) -> Tensor:
        return end.cost + priced * referral_price * ~end.answered + error_prices * end.wrong

    def cost_of(end: Outcome, kind: str, modalities: list[int], has_own_model: bool = False) -> PlanCost:
        saved, names = totals(end) - totals(cascade_end), [model.names[modality] for modality in modalities]
        figures = mean(end.cost), mean(end.answered), mean(end.wrong), mean(totals(end))
        return PlanCost(kind, names, *figures, mean(saved), mean_interval(saved, rows.groups), has_own_model)

    def outcome_of(baseline: Baseline) -> Outcome:
        end = _outcome(model, baseline, rows)
        end.answered &= ~cascade_end.novel  # a baseline would have to set them aside too
        return end

    baselines, stepwise = dict[str, PlanCost](), dict[str, PlanCost]()
    for baseline in baselines_of(model, held_out, data):
        among = stepwise if baseline.kind in STEPWISE else baselines
        modalities, has_own_model = baseline.policy.describe_choice()[1], baseline.predictor is not model.predictor
        among[baseline.name] = cost_of(outcome_of(baseline), baseline.kind, modalities, has_own_model)
    found = Savings(
        cost_of(cascade_end, *model.calibrated.policy.describe_choice()), baselines, referral_price, priced, len(rows)
    )
    found.stepwise = stepwise
    found.spent = None if rows.available is None else mean(model.prices.total(rows.available))
    if terms.max_requests:
        unlimited = without_the_limit(model, held_out)
        found.unlimited = cost_of(outcome_of(unlimited), *unlimited.policy.describe_choice())
    return found


def _outcome(model: FittedModel, baseline: Baseline, rows: Cohort) -> Outcome:
    routes = walk(believed_by(baseline.predictor, rows), baseline.policy, baseline.guarantee)
    end = baseline.guarantee.outcome(routes, baseline.thresholds)
    if model.taxonomy:  # an unnamed class is no answer, for the cascade either
        end.answered &= model.taxonomy.lowest(end.sets, routes.beliefs_at(end).shortlist)[0] == 0
    return end
