"""One order for all cases, cut into a few requests."""

from dataclasses import dataclass

from torch import Tensor

from alma_lightning.policy.base import Advice, Policy, Situation


@dataclass
class BatchedPolicy(Policy):
    order: Tensor  # (modalities,) all of them, each after its prerequisites
    batches: Tensor  # (modalities,) the number of each one's batch, which rises along the order
    abstaining: float  # the price of going on when nothing is left

    def advise(self, situation: Situation) -> Advice:
        paid, untried = situation.paid, situation.untried
        next_batch = self.batches.where(untried, self.batches.max()).amin(1, keepdim=True)
        request = untried & (self.batches == next_batch) & situation.allowed.any(1, keepdim=True)
        request &= self.prices.within_cap(paid | request)[:, None]
        price = self.prices.total(paid | request) - self.prices.total(paid) + self.prices.negligible
        return Advice(request, price.where(request.any(1), self.abstaining).log())

    @property
    def sequence(self) -> Tensor:
        return self.order

    def describe_choice(self) -> tuple[str, list[int]]:
        within_reach = self.batches[self.order] <= (self.prices.max_requests or len(self.order))
        return "batches", self.order[within_reach].tolist()
