"""Estimators by name. A user's class is found only if it is already imported, so a checkpoint cannot make code run."""

from importlib import import_module
from typing import Any

from alma_lightning import estimators, plugins
from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.errors import InputError, quote, suggest
from alma_lightning.estimators.plain import BUILT_IN, PlainEstimator, PlainScikit
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.own_classes import descendants, find_class, named, path_of, require_harmless_call

_ABSTRACT = tuple(f"{estimators.__name__}.{file}" for file in ("plain.", "base", "network"))


def name_of(kind: type[PlainEstimator]) -> str:
    if _is_ours(kind):
        return next((name for name, plain in BUILT_IN.items() if kind is plain), kind.__name__)
    return path_of(kind)


def find(name: str) -> Any:
    """The class that can be trained. For a built-in one, this imports Lightning."""
    if name in BUILT_IN:
        return getattr(estimators, name)
    for file in plugins.names_in(estimators.__name__):
        if file.replace("_", "") == name.lower():
            import_module(f"{estimators.__name__}.{file}")
    kinds = [kind for kind in descendants(PlainEstimator) if not kind.__module__.startswith(_ABSTRACT)]
    # A class that was defined in a script when it was fitted may live in a module now.
    known = {kind.__name__: kind for kind in kinds} | {name_of(kind): kind for kind in kinds}
    if found := known.get(name) or known.get(name.removeprefix("__main__.")):
        return found
    remedy = suggest(name, [*BUILT_IN, *known]) or " If it is your own, import its module first (`--import MODULE`)."
    raise InputError(f"There is no estimator {quote(name)}.{remedy}")


def describe_estimator(estimator: PlainEstimator) -> dict[str, Any]:
    return {"name": name_of(type(estimator)), "settings": plain_data(estimator.settings)}


def rebuild_estimator(description: dict[str, Any], trainable: bool, trust: bool) -> PlainEstimator:
    name, settings = description["name"], description["settings"]
    kind: Any = BUILT_IN[name] if name in BUILT_IN and not trainable else find(name)
    network = settings.get("network") if issubclass(kind, PlainNetwork) else None
    if not trust and name not in BUILT_IN:
        require_harmless_call(kind, settings | ({"network": None} if network else {}), written_for_alma=True)
    if not trust and network:
        require_harmless_call(find_class(named(network)["class_path"]), named(network)["init_args"])
    estimator = kind.from_settings(settings)
    if isinstance(estimator, PlainScikit):
        estimator.trusted = trust
    return estimator


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("alma_lightning.")
