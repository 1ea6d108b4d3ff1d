"""The architecture page's toy kind of modality, added as it says: one new file."""

import re
import sys
from pathlib import Path

import pytest

from alma_lightning import InputError, Modality, load
from alma_lightning.modalities import kinds
from tests.support import ROOT, config, specimens, succeeds


@pytest.fixture
def letters(monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    Path("kinds").mkdir()
    Path("kinds/letters.py").write_text(
        re.search(r"(?s)```python\n(# alma_lightning/modalities/kinds/.*?)```", page)[1]
    )
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(Path("kinds").absolute())])
    yield {"name": "name", "cost": 1, "kind": "letters", "columns": ["word"], "options": {"alphabet": "be1"}}
    sys.modules.pop("alma_lightning.modalities.kinds.letters")


def test_a_new_kind_takes_one_file(letters):
    table = specimens().assign(word=lambda table: "word " + table.kind)
    succeeds("fit", "--config", config(table, modalities=[letters]))
    assert load("out/alma.ckpt").decide(table).label.tolist() == table.kind.tolist()
    with pytest.raises(InputError, match='Did you mean "alphabet"'):
        Modality(**letters | {"options": {"alfabet": "x"}})
