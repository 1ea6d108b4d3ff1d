"""A flowchart as one SELECT over a table `cases`. The inner query finds each case's way out; the outer one words it."""

import re
from collections.abc import Callable
from functools import reduce
from itertools import compress
from typing import NamedTuple

import torch

from alma_lightning.errors import require
from alma_lightning.files.cells import NO_VALUE
from alma_lightning.files.orders import ADDED, ORDERED
from alma_lightning.inference.chart import End, Fork, charts_of
from alma_lightning.inference.model import FittedModel
from alma_lightning.report.sql_cells import NEVER, Cells, any_of, column, is_category, literal, text_in

Lines = list[str]  # a name may hold a line break, so lines are indented before they are joined
_ORDER = "alma order"  # a case's order in lower case and without spaces, with each name between bars of its own
_NAMED, _UNKNOWN = "alma named", "alma unknown"  # that order less the words for nothing, and less the modalities too
_MOST_NESTED = 8  # calls. SQLite's parser overflows at about 25


class _WayOut(NamedTuple):
    decision: str
    label: str = ""
    next_modality: str = ""
    promised: bool = False  # unless its order is odd, or it has results that it did not ask for
    unasked: tuple[int, ...] = ()  # the modalities off its path


def as_sql(model: FittedModel) -> str:
    charts = charts_of(model)
    require(charts, "Only a flowchart can be written as SQL, and this model is none. Fit one with `order: flowchart`.")
    return "\n".join([*_Query(model).select(charts), ""])


