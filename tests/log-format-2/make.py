"""How the log beside this file was made, from generated data, when its format was new. Never run it again."""

from contextlib import closing
from pathlib import Path

import pandas as pd

from alma_lightning import load
from alma_lightning.files.sheets import delimited_text
from alma_lightning.serving import bench
from alma_lightning.serving.requests import Save
from alma_lightning.serving.service import Service

HERE = Path(__file__).parent
MODEL = HERE.parent / "format-2" / "adaptive-cascade"

if __name__ == "__main__":
    cases = pd.read_parquet(MODEL / "cases.parquet").tail(30).set_index("specimen")
    with closing(Service(load(MODEL / "alma.ckpt"), HERE / "log.sqlite")) as service:
        service.post(cases.drop(columns="kind").to_dict("index"))
        service.add_outcomes(cases.kind.head(20).to_dict())
        saves = {"10030": {"cells": {"weight": "0,5", "gene_a": None}}, "10031": {"action": "cancel"}}
        for name, save in saves.items():
            bench.save(service, Save(id=name, version=service.log.case(name).version, **save))
        (HERE / "cases.csv").write_text("".join(delimited_text(service.export(False), ",")), "utf-8")
