"""The callback that runs a cascade's stages and rounds."""

import math
from collections.abc import Callable
from typing import Any, get_args

from torch import Tensor

from alma_lightning import seeds
from alma_lightning.acquisition.oracles import Waiting
from alma_lightning.acquisition.queries import Query
from alma_lightning.acquisition.routing import Routing, assess, payoff
from alma_lightning.cases import Split
from alma_lightning.errors import require, require_choice, require_positive
from alma_lightning.job.folder import LABELS
from alma_lightning.job.labelling import Labeller, Ledger, spent
from alma_lightning.job.runner import Runner


class _Stop(Exception):
    """No more rounds. The message says why."""


class ALMAController(Runner):
    """Trains every stage, buys labels and retrains while that pays, then calibrates once.

    Args:
        rounds: The most rounds of labelling. At 0, the labels at hand are all there is.
        labels_per_round: How many cases to ask about in a round.
        label_cost: The price of a label. Null means that of all of a case's modalities.
        budget: The most to spend on labels, and on the modalities that labelled cases lack.
        future_cases: How many cases the cascade will decide. What labels save is counted over these.
        routing: payoff goes on while labels save more than they cost. paper goes on while open cases have EU >= AU.
        query: How to choose the cases.
        oracle: A function from cases to labels. Null asks people through a sheet, or the labels that the data hides.
        warm_start: Retrain from the last round's weights.
    """

    def __init__(
        self,
        rounds: int = 0,
        labels_per_round: int = 50,
        label_cost: float | None = None,
        budget: float | None = None,
        future_cases: int = 10_000,
        routing: Routing = "payoff",
        query: Query = "diverse",
        oracle: Callable[..., Any] | None = None,
        warm_start: bool = False,
    ) -> None:
        super().__init__(rounds, warm_start)
        for name, value in {"rounds": rounds, "label_cost": label_cost, "budget": budget}.items():
            require((value or 0) >= 0, f"{name} must be 0 or more, not {value}.")
        require_positive(labels_per_round=labels_per_round, future_cases=future_cases)
        require_choice("routing", routing, get_args(Routing))
        require_choice("query", query, get_args(Query))
        self.labels_per_round, self.label_cost, self.future_cases = labels_per_round, label_cost, future_cases
        self.budget = math.inf if budget is None else budget
        self.routing, self.query, self.oracle = routing, query, oracle

    def _prepare(self) -> None:
        assert self._folder
        model, stages = self._model, self._model._stages
        has_validation = len(self._encoded.cases.rows(Split.VALIDATION))
        require(has_validation or not self.rounds, "Rounds are steered by validation rows. Raise `validation`.")
        self._price = stages.costs.sum().item() if self.label_cost is None else float(self.label_cost)
        self._labeller = Labeller(stages, self._encoded, self.oracle, self._folder.path / LABELS)
        if not self._resumed:
            self._state["earlier_rounds"], model._ledger = self._on_first_rank(self._take_up_sheets)
        self._labeller.apply(model._ledger)

    def _take_up_sheets(self) -> tuple[int, Ledger]:
        """What people gave an earlier run in this folder is used, and counts towards the rounds and the budget."""
        sheets, ledger = self._labeller.sheets, self._model._ledger
        _, untouched = self._labeller.collect(ledger, self._price)
        return sheets.count() - bool(untouched) if sheets else 0, ledger

    def _between_rounds(self) -> None:
        """Algorithm 1, for all cases at once: label and retrain where knowledge is lacking, else go on to calibrate."""
        state, model = self._state, self._model
        unresolved = self._assess()
        verdict, model._ledger = self._on_first_rank(lambda: (self._buy_labels(unresolved), model._ledger))
        if isinstance(verdict, Waiting):
            self._pause(str(verdict))
        elif isinstance(verdict, _Stop):
            model._history["stopped"] = str(verdict)
            self._finish()
        else:
            self._labeller.apply(model._ledger)
            state["round"] += 1
            self._start_round()
            if not self._labeller.simulated:  # paid for, so never to be asked for twice
                self._save()

    def _assess(self) -> Tensor | None:
        """Record the round, and return the validation rows (stages, rows) that ask for labels."""
        model, stages, number = self._model, self._model._stages, self._state["round"]
        validation = stages.sample(self._encoded.evidence(Split.VALIDATION))
        record: dict[str, Any] = {
            "round": number,
            "labels": len(self._encoded.labelled(range(0))),
            "spent": spent(self._model._ledger),
        }
        record["training_accuracy"], asking = self._encoded.training_accuracy(stages), None
        if len(validation.labels):
            figures, unresolved, epistemic = assess(model._terms, stages.costs, len(stages.classes), validation)
            record, asking = record | figures, epistemic if self.routing == "paper" else unresolved
            accuracy = {f"round/accuracy/{name}": a for name, a in zip(stages.names, figures["accuracy"], strict=True)}
            self._log({f"round/{name}": record[name] for name in ("labels", "spent", "bill")} | accuracy)
        if len(model._history["rounds"]) == number:  # a job that waited for people has it already
            model._history["rounds"].append(record)
        return asking

    def _buy_labels(self, unresolved: Tensor | None) -> _Stop | Waiting | None:
        """None means that new labels are in the ledger."""
        labeller, ledger, rounds = self._labeller, self._model._ledger, self._model._history["rounds"]
        news, untouched = labeller.collect(ledger, self._price)
        if news:
            return None
        if unresolved is None or self._state["round"] + self._state["earlier_rounds"] >= self.rounds:
            return _Stop("the last round allowed was reached" if self.rounds else "no rounds were asked for")
        if untouched and labeller.sheets:
            return labeller.sheets.waiting(untouched)
        labeller.apply(ledger)
        wants = rounds[-1]["epistemic"] if self.routing == "paper" else payoff(rounds, self.future_cases)
        if not any(wants):
            return _Stop("no open case has EU >= AU" if self.routing == "paper" else "labels stopped paying")
        seed = seeds.derive(self._seed, "query", self._state["round"])
        request, measuring = labeller.choose(self.query, self.labels_per_round, wants, unresolved, seed)
        prices, promised = self._price + measuring, sum(entry["price"] for entry in ledger.values())
        affordable = int((promised + prices.cumsum(0) <= self.budget + 1e-9).sum())
        if not affordable:
            return _Stop("the budget is spent" if len(prices) else "the pool is empty")
        try:
            labeller.ask(request.first(affordable), prices[:affordable], ledger)
        except Waiting as waiting:
            return waiting
        return None
