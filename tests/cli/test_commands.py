import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from alma_lightning import load
from alma_lightning.cases import Split
from tests.support import MODALITIES, ROOT, config, refusal, specimens, succeeds

TABLE = specimens()


def with_cell(column, row, value):
    table = TABLE.astype({column: object})
    table.loc[row, column] = value
    return {"table": table}


def with_modality(**changes):
    return {"modalities": [MODALITIES[0] | changes, *MODALITIES[1:]]}


BAD = {
    'There is no file specimen.csv. Did you mean "specimens.csv"?': {"path": "specimen.csv"},
    'no column "lenght" (modality "look"). Did you mean "length"?': with_modality(columns=["lenght"]),
    'rows 2 and 7 share the id "00000"': with_cell("specimen", 5, "00000"),
    'row 9 (case "00007"), column "weight": "heavy" is not a number': with_cell("weight", 7, "heavy"),
    'row 9 (case "00007"), column "weight": "inf" is not finite': with_cell("weight", 7, np.inf),
    'only the class "bee"': {"table": TABLE.assign(kind="bee")},
    "needs at least 19 calibration rows and has 10": {"calibration": 10},
    'Modality "look" costs -1': with_modality(cost=-1),
    'The label "kind" is a column of modality "look"': with_modality(columns=["kind"]),
    "alpha must lie between 0 and 1": {"model": {"alpha": 5}},
    "In the setting data.modalities.cost: Expected a float. Got value: cheap.": with_modality(cost="cheap"),
    "Option 'lable' is not accepted": {"lable": "kind"},
    "alpa": {"model": {"alpa": 0.1}},
    "classwize": {"model": {"guarantee": "classwize"}},
    "2 estimators for 3 modalities": {"model": {"estimator": ["DUQ", "DUQ"]}},
    "max_cost must cover the first": {"model": {"max_cost": 0.5}},
    "nearly one for each row": {"table": specimens(1500).assign(kind=range(1500))},
    "needs at least 19 calibration groups and has 2": {"table": TABLE.assign(tray=TABLE.index // 50), "group": "tray"},
    'no column "knid" (the label). Did you mean "kind"? Also: ': {"label": "knid"} | with_modality(columns=["lenght"]),
    'There is no charset "ansi-ish"': {"charset": "ansi-ish"},
    "a header and no rows": {"table": TABLE.head(0)},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_one_line_and_leaves_no_output(message):
    assert message in refusal("fit", "--config", config(**BAD[message]))
    assert not list(Path().glob("out/[!.]*"))


def spell(table, form):
    text = table.to_csv(index=False)
    header, body = text.split("\n", 1)
    if form in ("xlsx", "parquet"):
        getattr(table, "to_excel" if form == "xlsx" else "to_parquet")(f"saved.{form}", index=False)
        return f"saved.{form}"
    content = {
        "semicolons": table.to_csv(index=False, sep=";", decimal=","),
        "tabs": table.to_csv(index=False, sep="\t"),
        "windows": "\ufeff" + text.replace("\n", "\r\n"),
        "title": f"Field trip, 2026\n\n{header}\n,,,,,,\n\n{body}\n\n",
        "columns": table.iloc[:, ::-1].assign(notes="a, b").rename(columns=str.upper).to_csv(index=False),
        "gzip": text,
    }[form].encode()
    path = Path("saved.csv.gz" if form == "gzip" else "saved.csv")
    path.write_bytes(gzip.compress(content) if form == "gzip" else content)
    return path


@pytest.mark.parametrize("form", ["semicolons", "tabs", "windows", "title", "columns", "gzip", "xlsx", "parquet"])
def test_files_as_people_save_them_give_the_clean_files_decisions(form, run, model):
    succeeds("fit", "--config", config(path=str(spell(TABLE, form))))
    new = specimens(40, 1)
    succeeds("predict", "--ckpt_path", "out/alma.ckpt", "--input", spell(new, form), "--output", "decisions.csv")
    assert Path("decisions.csv").read_text() == model.decide(new).to_csv(index=False)


def test_predict_says_what_to_measure_and_keeps_text_as_text(run):
    new = specimens(50, 1)[["specimen", "length", "colour"]].assign(specimen=["007", "=cmd()", *map(str, range(48))])
    new.to_csv("new.csv", index=False)
    command = ["predict", "--ckpt_path", run / "alma.ckpt", "--input", "new.csv", "--output"]
    out = succeeds(*command, "d.csv").out
    decided = pd.read_csv("d.csv", dtype=str, keep_default_na=False)
    assert decided.id[:2].tolist() == ["007", "'=cmd()"]
    assert f"That is {decided.next_modality.map({'scale': 3, 'lab': 10}).sum():.2f} in all" in out
    succeeds(*command, "d.xlsx")
    assert pd.read_excel("d.xlsx", dtype=str).id[:2].tolist() == ["007", "=cmd()"]
    assert "would destroy" in refusal(*command, "new.csv")
    new.drop(columns="colour").to_csv("new.csv", index=False)
    assert 'no column "colour"' in refusal(*command, "other.csv") and not Path("other.csv").exists()


def test_calibrate_writes_a_new_checkpoint(run, model):
    out = succeeds(
        "calibrate", "--ckpt_path", run / "alma.ckpt", "--alpha", 0.2, "--costs.lab", 4, "--output", "new.ckpt"
    ).out
    assert "80%" in out
    new = specimens(50, 1)
    assert (
        type(model)
        .load_from_checkpoint("new.ckpt")
        .decide(new)
        .equals(model.recalibrate({"lab": 4}, alpha=0.2).decide(new))
    )


def test_rare_classes_wild_values_and_free_text_only_warn():
    table = TABLE.assign(notes=[f"seen on day {n}" for n in range(400)])
    table.loc[:2, "kind"], table.loc[10:12, "gene_a"] = "wasp", 1e12
    result = succeeds("fit", "--config", config(table, **with_modality(columns=["length", "notes"])))
    assert 'fewer than 10 rows will seldom be recognised: "wasp"' in result.err and "free text" in result.err
    assert json.loads(Path("out/metrics.json").read_text())["stages"][-1]["accuracy"] > 0.85


def test_columns_and_classes_that_yaml_reads_as_numbers():
    table = TABLE.rename(columns={"length": "2020"})
    succeeds("fit", "--config", config(table, **with_modality(name=1, columns=[2020])))


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_every_bundled_config_parses(path):
    if path.parent.name == "studies":
        assert (
            len(yaml.safe_load(succeeds("study", "--config", path.stem, "--print_config").out)["study"]["methods"]) == 8
        )
    elif path.stem != "mimic-variables":
        assert (
            "guarantee"
            in succeeds(
                "fit",
                "--config",
                "wine" if path.stem == "duq-paper" else path.stem,
                "--config",
                path.stem,
                "--print_config",
            ).out
        )


@pytest.mark.slow
def test_help_imports_no_torch_and_a_table_job_no_timm():
    script = """
import sys
from alma_lightning.cli import main
assert "torch" not in sys.modules
sys.argv = ["alma", "fit", "--config", "wine"]
main()
assert not {"timm", "webdataset", "duckdb", "laplace"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "Guarantee" in done.stdout


@pytest.mark.parametrize(
    "option", ["--trainer.precision=64", "--seed_everything=-1", "--data.test=.inf", "--trainer.devices=-3"]
)
def test_a_setting_out_of_range_is_named(option):
    assert option.split("=")[0].strip("-").split(".")[-1] in refusal("fit", "--config", config(), option)


def test_merged_spellings_are_pointed_out():
    table = TABLE.assign(kind=TABLE.kind.mask(TABLE.index < 3, "Bee"))
    assert '"Bee" are read as "bee"' in succeeds("fit", "--config", config(table)).err


def test_calibrate_forecasts_with_the_certified_thresholds():
    """With an estimator for each stage, the validation rows alone make the forecast."""
    succeeds("fit", "--config", config(specimens(3000), {"economise": False}, validation=900, calibration=500))
    terms = ["--guarantee", "answers", "--alpha", 0.02]
    out = succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", *terms, "--output", "new.ckpt").out
    split = torch.load("new.rows")["record"]["split"]["split"]
    decided = load("new.ckpt").decide(specimens(3000)[split.numpy() == Split.VALIDATION], read_all=False)
    assert f"about {(decided.decision == 'answer').mean():.0%} are answered, at {decided.cost.mean():.2f} a case" in out


def test_rows_added_to_a_table_without_ids_do_not_put_training_rows_in_the_test():
    succeeds("fit", "--config", config(id=None))
    pd.concat([TABLE, specimens(5, 1)]).to_csv("specimens.csv", index=False)
    assert "of 65 test cases" in succeeds("test", "--config", "job.yaml", "--ckpt_path", "out/alma.ckpt").out


def test_a_study_refuses_to_calibrate_out_of_fold():
    job = yaml.safe_load(Path(config(calibration="cross")).read_text())
    grid = {"sizes": [50], "repeats": 1, "methods": [{"name": "forest", "estimator": "RandomForest"}]}
    Path("study.yaml").write_text(yaml.safe_dump({"data": job["data"], "study": grid}))
    assert "Give `calibration` a share" in refusal("study", "--config", "study.yaml")


@pytest.mark.parametrize("lifting", [["--max_cost", "inf"], ["--max_cost", ".inf"], ["--without", "max_cost"]])
def test_a_cap_that_is_lifted_is_none(run, lifting):
    succeeds("calibrate", "--ckpt_path", run / "alma.ckpt", "--max_cost", 1000, "--output", "capped.ckpt")
    assert load("capped.ckpt").terms.max_cost == 1000
    succeeds("calibrate", "--ckpt_path", "capped.ckpt", *lifting, "--output", "lifted.ckpt")
    assert load("lifted.ckpt").terms.max_cost is None


def test_a_lack_of_memory_gets_one_line(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("alma_lightning.training.features.FeatureStore.__init__", exhausted)
    assert "Memory ran out" in refusal("fit", "--config", config())
