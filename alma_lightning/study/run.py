"""Running the cells that are still missing, and gathering all that are done."""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml
from lightning.pytorch import seed_everything
from tqdm.auto import tqdm

from alma_lightning import seeds
from alma_lightning.cases import Split
from alma_lightning.datamodules import TableDataModule
from alma_lightning.devices import device_named
from alma_lightning.errors import require
from alma_lightning.files.atomic import write_text, writing
from alma_lightning.files.locks import Lock
from alma_lightning.files.sheets import write_table
from alma_lightning.report.study import write_page
from alma_lightning.study.cell import run_cell
from alma_lightning.study.plan import Study
from alma_lightning.training.fairness import require_named_groups


def run(study: Study, data: TableDataModule, config: dict[str, Any], folder: Path, turn: slice) -> bool:
    """Run this task's `turn` of the cells. Returns whether none of them crashed."""
    require(not data.cross, "A study compares methods on held-out rows. Give `calibration` a share, such as 0.2.")
    seed, data.initial_labels = config["seed_everything"], None
    require(0 <= seed < 2**31, f"seed_everything must be a whole number from 0 to 2 billion, not {seed}.")
    device_named(config["trainer"]["accelerator"])  # or every cell would crash
    seed_everything(seed, verbose=False)
    require_named_groups(data.read_cases())
    data.setup("fit")
    _, store = study.cascade(study.methods[0]).plan.build(data.cases, torch.device("cpu"))
    labels, notes = int(store.labelled.sum()), data.cases.notes
    largest = max(study.sizes)
    require(largest <= labels, f"The size {largest:,} exceeds the {labels:,} training labels at hand.")
    require(len(data.cases.rows(Split.TEST)), "A study needs test rows. Raise `test`.")
    content = seeds.derive(int(pd.util.hash_pandas_object(data.cases.table, index=False).sum()))
    cells = study.cells(len(data.cases.ids), (seed, config["data"], content))
    files, sound = {cell.key: folder / "cells" / f"{cell.key}.json" for cell in cells}, True
    with writing(folder):
        (folder / "cells").mkdir(parents=True, exist_ok=True)
    for cell in tqdm(cells[turn], "Cells", disable=None, leave=False):
        file, scratch = files[cell.key], files[cell.key].with_suffix("")
        with Lock(file.with_suffix(".lock")):  # a second run waits, then finds it done
            if file.exists():
                continue
            try:
                tables = run_cell(study, cell, data, seed, config["trainer"]["accelerator"], scratch)
            except Exception as error:  # the other cells are worth having
                tqdm.write(f"The cell ({cell}) crashed. {type(error).__name__}: {error}", sys.stderr)
                sound = False
            else:
                write_text(file, json.dumps(tables), data.cases.mode)
                shutil.rmtree(scratch, ignore_errors=True)
    with writing(folder), Lock(folder / "cells" / "gather.lock"):
        done = [json.loads(file.read_text("utf-8")) for file in files.values() if file.exists()]
        missing = [str(cell) for cell in cells if not files[cell.key].exists()]
        if done:
            names = ("stages", "cascades", "recall", "uncertainty")
            frames = {name: pd.DataFrame([row for result in done for row in result.get(name, [])]) for name in names}
            for name, frame in frames.items():
                write_table(folder / f"{name}.csv", [frame], data.cases.mode)
            text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
            write_page(folder, frames, notes + [f"This cell is not done: {cell}." for cell in missing[:20]], text)
    print(f"{len(done)} of {len(cells)} cells are done." + (f" The page is {folder / 'study.html'}" if done else ""))
    return sound
