"""Every `sh` and `python` block of the docs runs. A block that starts with `# name.ext` is a file."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, succeeds

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SLOW = {
    "constraints",
    "in-use",
    "labelling",
    "lightning",
    "modalities",
    "plans",
    "records",
    "species",
    "tables",
    "verdict",
}


def blocks(page):
    return re.findall(r"(?ms)^```(sh|python|yaml)\n(.*?)^```", page.read_text())


def example(page):
    return pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.stem in SLOW))


@pytest.mark.parametrize("page", [example(page) for page in PAGES if blocks(page)])
def test_the_examples_run(page, monkeypatch):
    names = {}
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    for language, code in blocks(page):
        if file := re.match(r"# ([\w-]+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for arguments in re.findall(r"(?m)(?:^|bin/)alma ([^#\n]*)", code):
                succeeds(*shlex.split(arguments))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        file = page.parent / target
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", file.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["settings", "benchmarks"])
def test_a_page_that_is_generated_is_up_to_date(name):
    script = runpy.run_path(str(ROOT / "docs" / f"write_{name}.py"))
    assert script["page"]() == script["PAGE"].read_text(), f"run python docs/write_{name}.py"
