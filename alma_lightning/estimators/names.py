"""Estimators by name. Only classes that are already imported are found, so a checkpoint cannot make code run."""

from collections.abc import Iterator

from alma_lightning.errors import InputError, quote, suggest
from alma_lightning.estimators.base import Estimator


def name_of(kind: type[Estimator]) -> str:
    ours = kind.__module__.startswith("alma_lightning.")
    return kind.__name__ if ours else f"{kind.__module__}.{kind.__qualname__}"


def find(name: str) -> type[Estimator]:
    kinds = [kind for kind in _descendants(Estimator) if kind.forward is not Estimator.forward]
    # A class that was defined in a script when it was fitted may live in a module now.
    known = {kind.__name__: kind for kind in kinds} | {name_of(kind): kind for kind in kinds}
    if found := known.get(name) or known.get(name.removeprefix("__main__.")):
        return found
    remedy = suggest(name, known) or " If it is your own, import its module first (`--import MODULE`)."
    raise InputError(f"There is no estimator {quote(name)}.{remedy}")


def _descendants(kind: type[Estimator]) -> Iterator[type[Estimator]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
