"""Fitting Q on tuning rows, for several error prices at once.

Simulated cases walk by the Q of the moment. At each state they try several modalities, and what was then believed is
kept to learn from. The risk is the predictor's own and not the label's, which is far noisier.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.beliefs import places_for
from alma_lightning.guarantees import Guarantee
from alma_lightning.learner import cosine_decay
from alma_lightning.policy import Cohort, Prices
from alma_lightning.policy.base import Situation
from alma_lightning.policy.digest import digest, fit_projections
from alma_lightning.policy.learnt import LearntPolicy, log_scale, perceptron, prices_of_items, risk_of, state_of

_HIDDEN = (64, 64)
_WALKERS = 512
_SWEEPS = 40
_UPDATES_A_SWEEP = 20
_BATCH = 256
_MOST_TRIED = 8  # modalities, at each state
_EXPLORING = 0.15
_OVERSHOOT = 4  # walkers go on until stopping is this many times cheaper, since calibration may ask that of a case
_LEARNING_RATE = 0.01
_BLUR = 0.4  # of the results, in standard deviations. Sharp ones would let it learn its rows by heart


class _States(NamedTuple):
    """Any leading dimensions, then:"""

    inputs: Tensor  # (width,)
    risk: Tensor  # ()
    if_answered: Tensor  # () the same, and infinite where no answer may be given
    prices: Tensor  # (items,) of what may be asked for next, and infinite for the rest


def learn_policies(
    prices: Prices, guarantee: Guarantee, error_prices: Tensor, tuning: Cohort, menu: Tensor | None
) -> list[LearntPolicy]:
    """Learn one for each error price (heads,), which is a share of buying everything."""
    with seeds.seeded("value iteration"), torch.inference_mode(False):
        learner = _Learner(prices, guarantee, error_prices, tuning, menu)
        learner.run()
    *shared, weight, bias = (layer.detach().double() for layer in learner.layers)
    heads = zip(error_prices.tolist(), weight.chunk(len(error_prices)), bias.chunk(len(error_prices)), strict=True)
    return [
        LearntPolicy(
            prices,
            layers=[*shared, weight.clone(), bias.clone()],
            error_price=price,
            abstaining=guarantee.price_of_abstaining(prices.full),
            weights=guarantee.weights,
            sees_orders=tuning.available is not None,
            menu=menu,
            projections=learner.projections,
        )
        for price, weight, bias in heads
    ]


class _Learner:
    def __init__(
        self, prices: Prices, guarantee: Guarantee, error_prices: Tensor, tuning: Cohort, menu: Tensor | None
    ) -> None:
        self.prices, self.guarantee, self.tuning, self.error_prices = prices, guarantee, tuning, error_prices.float()
        self._confirming = guarantee.terms.confirming(prices.names)
        self.unit = prices.full or 1.0
        self.abstaining = guarantee.price_of_abstaining(prices.full) / self.unit
        self.menu, self.items = menu, torch.eye(len(prices), dtype=torch.bool) if menu is None else menu
        self.at_start = prices.given & (menu is not None)  # what is given takes no request
        self.projections = fit_projections(tuning.features, tuning.available)
        everything = tuning.within_reach(torch.ones(len(prices), dtype=torch.bool))
        self._results = digest(self.projections, tuning.features.__getitem__, everything).float()
        self._owners = torch.repeat_interleave(
            torch.tensor([projection.shape[1] for projection in self.projections]).long()
        )
        start = self._states(torch.zeros(1).long(), self.at_start[None], torch.zeros(1).long())
        self.layers: list[Tensor] = []
        for inputs, outputs in pairwise([start.inputs.shape[1], *_HIDDEN, len(error_prices) * len(self.items)]):
            self.layers += [torch.randn(outputs, inputs) / inputs**0.5, torch.zeros(outputs)]
        self.layers[-2] *= 0.1

    def run(self) -> None:
        optimizer = torch.optim.Adam([layer.requires_grad_() for layer in self.layers], fused=True)
        rows, heads = self._newcomers(_WALKERS)
        bought, requests = self.at_start.repeat(_WALKERS, 1), torch.zeros_like(rows)
        here = self._states(rows, bought, requests)
        seen: list[tuple[Tensor, ...]] = []
        for sweep in range(_SWEEPS):
            with torch.no_grad():
                tried = self._to_try(here, heads)  # (walkers, tries); the first is the one to take
                after, tries, requests = bought[:, None] | self.items[tried], tried.shape[1], requests + 1
                there = self._states(
                    rows.repeat_interleave(tries), after.flatten(0, 1), requests.repeat_interleave(tries)
                )
                there = _States(*(part.unflatten(0, tried.shape) for part in there))
                seen.append((*here, tried, *there))
                here, bought = _States(*(part[:, 0].clone() for part in there)), after[:, 0]
                going_on = self._bills(here)[torch.arange(_WALKERS), heads].amin(1)
                done = going_on > _OVERSHOOT * self.error_prices[heads] * here.if_answered
                done |= going_on.isinf()
                rows[done], heads[done] = self._newcomers(int(done.sum()))
                bought[done], requests[done] = self.at_start, 0
                for part, at_start in zip(here, self._states(rows[done], bought[done], requests[done]), strict=True):
                    part[done] = at_start
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * cosine_decay(sweep, _SWEEPS)
            self._improve(optimizer, seen)

    def _improve(self, optimizer: torch.optim.Optimizer, seen: list[tuple[Tensor, ...]]) -> None:
        """Some steps towards targets that the Q of the moment gives, on a sample of all that was seen."""
        share = min(_BATCH * _UPDATES_A_SWEEP // 2 // len(seen), _WALKERS)
        picks = [torch.randperm(_WALKERS)[:share] for _ in seen]
        samples = [[part[pick] for part in sweep] for sweep, pick in zip(seen, picks, strict=True)]
        parts = list(map(torch.cat, zip(*samples, strict=True)))
        here, tried, there = _States(*parts[:4]), parts[4], _States(*parts[5:])
        with torch.no_grad():
            stopping = there.if_answered[..., None] * self.error_prices  # (states, tries, heads)
            targets = stopping.minimum(self._bills(there).amin(3)).clamp_max(self.abstaining).mT
            allowed = here.prices.gather(1, tried).isfinite()[:, None]
            importance = allowed / self.error_prices[:, None].clamp_max(1)
        for batch in torch.randint(len(tried), (_UPDATES_A_SWEEP, _BATCH)):
            with torch.enable_grad():
                logs = self._log_onward(self._blurred(here.inputs[batch]), here.risk[batch])
                logs = logs.gather(2, tried[batch, None].expand(-1, len(self.error_prices), -1))
                # Poisson's loss is least at the mean, and minds a relative error in a small cost.
                loss = ((logs.exp() - targets[batch] * logs) * importance[batch]).mean()
                optimizer.zero_grad()
                loss.backward()
            optimizer.step()

    def _blurred(self, inputs: Tensor) -> Tensor:
        """The results stand last in a state, and are zero until they are bought."""
        results = inputs[:, inputs.shape[1] - len(self._owners) :]
        results += _BLUR * torch.randn(results.shape) * (results != 0)
        return inputs

    def _newcomers(self, count: int) -> tuple[Tensor, Tensor]:
        """Rows, and the head that each follows."""
        return torch.randint(len(self.tuning), (count,)), torch.randint(len(self.error_prices), (count,))

    def _states(self, rows: Tensor, bought: Tensor, requests: Tensor) -> _States:
        ruled_out = torch.zeros_like(bought) if self.tuning.available is None else ~self.tuning.available[rows]
        bought = bought & ~ruled_out
        begun = bought.any(1)
        classes = self.tuning.classes
        probabilities = torch.full((len(rows), places_for(classes)), 1 / classes, dtype=torch.float64)
        if begun.any():
            probabilities[begun] = self.tuning.believe(rows[begun], bought[begun]).probabilities
        risk = risk_of(probabilities, self.guarantee.weights)
        scores = self.guarantee.floored_scores(probabilities, self.prices.lacking(self._confirming, bought))
        if_answered = risk.where(scores.isneginf().sum(1) == 1, torch.inf)
        untried, allowed = ~(bought | ruled_out), self.prices.allowed(bought, ruled_out, requests)
        situation = Situation(
            probabilities, NotImplemented, bought, torch.zeros_like(bought), untried, allowed, requests
        )
        state = state_of(situation, risk, self.tuning.available is not None, self.prices.max_requests)
        prices = prices_of_items(self.prices, self.menu, situation) / self.unit
        results = self._results[rows] * bought[:, self._owners]
        return _States(torch.cat([state.float(), results], 1), risk.float(), if_answered.float(), prices.float())

    def _log_onward(self, inputs: Tensor, risk: Tensor) -> Tensor:
        """(..., heads, items)"""
        outputs = perceptron(self.layers, inputs).unflatten(-1, (len(self.error_prices), -1))
        return outputs + log_scale(risk[..., None] * self.error_prices)[..., None]

    def _bills(self, states: _States) -> Tensor:
        """Q (..., heads, items)."""
        return self._log_onward(states.inputs, states.risk).exp_().add_(states.prices[..., None, :])

    def _to_try(self, here: _States, heads: Tensor) -> Tensor:
        """The most promising modalities, and as many drawn at random. An exploring walker's are all random."""
        bills = self._bills(here)[torch.arange(len(heads)), heads]
        rank, lots = bills.argsort(1).argsort(1), torch.rand(bills.shape)
        promising = (rank < _MOST_TRIED // 2) & (torch.rand(len(heads), 1) > _EXPLORING)
        turn = torch.where(promising, rank - _MOST_TRIED, lots).masked_fill(bills.isinf(), 2)
        return turn.argsort(1)[:, :_MOST_TRIED]
