"""A million specimens, beside a bare loop. The data is generated, in BIOSCAN-5M's layout, but for the COI reads."""

import shutil
import subprocess
import sys
import time
from contextlib import chdir
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import timm
import torch
import yaml

from alma_lightning import BioscanDataModule
from alma_lightning.cases import Split
from alma_lightning.modalities.kinds.dna import letters_of
from alma_lightning.references.reads import ReadIndex, pack
from benchmarks import bioscan_layout, data, species
from benchmarks.common import ROOT, fit, measured, race, spread, table, without_verdict

TINY, SMALL = ("test_resnet", 32), ("resnet18", 224)  # with random weights, which take as long as any
HELD_OUT = {"validation": 3000, "calibration": 20_000, "test": 20_000}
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


def metadata():
    seconds, peak, rows = measured("-m", "benchmarks.scale", "read_and_split", folder := download(5_150_850, None))
    size = (folder / bioscan_layout.METADATA).stat().st_size
    table(
        "metadata",
        ["rows", "GB", "seconds", "peak GiB"],
        [[rows, f"{size / 1e9:.1f}", f"{seconds:.0f}", f"{peak:.2f}"]],
    )
    shutil.rmtree(folder)


def growth():
    found = []
    for specimens in (100_000, 1_000_000):
        config = job(TINY, folder := download(specimens, 36))
        runs = alma("prepare", *config), alma("fit", *config), alma(*predicting(TINY, folder, folder, "all.parquet"))
        found.append(runs)
        print(specimens, runs, flush=True)
    rows = []
    for command, (small, large) in zip(["prepare", "fit", "predict"], zip(*found, strict=True), strict=True):
        seconds = f"{small[0]:.0f}", f"{large[0]:.0f}", f"{large[0] / small[0]:.1f}"
        rows.append([f"`{command}`", *seconds, f"{small[1]:.2f}", f"{large[1]:.2f}", f"{large[1] / small[1]:.2f}"])
    header = ["", "seconds, 100,000", "a million", "times", "peak GiB, 100,000", "a million", "times"]
    table("growth", header, rows)


def fitted_on_a_sample(backbone, folder):
    alma("fit", *job(backbone, folder, per_order=80, validation=0.15, calibration=0.3, test=0.1))


def rate():
    """Whole processes, on one thread each."""
    rows = []
    for backbone, specimens, height in ((SMALL, 6000, 256), (TINY, 100_000, 36)):
        fitted_on_a_sample(backbone, folder := download(specimens, height))
        bare = measured("-m", "benchmarks.bare_loop", *backbone, folder)[0]
        one = alma(*predicting(backbone, folder, folder, "one.parquet"))[0]
        two = alma(*predicting(backbone, folder, folder, "two.parquet"), *TWO_RANKS)[0]
        assert pd.read_parquet("one.parquet").equals(pd.read_parquet("two.parquet"))
        rates = [f"{specimens / seconds:,.1f}" for seconds in (bare, one, two)]
        rows.append(
            [
                f"{backbone[0]} at {backbone[1]} pixels",
                f"{specimens:,}",
                *rates,
                f"{bare / one:.0%}",
                f"{one / two:.2f}",
            ]
        )
        print(rows[-1], flush=True)
    header = ["backbone", "specimens", "bare loop", "`predict`", "on two ranks", "of the bare loop", "two ranks to one"]
    table("rate", header, rows)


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


def agreement():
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
    rows = [[name, f"{len(other):,}", len(whole.compare(other))] for name, other in others.items()]
    table("agreement", ["run", "cases", "that differ in any column"], rows)


def search(splits=range(3)):
    reads = species.generated(24_000).read
    points, rows = (
        pack(np.frombuffer(b"".join(letters_of(reads)), np.uint8).reshape(len(reads), -1)),
        torch.arange(len(reads)),
    )
    index = ReadIndex(points, rows // 3, rows)
    seconds = race(search=lambda: index.nearest_outside(points[::36], rows[::36], index.groups))["search"]
    found = [
        ["ms a read, among 72,000 generated references of 24,000 species", f"{1000 * seconds / len(rows[::36]):.2f}"]
    ]
    runs = pd.DataFrame(map(_beside_vsearch, splits))
    table("search", ["", "mean"], found + [[name, spread(figures, 2)] for name, figures in runs.items()])


def _beside_vsearch(seed):
    """From the references' letters on, as vsearch starts from its files."""
    with without_verdict():
        cascade, store = fit(data.insects(species.split(seed)[0], **species.SIZES), seed, estimator="NearestReference")
    model, test = cascade.fitted, store.cases.table[(store.cases.split == Split.TEST).numpy()]
    references, found = species.references_of(store.cases), {}

    def ours():
        model.encoders[0](references[["read"]])
        model.predictor.estimators[0]._forget_index()
        found["ALMA"] = species.best_hit(model, test)

    seconds = race(1, ALMA=ours, vsearch=lambda: found.update(vsearch=species.vsearch(references, test)))
    figures = {f"real COI: seconds, {name}": own for name, own in seconds.items()}
    figures["real COI: times as fast"] = seconds["vsearch"] / seconds["ALMA"]
    return figures | {f"real COI: % right, {name}": 100 * (own == test.species).mean() for name, own in found.items()}


if __name__ == "__main__":
    if sys.argv[1:2] == ["read_and_split"]:
        read_and_split(sys.argv[2])
    else:
        with chdir(data.SCRATCH), patch.dict("os.environ", OMP_NUM_THREADS="1", PYTHONPATH=str(ROOT)):
            torch.set_num_threads(1)
            for part in sys.argv[1:] or ["metadata", "search", "agreement", "rate", "growth"]:
                globals()[part]()
