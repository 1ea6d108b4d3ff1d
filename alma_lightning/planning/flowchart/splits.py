"""The most telling questions for some rows, from one histogram of all their features."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csc_array

from alma_lightning.modalities.questions import EMPTY
from alma_lightning.planning.flowchart.lessons import Lessons
from alma_lightning.predictors.flowchart import WAS_ORDERED, FlowchartPredictor

_FEWEST_ROWS_A_BRANCH = 3
_LOSS_A_DIGIT = 0.02  # a finer cut-off must gain this much more
_FEATURES_A_MODALITY = 2


class Split(NamedTuple):
    modality: int
    feature: int  # or WAS_ORDERED
    cut: float
    if_empty: bool
    gain: float  # of entropy, over all the rows
    counts: np.ndarray  # (3, classes) of the rows that say no, that say yes, and for which it was not ordered


class Splitter:
    """Each feature has a slot for its empty cells, and then one for each step between its cuts."""

    def __init__(self, lessons: Lessons, predictor: FlowchartPredictor, weights: np.ndarray) -> None:
        self.features, self.counts = torch.cat(lessons.rows.features, 1).numpy(), lessons.counts.numpy()
        everything = np.ones((len(self.counts), len(predictor.widths)), bool)
        self.ordered = everything if lessons.rows.ordered is None else lessons.rows.ordered.numpy()
        self._weights, owners = weights, np.repeat(np.arange(len(predictor.widths)), predictor.widths)
        self.features[~self.ordered[:, owners]] = EMPTY  # a record may hold results beyond its order
        slots, candidates, self._slot_count = [], [], 0
        for feature, questions in enumerate(predictor.questions()):
            values, first, modality = self.features[:, feature], self._slot_count, owners[feature]
            steps = np.searchsorted([question.cut for question in questions], values)
            slots.append(np.where(values == EMPTY, first, first + 1 + steps))
            has_gaps = (values[self.ordered[:, modality]] == EMPTY).any()
            for step, question in enumerate(questions):
                typical = question.cut < EMPTY
                for if_empty in [typical, not typical][: 1 + (has_gaps and question.relation == "above")]:
                    candidates.append(
                        (modality, feature, first, first + 1 + step, if_empty, question.cut, question.digits)
                    )
            self._slot_count += len(questions) + 2
        self._slots = np.stack(slots, 1).astype(np.int32)  # (rows, features)
        *whole, self._cut, digits = np.array(candidates).reshape(-1, 7).T
        self._modality, self._feature, self._empty_slot, self._last_slot, self._if_empty = np.array(whole, int)
        self._roundness = 1 - _LOSS_A_DIGIT * digits
        self._firsts = np.unique(self._feature, return_index=True)[1]  # of each feature's candidates

    def work(self, rows: int) -> int:
        """About how many numbers a search among so many rows touches."""
        return (rows * self._slots.shape[1] + 10 * len(self._cut)) * self.counts.shape[1]

    def best(self, rows: np.ndarray) -> list[Split]:
        """Each modality's best few, and whether it was ordered."""
        counts = self.counts[rows]
        unordered = (~self.ordered[rows]).T @ counts  # (modalities, classes)
        ordered = counts.sum(0) - unordered
        of_the_order = self._entropy(counts.sum(0)) - self._entropy(unordered) - self._entropy(ordered)
        no = self._saying_no(rows, counts, unordered)
        yes = ordered[self._modality] - no
        gains = (self._entropy(ordered)[self._modality] - self._entropy(no) - self._entropy(yes)) * self._roundness
        gains[_too_few(no) | _too_few(yes)] = -np.inf
        splits, found = [], np.zeros(len(ordered), int)
        highest = np.maximum.reduceat(gains, self._firsts) if len(gains) else gains
        for place in np.argsort(-highest, kind="stable")[: np.isfinite(highest).sum()]:
            modality = self._modality[first := self._firsts[place]]
            if found[modality] < _FEATURES_A_MODALITY:
                found[modality] += 1
                best = first + int((gains[first:] == highest[place]).argmax())
                question = int(modality), int(self._feature[best]), self._cut[best], bool(self._if_empty[best])
                sides = np.stack([no[best], yes[best], unordered[modality]])
                splits.append(Split(*question, gains[best], sides))
        for modality in np.flatnonzero(~_too_few(unordered) & ~_too_few(ordered)).tolist():
            sides = np.stack([np.zeros_like(counts[0]), ordered[modality], unordered[modality]])
            splits.append(Split(modality, WAS_ORDERED, 0, False, of_the_order[modality], sides))
        return splits

    def rows_of(self, split: Split, side: int, rows: np.ndarray) -> np.ndarray:
        """Those of the rows that take this side, as in `Split.counts`."""
        values = self.features[rows, split.feature]
        says_yes = np.where(values == EMPTY, split.if_empty, values > split.cut) | (split.feature == WAS_ORDERED)
        return rows[np.where(self.ordered[rows, split.modality], says_yes, 2) == side]

    def _saying_no(self, rows: np.ndarray, counts: np.ndarray, unordered: np.ndarray) -> np.ndarray:
        """(candidates, classes)"""
        slots = self._slots[rows]
        starts = np.arange(0, slots.size + 1, slots.shape[1], dtype=np.int32)
        histogram = csc_array((np.ones(slots.size), slots.ravel(), starts), (self._slot_count, len(rows))) @ counts
        running = histogram.cumsum(0)
        empty = histogram[self._empty_slot] - unordered[self._modality]
        return running[self._last_slot] - running[self._empty_slot] + empty * (1 - self._if_empty[:, None])

    def _entropy(self, counts: np.ndarray) -> np.ndarray:
        """Summed over the rows that these counts (..., classes) stand for, with dear errors counting for more."""
        weighted = np.maximum(counts * self._weights, 1e-12)
        total = weighted @ np.ones(len(self._weights))
        return total * np.log(total) - (weighted * np.log(weighted)) @ np.ones(len(self._weights))


def _too_few(counts: np.ndarray) -> np.ndarray:
    return counts @ np.ones(counts.shape[1]) < _FEWEST_ROWS_A_BRANCH
