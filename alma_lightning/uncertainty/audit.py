"""A search for small counterexamples to the axioms of Wimmer, Sale, Hofman, Bischl and Hüllermeier (2023).

A second-order distribution is a few equally likely members. A3 and A4 are tested in their weak form.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations_with_replacement, product
from typing import NamedTuple

import torch

from alma_lightning.errors import InputError
from alma_lightning.uncertainty.measures import Measure

Members = list[tuple[float, ...]]
Quantities = Callable[[Members], dict[str, float]]

_ROUNDING = 1e-5
_GRID_ERROR = 0.01  # share by which a grid of members may fall short of the uniform distribution


class Finding(NamedTuple):
    axiom: str
    statement: str
    counterexample: str | None


def audit(measure: Measure) -> list[Finding]:
    """Test A0 to A5. A finding without a counterexample means that none was found, not that the axiom holds."""
    of = partial(_quantities, measure)
    searches = {
        "TU, AU and EU are not negative": _negative(of),
        "EU is zero when the members agree": _agreeing(of),
        "EU and TU are largest for the uniform distribution": _above_uniform(of),
        "spreading the members about their mean lowers neither EU nor TU": _falls(of, _spreads(), "EU", "TU"),
        "shifting the members to the centre lowers neither AU nor TU": _falls(of, _centre_shifts(), "AU", "TU"),
        "shifting the members leaves EU as it is": _falls(of, _shifts(), "EU"),
    }
    return [Finding(f"A{n}", statement, next(found, None)) for n, (statement, found) in enumerate(searches.items())]


def _quantities(measure: Measure, members: Members) -> dict[str, float]:
    try:
        aleatoric, epistemic = map(float, measure(torch.tensor(members, dtype=torch.float64)[:, None]))
    except (TypeError, ValueError) as error:
        shape = "A measure takes (members, cases, classes) and returns (aleatoric, epistemic), each (cases,)"
        raise InputError(f"{shape}. This one failed: {error}") from error
    return {"AU": aleatoric, "EU": epistemic, "TU": aleatoric + epistemic}


def _simplex(classes: int, steps: int) -> Members:
    counts = (point for point in product(range(steps + 1), repeat=classes - 1) if sum(point) <= steps)
    return [tuple(count / steps for count in (*point, steps - sum(point))) for point in counts]


def _pairs() -> Iterator[Members]:
    for classes, steps in ((2, 10), (3, 4)):
        yield from map(list, combinations_with_replacement(_simplex(classes, steps), 2))


def _show(members: Members) -> str:
    return "{" + ", ".join("(" + ", ".join(f"{abs(p):.3g}" for p in member) + ")" for member in members) + "}"


def _negative(of: Quantities) -> Iterator[str]:
    for members in _pairs():
        negative = {name: value for name, value in of(members).items() if not value >= -_ROUNDING}
        yield from (f"{_show(members)} has {name} {value:.3f}" for name, value in negative.items())


def _agreeing(of: Quantities) -> Iterator[str]:
    for members in _pairs():
        if members[0] == members[1] and not abs(epistemic := of(members)["EU"]) <= _ROUNDING:
            yield f"{_show(members)} has EU {epistemic:.3f}"


def _above_uniform(of: Quantities) -> Iterator[str]:
    uniform = {2: of(_simplex(2, 1000)), 3: of(_simplex(3, 60))}
    for name in ("EU", "TU"):
        for classes, limit in uniform.items():
            members = max((pair for pair in _pairs() if len(pair[0]) == classes), key=lambda pair: of(pair)[name])
            if (value := of(members)[name]) > limit[name] * (1 + _GRID_ERROR) + _ROUNDING:
                yield f"{_show(members)} has {name} {value:.3f}, and the uniform distribution {limit[name]:.3f}"


def _falls(of: Quantities, changes: Iterator[tuple[Members, Members]], *names: str) -> Iterator[str]:
    for before, after in changes:
        old, new = of(before), of(after)
        for name in names:
            if new[name] < old[name] - _ROUNDING:
                yield f"{name} goes from {old[name]:.3f} for {_show(before)} to {new[name]:.3f} for {_show(after)}"


def _moved(move: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[tuple[Members, Members]]:
    """Each pair beside its image under `move`, where that stays within the simplex."""
    for members in _pairs():
        after = move(torch.tensor(members, dtype=torch.float64)).round(decimals=12)
        if after.min() >= 0:
            yield members, list(map(tuple, after.tolist()))


def _spreads() -> Iterator[tuple[Members, Members]]:
    return _moved(lambda members: members.mean(0) + 2 * (members - members.mean(0)))


def _centre_shifts() -> Iterator[tuple[Members, Members]]:
    yield from _moved(lambda members: members + 1 / members.shape[1] - members.mean(0))
    yield from _moved(lambda members: members + (1 / members.shape[1] - members.mean(0)) / 2)


def _shifts() -> Iterator[tuple[Members, Members]]:
    for before, after in _centre_shifts():
        yield from ((before, after), (after, before))
