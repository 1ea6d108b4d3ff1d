"""Each order of buying: the predictor that it trains, the policy that it follows, and how it chooses that policy."""

from collections.abc import Callable
from typing import NamedTuple

from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.base import Policy
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.listed_search import choose_listed_policy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.predictors.base import Predictor
from alma_lightning.predictors.prefix import PrefixPredictor


class Order(NamedTuple):
    predictor: type[Predictor]
    choose_policy: Callable[[Terms, Prices, Backtest], Policy]


ORDERS = {"listed": Order(PrefixPredictor, choose_listed_policy)}
POLICIES = {policy.__name__: policy for policy in (ListedPolicy,)}  # by the name that a checkpoint stores
