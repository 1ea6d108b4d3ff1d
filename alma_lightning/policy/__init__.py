"""What a case buys next, and the walk that follows that."""

from alma_lightning.policy.base import Advice, Policy, Situation
from alma_lightning.policy.batched import BatchedPolicy
from alma_lightning.policy.branching import BranchingPolicy
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.fixed import FixedPolicy
from alma_lightning.policy.flowchart import FlowchartPolicy
from alma_lightning.policy.learnt import LearntPolicy
from alma_lightning.policy.listed import ListedPolicy, prefixes
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.reflex import ReflexPolicy
from alma_lightning.policy.terms import AUTO, USUAL_ALPHA, Terms
from alma_lightning.policy.walking import Read, Reading, situation_of, walk
