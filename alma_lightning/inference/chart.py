"""A flowchart as it runs: the tree, cut where cases stop.

Nothing here knows the stopping rule. An imagined case for each leaf takes the walk that `decide` takes, and the chart
ends where that case does.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.routes import NOTHING
from alma_lightning.inference.model import FittedModel
from alma_lightning.modalities.questions import EMPTY, Question
from alma_lightning.policy import Cohort, FlowchartPolicy, Reading
from alma_lightning.predictors.base import CompleteRows
from alma_lightning.predictors.flowchart import WAS_ORDERED, FlowchartPredictor, Tree


@dataclass
class End:
    label: str  # empty for a referral
    classes: list[str]  # the set
    rank: int
    further: str  # a modality that was not ordered, and might settle a referral
    nodes: list[int] = field(compare=False)  # of the tree, at which cases end so


@dataclass
class Fork:
    modality: str
    question: Question | None  # None asks whether the modality was ordered
    if_empty: bool | None  # the answer for an empty cell. None where a measured one cannot be empty
    measure: list[str]  # first, and in this order
    no: "Fork | End"
    yes: "Fork | End"


def charts_of(model: FittedModel) -> list[Fork | End]:
    """One for each stratum, and a last for any other case. A model that is no flowchart has none."""
    if not isinstance(model.predictor, FlowchartPredictor):
        return []
    strata = range(len(model.calibrated.strata or []) + 1)
    return [_chart(model, model.predictor, _ends(model, model.predictor.tree, stratum)) for stratum in strata]


def count_questions(chart: Fork | End) -> int:
    if isinstance(chart, End):
        return 0
    return (not asks_on(chart)) + count_questions(chart.no) + count_questions(chart.yes)


def asks_on(fork: Fork) -> bool:
    """Does it ask whether a modality was ordered, and then about its result? That is one question of three branches."""
    return (
        not fork.question
        and isinstance(fork.yes, Fork)
        and bool(fork.yes.question)
        and fork.yes.modality == fork.modality
    )


def _chart(model: FittedModel, predictor: FlowchartPredictor, ends: dict[int, End]) -> Fork | End:
    tree, policy, questions = predictor.tree, model.calibrated.policy, predictor.questions()
    assert isinstance(policy, FlowchartPolicy)

    def below(node: int) -> Fork | End:
        if node in ends:
            return ends[node]
        no, yes = map(below, tree.branches[node].tolist())
        measure = [model.names[needed] for needed in policy.prices.in_turn(policy.needs[node])]
        if isinstance(no, End) and isinstance(yes, End) and no == yes and not measure:
            no.nodes += yes.nodes
            return no
        modality, question, if_empty = model.modalities[tree.modality[node]], None, None
        if tree.feature[node] != WAS_ORDERED:
            question = next(asked for asked in questions[tree.feature[node]] if asked.cut == tree.cut[node].item())
            if_empty = bool(tree.if_empty[node]) if question.relation == "above" and modality.columns[1:] else None
        return Fork(modality.name, question, if_empty, measure, no, yes)

    return below(0)


def _ends(model: FittedModel, tree: Tree, stratum: int) -> dict[int, End]:
    witnesses, decider = _witnesses(model, tree), model.decider()
    cohort = Cohort.of(model.predictor, witnesses)
    cohort.strata = torch.full_like(witnesses.labels, stratum)
    routes, end = decider.walk(cohort, lambda rows, _: torch.full_like(rows, Reading.PRESENT))
    nodes = tree.reach(torch.cat(witnesses.features, 1), routes.bought, witnesses.ordered)
    further = decider.further_tests(cohort, routes, end)
    taxa = model.taxonomy.names if model.taxonomy else [model.classes]
    ends = {}
    for row, node in enumerate(nodes.tolist()):
        rank, classes = int(end.rank[row]), [model.classes[member] for member in end.sets[row].nonzero()[:, 0]]
        label = taxa[rank][end.taxon[row]] if rank >= 0 else ""
        ends[node] = End(label, classes, rank, "" if further[row] == NOTHING else model.names[further[row]], [node])
    return ends


def _witnesses(model: FittedModel, tree: Tree) -> CompleteRows:
    """For each leaf, a case that would get there if it never stopped."""
    paths = [path for node, path in enumerate(tree.paths()) if tree.modality[node] == NOTHING]
    features = torch.zeros(len(paths), sum(model.predictor.widths))
    ordered = torch.ones(len(paths), len(model.names), dtype=torch.bool)
    for row, path in enumerate(paths):
        for node, yes in path:
            if (feature := tree.feature[node]) == WAS_ORDERED:
                ordered[row, tree.modality[node]] = yes
            else:
                features[row, feature] = _fitting_value(
                    tree, [answer for answer in path if tree.feature[answer[0]] == feature]
                )
    labels, parts = torch.full([len(paths)], UNLABELLED), list(features.split(model.predictor.widths, 1))
    return CompleteRows(
        parts, labels, torch.arange(len(paths)), ordered=ordered if model.layout.within_orders else None
    )


def _fitting_value(tree: Tree, answers: list[tuple[int, bool]]) -> Tensor:
    """A feature that gives these answers at these nodes."""
    values = torch.tensor([EMPTY, math.inf, *(tree.cut[node] for node, _ in answers)])
    return values[torch.stack([tree.says_yes(node, values) == yes for node, yes in answers]).all(0)][0]
