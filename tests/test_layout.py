import ast
import re

import alma_lightning
from tests.support import ROOT

# A module may import from its own line and from the lines below it.
LAYERS = [
    "__init__ __main__",
    "cli",
    "study drafts",
    "datamodules single_case checks",
    "cascade",
    "controller",
    "labelling",
    "training",
    "report",
    "inference",
    "policy",
    "predictors",
    "estimators",
    "modalities",
    "cases modality",
    "references taxonomy",
    "checkpoint",
    "beliefs drift conformal uncertainty upstream",
    "files own_classes",
    "errors seeds requeue plugins",
]


def test_imports_run_one_way():
    depth = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
    files = {
        file: file.relative_to(ROOT / "alma_lightning").parts[0] for file in (ROOT / "alma_lightning").rglob("*.py")
    }
    for file, owner in (files | dict.fromkeys((ROOT / "datamodules").glob("*.py"), "datamodules")).items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("alma_lightning"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert depth[name] >= depth[owner.removesuffix(".py")], f"{file} imports {name}"


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text()
    for name in alma_lightning.__all__:
        assert getattr(alma_lightning, name).__name__ == name and re.search(rf"`{name}\b", reference)


def test_only_a_kinds_own_file_asks_for_that_kind():
    asking = re.compile(r"modality\.kind *(==|!=|in\b)|kinds\.\w+ import \w*Encoder")
    sources = [*(ROOT / "alma_lightning").rglob("*.py"), *(ROOT / "datamodules").glob("*.py")]
    assert [file.name for file in sources if asking.search(file.read_text())] == []
