"""How the log beside this file was made, from generated data, when its format was new. Never run it again."""

from contextlib import closing
from pathlib import Path

import pandas as pd

from alma_lightning import load
from alma_lightning.files.sheets import delimited_text
from alma_lightning.serving.service import Service

HERE = Path(__file__).parent
MODEL = HERE.parent / "format-2" / "adaptive-cascade"

if __name__ == "__main__":
    service = Service(load(MODEL / "alma.ckpt"), HERE / "log.sqlite")
    cases = pd.read_parquet(MODEL / "cases.parquet").tail(30).set_index("specimen")
    with closing(service.log):
        for known in (["length", "colour"], cases.columns.drop("kind")):
            service.decide([(name, cells[cells != ""].to_dict()) for name, cells in cases[known].iterrows()])
        service.add_outcomes(cases.kind.head(20).to_dict())
        (HERE / "cases.csv").write_text("".join(delimited_text(service.export(False), ",")), "utf-8")
