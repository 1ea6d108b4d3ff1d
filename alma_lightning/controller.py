"""The rounds: label and retrain while that pays, and then calibrate."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from lightning.pytorch import Trainer

from alma_lightning import seeds, upstream
from alma_lightning.cases import Source, Split
from alma_lightning.errors import require, require_choice, require_positive
from alma_lightning.labelling.labeller import Labeller
from alma_lightning.labelling.ledger import Ledger, Receipts, committed, spent
from alma_lightning.labelling.queries import Query
from alma_lightning.labelling.routing import Assessment, Routing, assess, payoff, training_accuracy
from alma_lightning.labelling.sheets import Sheets, Waiting
from alma_lightning.labelling.starting import draw_first_labels
from alma_lightning.policy import Prices, prefixes
from alma_lightning.training.callback import JobCallback
from alma_lightning.training.distributed import on_first_rank
from alma_lightning.training.folder import LABELS
from alma_lightning.training.job import Job
from alma_lightning.training.module import JobModule


class _Stop(Exception):
    """No more rounds. The message says why."""


class ALMAController(JobCallback):
    """Trains every stage, buys labels and retrains while that pays, then calibrates once.

    Args:
        rounds: The most rounds of labelling. At 0, the labels at hand are all there is.
        labels_per_round: How many cases to ask about in a round.
        label_cost: The price of a label. Null means that of all of a case's modalities.
        budget: The most to spend on labels, and on the modalities that labelled cases lack.
        future_cases: How many cases the cascade will decide. What labels save is counted over these.
        routing: payoff goes on while labels save more than they cost. paper, while unanswered cases have EU >= AU.
        query: How to choose the cases.
        oracle: A function from cases to labels. Null asks people through a sheet, or the labels that the data hides.
        warm_start: Retrain from the last round's weights.
        purpose: What the classification is for, in your own words. The protocol opens with it.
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
        purpose: str = "",
    ) -> None:
        super().__init__(rounds, warm_start, purpose)
        for name, value in {"rounds": rounds, "label_cost": label_cost, "budget": budget}.items():
            require((value or 0) >= 0, f"{name} must be 0 or more, not {value}.")
        require_positive(labels_per_round=labels_per_round, future_cases=future_cases)
        require_choice("routing", routing, get_args(Routing))
        require_choice("query", query, get_args(Query))
        self.labels_per_round, self.label_cost, self.future_cases = labels_per_round, label_cost, future_cases
        self.budget = math.inf if budget is None else budget
        self.routing, self.query, self.oracle = routing, query, oracle

    def read_sheets(self, data: Source, folder: Path) -> None:
        data.amend(*Sheets(folder / LABELS, data.read_cases()).named())

    def before_building(self, trainer: Trainer, module: JobModule, data: Source, folder: Path) -> None:
        while self.rounds and not (data.initial_labels or data.read_cases().feed):
            price = Prices(data.modalities).full if self.label_cost is None else self.label_cost
            settings = module.plan, folder / LABELS, self.labels_per_round, price, self.budget
            news = on_first_rank(trainer, partial(draw_first_labels, data, *settings, self.oracle))
            if isinstance(news, Waiting):
                trainer.print(news)
                self.teardown(trainer, module, "fit")
                upstream.leave_quietly()
            if not news:
                break
            self.read_sheets(data, folder)
        cases = data.read_cases()
        sheets = Sheets(folder / LABELS, cases)
        _, listed, _ = sheets.read()
        paid_for = torch.tensor(cases.ids.isin(list(Receipts(folder / LABELS, cases).read())).to_numpy())
        queried = torch.cat([listed[~torch.isin(listed, sheets.drawn()[0])], paid_for.nonzero()[:, 0]])
        module.plan.draw_split(data, queried)

    def before_rounds(self, job: Job) -> None:
        steerable = len(job.store.cases.rows(Split.VALIDATION)) or job.model.order != "listed" or job.model.layout.cross
        require(steerable or not self.rounds, "Rounds are steered by validation rows. Raise `validation`.")
        is_streamed = job.store.cases.feed and job.store.cases.feed.is_streamed
        require(not (is_streamed and self.rounds), "Rounds ask about single cases, so they need map-style data sets.")
        self._price = job.model.prices.full if self.label_cost is None else float(self.label_cost)
        self._labeller = Labeller(job.model, job.store, self.oracle, job.folder.path / LABELS)
        record = job.module.record
        if not job.resumed:
            job.position.earlier_rounds, record.ledger = on_first_rank(job.trainer, self._earlier_labels)
        self._labeller.apply(record.ledger)

    def between_rounds(self, job: Job) -> None:
        """Algorithm 1, for all cases at once: label and retrain where knowledge is lacking, else go on to calibrate."""
        record, assessment = job.module.record, self._assess(job)
        verdict, record.ledger = on_first_rank(job.trainer, lambda: (self._buy_labels(job, assessment), record.ledger))
        if isinstance(verdict, Waiting):
            job.pause(str(verdict))
        elif isinstance(verdict, _Stop):
            record.history["stopped"] = str(verdict)
            self.finish(job)
        else:
            self._labeller.apply(record.ledger)
            job.next_round()
            if not self._labeller.simulated:  # paid for, so never to be asked for twice
                job.save()

    def _earlier_labels(self) -> tuple[int, Ledger]:
        """What an earlier job in this folder has paid for is used, and counts towards the rounds and the budget."""
        ledger: Ledger = {}
        _, untouched = self._labeller.collect(ledger, self._price)
        return self._labeller.rounds_in_folder() - bool(untouched), ledger

    def _assess(self, job: Job) -> Assessment | None:
        """Record the round. Without tuning rows, nothing can be said of its plan."""
        model, data, record = job.model, job.store.training_data(), job.module.record
        figures: dict[str, Any] = {
            "round": job.position.round,
            "labels": int(data.labelled.sum()),
            "spent": spent(record.ledger),
            "bought": sum("label" in entry for entry in record.ledger.values()),
            "at_hand": int(data.labelled[~job.store.cases.ids.isin(list(record.ledger)).to_numpy()].sum()),
            "asked": self._labeller.rounds_in_folder() or job.position.round,  # a new class begins at round 0 again
        }
        tuning, assessment = job.held_out.tuning, None
        if len(tuning.labels):
            assessment = assess(model.predictor, tuning, *job.choose_plan())
            figures |= assessment.figures
            logged = {name: figures[name] for name in ("labels", "spent", "bill")}
            logged |= {f"accuracy/{name}": share for name, share in zip(model.names, figures["accuracy"], strict=True)}
            job.log({f"round/{name}": value for name, value in logged.items()})
        subsets = assessment.subsets if assessment else prefixes(len(model.names))
        figures["training_accuracy"] = training_accuracy(model.predictor, data, subsets)
        if len(record.history["rounds"]) == job.position.round:  # a job that waited for people has it already
            record.history["rounds"].append(figures)
        return assessment

    def _buy_labels(self, job: Job, assessment: Assessment | None) -> _Stop | Waiting | None:
        """None means that new labels are in the ledger."""
        labeller, position = self._labeller, job.position
        ledger, rounds = job.module.record.ledger, job.module.record.history["rounds"]
        news, untouched = labeller.collect(ledger, self._price)
        if news:
            return None
        if assessment is None or position.round + position.earlier_rounds >= self.rounds:
            return _Stop("the last round allowed was reached" if self.rounds else "no rounds were asked for")
        if untouched and labeller.sheets:
            return labeller.sheets.waiting(untouched)
        labeller.apply(ledger)
        wants = rounds[-1]["epistemic"] if self.routing == "paper" else payoff(rounds, self.future_cases)
        if not any(wants):
            return _Stop("no unanswered case has EU >= AU" if self.routing == "paper" else "labels stopped paying")
        seed = seeds.derive(position.seed, "query", position.round)
        asking = assessment.epistemic if self.routing == "paper" else assessment.unresolved
        request, measuring = labeller.choose(self.query, self.labels_per_round, wants, assessment.subsets, asking, seed)
        prices = self._price + measuring
        affordable = int((committed(ledger) + prices.cumsum(0) <= self.budget + 1e-9).sum())
        if not affordable:
            return _Stop("the budget is spent" if len(prices) else "the pool is empty")
        try:
            labeller.ask(request.first(affordable), prices[:affordable], ledger)
        except Waiting as waiting:
            return waiting
        return None
