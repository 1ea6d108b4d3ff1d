"""What the walk gives a policy, and what it keeps a policy from."""

from dataclasses import dataclass

import pytest
import torch

from alma_lightning import Modality
from alma_lightning.beliefs import Belief
from alma_lightning.guarantees import guarantee_for
from alma_lightning.policy.base import Advice, Policy
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.fixed import FixedPolicy
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.walking import Reading, walk

PRICES = Prices([Modality(name, cost, [name]) for name, cost in {"side": 1, "left": 5, "right": 7}.items()])
SIDES = torch.tensor([[1.0], [2.0], [2.0], [1.0]])
EVERYTHING = FixedPolicy(PRICES, torch.tensor([2, 0, 1]), torch.ones(3, dtype=torch.bool), 9)


def walked(policy, available=None, read=None):
    """No modality says anything of the class. Returns the routes, and the subsets that were believed."""
    believed = []

    def believe(rows, bought):
        believed.append(bought)
        return Belief(torch.full((len(rows), 2), 0.5).double(), *torch.zeros(2, len(rows)).double())

    cohort = Cohort(believe, torch.zeros(4).long(), torch.arange(4), 2, [SIDES, SIDES, SIDES], available=available)
    return walk(cohort, policy, guarantee_for(Terms()), read=read), believed


@dataclass
class FollowsTheSide(Policy):
    def advise(self, situation):
        assert not situation.measured(1)[~situation.bought[:, 1]].any()
        wanted = situation.measured(0).long()  # 0 until the side is bought
        return Advice((torch.arange(3) == wanted) & situation.allowed, torch.zeros(len(wanted)).double())


def test_a_policy_can_follow_a_result_that_says_nothing_of_the_class():
    routes, _ = walked(FollowsTheSide(PRICES))
    assert routes.purchases.tolist() == [[0, 1, -1], [0, 2, -1], [0, 2, -1], [0, 1, -1]]


@pytest.mark.parametrize("policy", [ListedPolicy.plain(PRICES, 2), EVERYTHING], ids=["listed", "panel"])
def test_a_case_buys_only_what_is_available_to_it(policy):
    available = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 0], [0, 0, 0]]).bool()
    routes, _ = walked(policy, available)
    assert torch.equal(routes.bought, available) and routes.spent.amax(0).tolist() == [13, 12, 1, 0]
    assert not routes.failed.any()


def test_a_panel_is_one_step_and_stops_at_the_first_modality_that_is_lacking():
    routes, believed = walked(EVERYTHING)
    assert len(believed) == len(routes.stage) == 1 and routes.purchases[0].tolist() == [2, 0, 1]
    readings = torch.zeros(4, 3).long()
    readings[1, 0], readings[2, 0], readings[3, 2] = Reading.ABSENT, Reading.FAILED, Reading.ABSENT
    routes, _ = walked(EVERYTHING, read=lambda rows, asked: readings[rows, asked])
    assert routes.purchases.tolist() == [[2, 0, 1], [2, -1, -1], [2, 1, -1], [-1, -1, -1]]
    assert routes.awaiting.tolist() == [-1, 0, -1, 2] and routes.spent[0].tolist() == [13, 7, 13, 0]