class _Query:
    def __init__(self, model: FittedModel) -> None:
        self._model, self._layout, self._guarantee = model, model.layout, model.calibrated.guarantee
        self._cells = {encoder.modality.name: Cells(encoder, model.layout) for encoder in model.encoders}
        self._given = model.prices.in_turn(model.prices.given)
        self._read: set[str] = set()  # the modalities that some way out has measured
        self._ways_out: dict[_WayOut, int] = {}
        self._names_in_orders = {_squeezed(name).lower() for name in model.names}
        distinct = len(self._names_in_orders) == len(model.names) or not model.layout.within_orders
        require(distinct, "Two modalities differ only in letter case or spaces, which SQL cannot tell in an order.")

    def select(self, charts: list[Fork | End]) -> Lines:
        found = {"id": [column(self._layout.id_column or "id")], "way_out": self._by_stratum(charts)}
        if self._layout.within_orders:
            found["odd_order"] = _as_number(self._odd_order(self._read))
        for place in sorted({place for way in self._ways_out for place in way.unasked}):
            cells = self._cells[self._model.names[place]]
            found[f"on_hand_{place}"] = _as_number(f"NOT ({any_of([cells.unmeasured(), cells.failed()])})")
        worded = {name: self._wording(name) for name in ("decision", "label", "next_modality")}
        outer = _listed({"id": ["id"]} | worded | {"promised": self._by_way_out(self._promised)})
        inner = ["SELECT", *_listed(found), f"FROM {self._source()}"]
        return [
            f"SELECT /* ALMA model {self._model.fingerprint} */",
            *outer,
            "FROM (",
            *_indented(inner),
            ") AS routed",
        ]

    def _source(self) -> str:
        if not self._layout.within_orders:
            return "cases"
        order = f"LOWER({text_in(ORDERED)})"
        for old, new in ((" ", ""), (",", "|"), (";", "|"), ("|", "||")):
            order = f"REPLACE({order}, {literal(old)}, {literal(new)})"
        steps, left = [f"""SELECT cases.*, '|' || {order} || '|' AS "{_ORDER}" FROM cases"""], _ORDER
        nothings = sorted({*NO_VALUE, "none"} - {"", *self._names_in_orders})
        removed = {
            _NAMED: [literal(f"|{word}|") for word in nothings],
            _UNKNOWN: list(map(_between_bars, self._model.names)),
        }
        for name, words in removed.items():
            for first in range(0, len(words), _MOST_NESTED):
                rest = reduce("REPLACE({}, {}, '')".format, words[first : first + _MOST_NESTED], column(left))
                left = name if first + _MOST_NESTED >= len(words) else f"{name} {first}"
                steps.append(f'SELECT cases.*, {rest} AS "{left}" FROM "alma {len(steps)}" AS cases')
        named = ", ".join(f'"alma {number}" AS ({step})' for number, step in enumerate(steps[:-1], 1))
        return f"(WITH {named} {steps[-1]}) AS cases"

    def _by_stratum(self, charts: list[Fork | End]) -> Lines:
        strata, given = self._model.calibrated.strata or [], [self._model.names[place] for place in self._given]
        of_strata = [self._below(chart, True, given) for chart in charts[:-1]]
        other = self._below(charts[-1], not strata, given)
        tests = [is_category(text_in(str(self._layout.strata)), name, strata) for name in strata]
        waiting = [
            (self._unless_failed(name, test), self._leave(way))
            for name in given
            for test, way in (
                (self._cells[name].unmeasured(), _WayOut("acquire", next_modality=name)),
                (self._cells[name].doubted(), _WayOut("abstain")),
            )
        ]
        failed = [(self._cells[name].failed(), self._leave(_WayOut("abstain"))) for name in given]
        return _case([*waiting, *failed, *zip(tests, of_strata, strict=True)], other)

    def _below(self, chart: Fork | End, promising: bool, asked_for: list[str]) -> Lines:
        if isinstance(chart, End):
            promised = promising and self._guarantee.promises and not (self._guarantee.about_answers and chart.rank > 0)
            decision = "answer" if chart.label else "abstain"
            unasked = tuple(place for place, name in enumerate(self._model.names) if promised and name not in asked_for)
            return self._leave(_WayOut(decision, chart.label, chart.further, promised, unasked))
        tests = []
        self._read.update(chart.measure)
        for name in chart.measure:
            is_prerequisite = name != chart.modality
            for test, way in (
                (self._cells[name].failed(), _WayOut("abstain")),
                (self._cells[name].unmeasured(), _WayOut("acquire", next_modality=name)),
                (self._cells[name].doubted(), _WayOut("abstain")),
            ):
                tests.append((self._if_ordered(name, test) if is_prerequisite else test, self._leave(way)))
        no, yes = (self._below(branch, promising, [*asked_for, *chart.measure]) for branch in (chart.no, chart.yes))
        asked = chart.question and self._cells[chart.modality].says_yes(chart.question, bool(chart.if_empty))
        return _case([*tests, (asked or self._ordered(chart.modality), yes)], no)

    def _leave(self, way: _WayOut) -> Lines:
        return [str(self._ways_out.setdefault(way, len(self._ways_out) + 1))]

    def _unless_failed(self, name: str, test: str) -> str:
        """A failed measurement is not waited for, whatever its other cells hold."""
        failed = self._cells[name].failed()
        return test if NEVER in (failed, test) else f"{test} AND NOT {failed}"

    def _ordered(self, name: str) -> str:
        """With all that it comes after."""
        prices, order = self._model.prices, column(_ORDER)
        needed = prices.with_prerequisites(torch.tensor([[other == name for other in self._model.names]]))[0]
        names = dict.fromkeys([name, *compress(self._model.names, needed & ~prices.given)])
        without = (
            f"REPLACE(REPLACE({order}, {_between_bars(test)}, ''), {_between_bars(ADDED + test)}, '')" for test in names
        )
        return " AND ".join(f"{shortened} <> {order}" for shortened in without)

    def _if_ordered(self, name: str, test: str) -> str:
        limited = self._layout.within_orders and self._model.names.index(name) not in self._given
        return f"{self._ordered(name)} AND {test}" if limited and test != NEVER else test

    def _odd_order(self, read: set[str]) -> str:
        """It names something unknown or added later, lacks a test that all had, or is empty beside results."""
        named, unknown = column(_NAMED), column(_UNKNOWN)
        tests = [name for place, name in enumerate(self._model.names) if name in read and place not in self._given]
        measured = any_of(f"NOT ({self._cells[name].unmeasured()})" for name in tests)
        lacking = [
            f"NOT ({self._ordered(self._model.names[place])})" for place in self._model.calibrated.always_ordered
        ]
        return any_of(
            [f"REPLACE({unknown}, '|', '') <> ''", f"REPLACE({named}, '|', '') = '' AND {measured}", *lacking]
        )

    def _wording(self, part: str) -> Lines:
        return self._by_way_out(lambda way: literal(getattr(way, part)))

    def _promised(self, way: _WayOut) -> str:
        faults = ["odd_order"] * self._layout.within_orders + [f"on_hand_{place}" for place in way.unasked]
        if way.promised and faults:
            return f"CASE WHEN {' + '.join(faults)} = 0 THEN 'yes' ELSE 'no' END"
        return "'yes'" if way.promised else "'no'"

    def _by_way_out(self, result_of: Callable[[_WayOut], str]) -> Lines:
        ways: dict[str, list[str]] = {}
        for way, number in self._ways_out.items():
            ways.setdefault(result_of(way), []).append(str(number))
        *tests, (_, otherwise) = ((f"way_out IN ({', '.join(numbers)})", [result]) for result, numbers in ways.items())
        return _case(tests, otherwise)


def _squeezed(name: str) -> str:
    return re.sub("[,;|]", "||", name.replace(" ", ""))


def _between_bars(name: str) -> str:
    return f"LOWER({literal(f'|{_squeezed(name)}|')})"


def _case(tests: list[tuple[str, Lines]], otherwise: Lines) -> Lines:
    """The first test that is true decides."""
    branches = [(f"WHEN {test} THEN", result) for test, result in tests if test != NEVER]
    if not branches:
        return otherwise
    lines = [line for start, (first, *rest) in [*branches, ("ELSE", otherwise)] for line in (f"{start} {first}", *rest)]
    return ["CASE", *_indented(lines), "END"]


def _as_number(test: str) -> Lines:
    return [f"CASE WHEN {test} THEN 1 ELSE 0 END"]


def _listed(columns: dict[str, Lines]) -> Lines:
    lines = [
        line for name, expression in columns.items() for line in (*expression[:-1], f"{expression[-1]} AS {name},")
    ]
    return _indented([*lines[:-1], lines[-1].removesuffix(",")])


def _indented(lines: Lines) -> Lines:
    return [f"  {line}" for line in lines]
