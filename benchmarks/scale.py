"""A million specimens, beside a bare loop. The data is generated, in BIOSCAN-5M's layout."""

import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
import yaml

from alma_lightning import BioscanDataModule
from alma_lightning.references.reads import ReadIndex, pack
from benchmarks import bioscan_layout
from benchmarks.common import measured, race
from benchmarks.recording import ROOT

TINY, SMALL = ("test_resnet", 32), ("resnet18", 224)  # with random weights, which take as long as any
HELD_OUT = {"validation": 3000, "calibration": 20_000, "test": 20_000}
SAMPLE = {"per_order": 80, "validation": 0.15, "calibration": 0.3, "test": 0.1}
TWO_RANKS = "--trainer.accelerator", "cpu", "--trainer.devices", 2


def alma(*arguments):
    return measured("-m", "alma_lightning", *arguments)[:2]


@cache
def download(specimens, photo_height):
    bioscan_layout.write(folder := Path(f"generated-{specimens}").absolute(), specimens, photo_height)
    return folder


def job(backbone, folder, **settings):
    """The bundled config for the whole set, with this backbone."""
    name, size = backbone
    torch.manual_seed(0)
    torch.save(timm.create_model(name).state_dict(), f"{name}.pth")
    config = yaml.safe_load((ROOT / "configs" / "bioscan-5m.yaml").read_text())
    config["trainer"] = {"default_root_dir": f"{folder}-{name}", "accelerator": "cpu"}
    config["data"]["init_args"] |= {"path": str(folder), "workers": 0, "cache": f"{folder}-{name}/cache"} | settings
    config["data"]["init_args"]["modalities"][0] |= {"backbone": name, "weights": f"{name}.pth", "size": size}
    Path("job.yaml").write_text(yaml.safe_dump(config))
    return "--config", "job.yaml"


def predicting(backbone, fitted_on, folder, output):
    return "predict", "--ckpt_path", f"{fitted_on}-{backbone[0]}/alma.ckpt", "--input", folder, "--output", output


def read_and_split(folder):
    """All but the writing of shards, since there are no photos."""
    with patch("alma_lightning.modalities.kinds.image.ImageEncoder.open_stream", return_value=None):
        source = BioscanDataModule(folder, orders=None, per_order=None, cache="cache", **HELD_OUT)
        source.setup("fit")
    print(f"{len(source.cases.ids):,}")


def metadata(_):
    seconds, peak, rows = measured("-m", "benchmarks.scale", folder := download(5_150_850, None))
    size = (folder / bioscan_layout.METADATA).stat().st_size
    shutil.rmtree(folder)
    return [{"rows": rows, "GB": f"{size / 1e9:.1f}", "seconds": f"{seconds:.0f}", "peak GiB": f"{peak:.2f}"}]


def growth(_):
    found = []
    for specimens in (100_000, 1_000_000):
        config = job(TINY, folder := download(specimens, 36))
        predict = predicting(TINY, folder, folder, "all.parquet")
        found.append([alma("prepare", *config), alma("fit", *config), alma(*predict)])
    return growth_table(*found)


def growth_table(small, large):
    return [
        {
            "command": f"`{command}`",
            "seconds, 100,000 and a million": f"{few[0]:,.0f} and {many[0]:,.0f}",
            "ratio of times": f"{many[0] / few[0]:.1f}",
            "peak GiB": f"{few[1]:.2f} and {many[1]:.2f}",
            "ratio of peaks": f"{many[1] / few[1]:.2f}",
        }
        for command, few, many in zip(["prepare", "fit", "predict"], small, large, strict=True)
    ]


def fitted_on_a_sample(backbone, folder):
    alma("fit", *job(backbone, folder, **SAMPLE))


def rate(_):
    """Whole processes, on one thread each."""
    rows = []
    for backbone, specimens, height in ((SMALL, 4000, 256), (TINY, 100_000, 36)):
        fitted_on_a_sample(backbone, folder := download(specimens, height))
        bare = measured("-m", "benchmarks.bare_loop", *backbone, folder)[0]
        one = alma(*predicting(backbone, folder, folder, "one.parquet"))[0]
        two = alma(*predicting(backbone, folder, folder, "two.parquet"), *TWO_RANKS)[0]
        assert pd.read_parquet("one.parquet").equals(pd.read_parquet("two.parquet"))
        times = {"bare loop, a second": bare, "`predict`": one, "on two ranks": two}
        rows.append({"backbone": f"{backbone[0]} at {backbone[1]} pixels", "specimens": f"{specimens:,}"})
        rows[-1] |= {title: f"{specimens / seconds:,.1f}" for title, seconds in times.items()}
        rows[-1] |= {"of the bare loop": f"{bare / one:.0%}", "two ranks to one": f"{one / two:.2f}"}
    return rows


def killed(command, times):
    """Each time as soon as it has finished another piece."""
    output = Path(command[-1])
    for _ in range(times):
        pieces, process = (
            _pieces_of(output),
            subprocess.Popen([sys.executable, "-m", "alma_lightning", *map(str, command)]),
        )
        while _pieces_of(output) == pieces and process.poll() is None:
            time.sleep(0.05)
        time.sleep(np.random.default_rng(pieces).uniform(0, 0.5))
        assert process.poll() is None and not output.exists()
        process.kill()
        process.wait()
    alma(*command)
    return pd.read_parquet(output)


def _pieces_of(output):
    return len(list(Path(f"{output}.parts").glob("[0-9]*.parquet")))


def agreement(_):
    fitted_on_a_sample(TINY, folder := download(20_000, 36))

    def decided(output, *options):
        alma(*predicting(TINY, folder, folder, output), *options)
        return pd.read_parquet(output)

    whole, parts = decided("whole.parquet"), (decided(f"{part}.parquet", "--part", f"{part}/3") for part in (1, 2, 3))
    others = {
        "two ranks": decided("ranks.parquet", *TWO_RANKS),
        "two workers": decided("workers.parquet", "--workers", 2),
        "three parts": pd.concat(parts, ignore_index=True),
        "killed five times": killed(predicting(TINY, folder, folder, "killed.parquet"), 5),
    }
    return [
        {"run": name, "cases": f"{len(other):,}", "that differ in any column": len(whole.compare(other))}
        for name, other in others.items()
    ]


def generated_reads(species):
    """Three of each species, 1% apart. Species lie 8% from their genus, and genera 15% from one root."""
    random = np.random.default_rng(0)

    def offspring(parents, children, rate):
        reads = parents.repeat(children, 0)
        changed = random.random(reads.shape, np.float32) < rate
        return np.where(changed, random.integers(4, size=reads.shape, dtype=np.uint8), reads)

    genera = offspring(random.integers(4, size=(1, 400), dtype=np.uint8), species // 10, 0.15)
    return offspring(offspring(genera, 10, 0.08), 3, 0.01)


def search(_):
    points, rows = pack(generated_reads(24_000)), torch.arange(72_000)
    index = ReadIndex(points, rows // 3, rows)
    seconds = race(search=lambda: index.nearest_outside(points[::36], rows[::36], index.groups))["search"]
    return [
        {"references": f"{len(rows):,}", "species": "24,000", "ms a read": f"{1000 * seconds / len(rows[::36]):.2f}"}
    ]


if __name__ == "__main__":
    read_and_split(sys.argv[1])
