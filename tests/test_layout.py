import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import alma_lightning
from tests.support import ROOT

# A module may import from its own line and from the lines below it.
LAYERS = [
    "__init__ __main__",
    "cli",
    "study drafts serving",
    "datamodules single_case checks",
    "cascade",
    "controller updating",
    "labelling",
    "training",
    "report",
    "judging",
    "planning",
    "inference",
    "guarantees",
    "policy",
    "predictors",
    "estimators",
    "modalities",
    "cases modality learner",
    "references taxonomy",
    "checkpoint",
    "drift conformal uncertainty upstream",
    "beliefs",
    "files own_classes",
    "batches progress devices",
    "errors seeds world requeue plugins",
]


SOURCES = [*(ROOT / "alma_lightning").rglob("*.py"), *(ROOT / "datamodules").glob("*.py")]


def name_of(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "alma_lightning" else ("alma_lightning", *parts))


def imports():
    """Each module's own imports, with those within functions and those for type hints."""
    modules = {name_of(file).removesuffix(".__init__"): file for file in SOURCES}
    graph = {module: set() for module in modules}
    for module, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), name_of(file).rpartition(".")[0])
                for inner in (f"{origin}.{alias.name}" for alias in node.names):
                    graph[module] |= {inner if inner in modules else origin} & modules.keys()
    return graph


def test_imports_run_one_way():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    for module, imported in imports().items():
        for other in imported:
            own, theirs = (depth[f"{name}.__init__".split(".")[1]] for name in (module, other))
            assert theirs >= own, f"{module} imports {other}"


def test_no_imports_run_in_a_circle():
    graph = imports()
    assert "alma_lightning.policy" in graph["alma_lightning.inference.deciding"]
    TopologicalSorter(graph).prepare()


def test_only_a_guarantees_own_file_knows_which_it_is():
    asking = re.compile(r"""(?<!for )guarantee["'\]]* *(==|!=|(not )?in\b)|guarantees\.(?!base)\w+ import""")
    files = [*(own for own in SOURCES if own.parent.name != "guarantees"), *(ROOT / "alma_lightning").rglob("*.html")]
    assert [file.name for file in files if asking.search(file.read_text())] == []


def test_only_the_checkpoints_files_allow_for_an_old_format():
    knowing = [file for file in SOURCES if re.search(r"(?i)(?<!SQLite )format[ _]\d", file.read_text())]
    assert [file.name for file in knowing if file.parent.name != "checkpoint"] == ["log_format1.py"]


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in alma_lightning.__all__:
        assert getattr(alma_lightning, name).__name__ == name and re.search(rf"`{name}\b", reference)


def test_only_a_kinds_own_file_asks_for_that_kind():
    asking = re.compile(r"modality\.kind *(==|!=|in\b)|kinds\.\w+ import \w*Encoder")
    others = [file for file in SOURCES if file.parent.name != "kinds"]
    assert [file.name for file in others if asking.search(file.read_text())] == []
