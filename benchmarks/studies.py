"""The BIOSCAN and MIMIC-IV studies' methods on the real data at hand. The pages go to runs/."""

import yaml

from alma_lightning.cli import main
from benchmarks import data


def study(config, name, source, sizes):
    grid = yaml.safe_load((data.ROOT / "configs" / "studies" / f"{config}.yaml").read_text())["study"]
    (data.SCRATCH / "study.yaml").write_text(yaml.safe_dump({"data": source, "study": grid | {"sizes": sizes}}))
    main(["study", "--config", str(data.SCRATCH / "study.yaml"), "--trainer.default_root_dir", f"runs/{name}"])


if __name__ == "__main__":
    modalities = [
        {"name": "latitude", "cost": 2, "kind": "geo", "columns": ["min_lat", "max_lat"]},
        {"name": "dna", "cost": 40, "kind": "dna", "columns": ["sequence"], "k": 3, "alone": True},
    ]
    table = {
        "path": str(data.barcodes_table()),
        "label": "order",
        "id": "bin",
        "group": "pair",
        "modalities": modalities,
    }
    table |= {"validation": 500, "calibration": 1000, "test": 4000}
    study("bioscan", "bold-barcodes-study", {"class_path": "TableDataModule", "init_args": table}, [300, 1000])
    demo = {
        "path": str(data.folder() / "mimic-iv-demo"),
        "hours": None,
        "encoding": "standard",
        "cache": str(data.SCRATCH),
    }
    study("mimic", "mimic-demo-study", {"class_path": "MimicDataModule", "init_args": demo}, [30, 80])
