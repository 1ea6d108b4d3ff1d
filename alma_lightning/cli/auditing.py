"""audit."""

from jsonargparse import ArgumentParser

from alma_lightning.cli.options import parser_settings
from alma_lightning.errors import quote, require
from alma_lightning.own_classes import import_own
from alma_lightning.uncertainty import MEASURES, Measure
from alma_lightning.uncertainty import audit as axioms


def audit(arguments: list[str]) -> None:
    parser = ArgumentParser(**parser_settings("audit"))
    purpose = "entropy, variance, credal, or your own as module.function. The first three if left out."
    parser.add_argument("--measure", type=str | None, help=purpose)
    chosen = parser.parse_args(arguments).measure
    for name in [chosen] if chosen else MEASURES:
        findings = axioms.audit(_measure(name))
        print(name)
        for axiom, statement, counterexample in findings:
            print(f"  {axiom}  {'VIOLATED' if counterexample else 'no violation found':<20}{statement}")
            if counterexample:
                print(f"{'':26}{counterexample}")
    print("Braces hold equally likely members. A search can find a violation; it cannot prove an axiom.")


def _measure(name: str) -> Measure:
    if name in MEASURES:
        return MEASURES[name]
    module, _, function = name.replace(":", ".").rpartition(".")
    require(module, f"There is no measure {quote(name)}. Use {', '.join(MEASURES)} or module.function.")
    measure = getattr(import_own(module), function, None)
    require(callable(measure), f"{module} has no function {quote(function)}.")
    return measure  # type: ignore[return-value]
