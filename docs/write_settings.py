"""Write settings.md from the constructors and their docstrings. A test fails when the page is out of date."""

import inspect
from pathlib import Path

from docstring_parser import parse

import alma_lightning as alma
from alma_lightning.estimators.network import Network
from alma_lightning.files.exports import Results

PAGE = Path(__file__).with_name("settings.md")
ESTIMATORS = ["DeepEnsemble", "LaplaceNetwork", "DUQ", "RandomForest", "EvidentialKNN", "ScikitClassifier"]
PLACES = {
    "Cascade": "model",
    "ALMAController": "controller",
    "TableDataModule": "data.init_args",
    "Modality": "data.init_args.modalities",
    **dict.fromkeys(["WineDataModule", "BioscanDataModule", "MimicDataModule"], "data.init_args"),
    **dict.fromkeys(ESTIMATORS, "model.estimator.init_args"),
}


def spelled(default):
    if default is inspect.Parameter.empty:
        return "required"
    if repr(default) in ("<factory>", "()", "''"):
        return "empty"
    return "`" + {"None": "null", "True": "true", "False": "false"}.get(str(default), str(default)) + "`"


def section(title, kind, opening):
    meanings = {each.arg_name: " ".join(each.description.split()) for each in parse(kind.__doc__).params}
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    rows = [
        f"| `{each.name}` | {spelled(each.default)} | {meanings[each.name]} |"
        for each in parameters
        if each.kind != each.VAR_KEYWORD
    ]
    return "\n".join([f"## {title}\n", f"{opening}\n", "| setting | default | meaning |", "| --- | --- | --- |", *rows])


def page():
    parts = [
        "# Every setting",
        "This page is made from the source. `trainer` takes the arguments of Lightning's Trainer.",
    ]
    for name, place in PLACES.items():
        kind = getattr(alma, name)
        parts.append(section(name, kind, f"{parse(kind.__doc__).short_description} In a config: `{place}`."))
    parts.append(
        section(
            "Results", Results, f"{parse(Results.__doc__).short_description} In a config: `data.init_args.results`."
        )
    )
    parts.append(section("Networks", Network, "`DeepEnsemble`, `LaplaceNetwork` and `DUQ` take these too."))
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
