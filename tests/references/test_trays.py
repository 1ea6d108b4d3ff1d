"""New species, new sites, a coarser rank and a budget for DNA. Generated specimens."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.linear_model import LogisticRegression

from alma_lightning import Cascade, InputError, NearestReference, TableDataModule, load
from alma_lightning.cases import Split
from alma_lightning.inference.priorities import fit_settling
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.labelling.answers import read_answers
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import walk
from tests.references.test_species import DNA, PLACE, RANKS, fill, insects
from tests.support import config, fit, refusal, succeeds

SITE = {"name": "site", "cost": 0, "columns": ["site"]}
LOOK = {"name": "look", "cost": 1, "columns": ["look_*"], "encoding": "standard"}
AS_GIVEN = {"order": None, "guarantee": "cascade", "alpha_new": "auto", "estimator": "NearestReference"}


def catch(species=36, each=12, seed=0, world=0):
    """Each species looks a little like its genus, and lives at two of six sites."""
    table, number = insects(species, each, seed, letters=150), np.arange(species * each) // each
    shapes, random = np.random.default_rng(world), np.random.default_rng([seed, world, 2])
    looks = shapes.normal(size=(99, 8))[number // 3] + 0.7 * shapes.normal(size=(99, 8))[number]
    looks = pd.DataFrame(looks + 0.4 * random.normal(size=looks.shape)).add_prefix("look_")
    return table.join(looks).assign(site=[f"site {own}" for own in (number + random.integers(2, size=len(number))) % 6])


def fitted(table, modalities=(SITE, LOOK, DNA), folder="out", **model):
    data = TableDataModule(table, "species", modalities, id="specimen", ranks=RANKS, calibration="cross", test=0)
    return fit(data, folder, **AS_GIVEN | model)


def are_named(model, cases):
    return model.decide(cases, read_all=False)["rank"] == "species"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catch")
    fitted(catch().query("index % 36 >= 12 or index < 288"), folder=folder)  # the last four genera lack a species
    return folder / "alma.ckpt"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::alma_lightning.AlmaWarning")
def test_over_many_splits_new_species_seldom_get_a_known_name_and_without_alpha_new_they_do():
    shares = []
    for world in range(12):
        table, later = catch(48, 8, world=world), catch(48, 20, seed=1, world=world)
        new = np.random.default_rng(world).choice(table.species.unique(), 12, replace=False)
        model, is_new = fitted(table[~table.species.isin(new)], order="listed"), later.species.isin(new)
        named = are_named(model, later)
        lifted = are_named(model.recalibrate(alpha_new=None), later)
        shares.append([named[is_new].mean(), named[~is_new].mean(), lifted[is_new].mean()])
    (new, known, control), errors = np.mean(shares, 0), np.std(shares, 0, ddof=1) / 12**0.5
    assert new < 0.1 + 2 * errors[0] and known > 0.5 and control > 0.1 + 5 * errors[2]


def test_a_new_species_goes_on_to_dna_and_gets_its_genus(checkpoint):
    model, later = load(checkpoint), catch(seed=1)
    is_new, decided = ~later.species.isin(model.classes), model.decide(later, read_all=False)
    new, known = decided[is_new], decided[~is_new]
    assert (new["rank"] == "species").mean() < 0.2 and (new["rank"] == "genus").mean() > 0.6
    assert (new.label == later.genus[is_new])[new["rank"] == "genus"].all()
    flagged = new[new.reason == "novel"]
    assert flagged.bought.str.contains("barcode").all() and (flagged.promised == "no").all()
    assert (known.label == later.species[~is_new]).mean() > 0.93 and known.bought.str.contains("barcode").mean() < 0.6
    without_reads = model.decide(later.drop(columns="read"))
    assert (without_reads.next_modality[flagged.index] == "barcode").all()
    failed = model.decide(later.assign(read="failed")).loc[flagged.index]
    assert set(failed.reason[failed.decision == "abstain"]) == {"missing"} and (failed["rank"] != "species").all()


@pytest.mark.parametrize("estimator", ["NearestReference", None])
@pytest.mark.slow
def test_a_new_site_or_place_tells_nothing(estimator):
    model = fitted(catch(12, 20), (SITE, PLACE | {"cost": 0}, LOOK, DNA), estimator=estimator, novelty=0.05)
    assert isinstance(model.fitted.predictor.templates()[-1], NearestReference)
    assert isinstance(model.fitted.predictor.templates()[0], NearestReference) == bool(estimator)
    later = catch(12, 10, seed=1).assign(site="elsewhere", lat=-60)
    decided = model.decide(later)
    assert (decided.label == later.species).mean() > 0.9 and (decided.promised == "yes").mean() > 0.9
    pd.testing.assert_frame_equal(
        *(model.beliefs(later, own)[model.fitted.classes] for own in (["look"], ["site", "place", "look"]))
    )


def test_a_barcode_on_hand_withdraws_the_name_of_a_look_alike_and_what_was_never_measured_is_not_novel(checkpoint):
    model, later = load(checkpoint), catch(seed=1)[:240]
    alike = later.assign(read=insects(72, 20, letters=150).read[-240:].to_numpy())  # of other families
    by_look, in_full = (model.decide(alike, read_all=own) for own in (False, True))
    assert (by_look["rank"] == "species").mean() > 0.4 and not (in_full["rank"] == "species").any()
    assert (in_full.reason == "novel").all() and in_full.cost.equals(by_look.cost)
    unseen = model.decide(later.assign(read="failed", **{f"look_{number}": "failed" for number in range(8)}))
    assert set(unseen.reason) == {"missing"} and set(unseen.decision) == {"abstain"} and set(unseen.nearest) == {""}


@pytest.mark.slow
def test_characters_that_are_paid_for_are_no_place_and_the_summary_gives_the_price_or_says_that_nothing_holds():
    table = catch(12, 20).assign(hairs=lambda own: own.genus + " hairs")
    model = fitted(table, (SITE | {"cost": 2}, {"name": "key", "cost": 3, "columns": ["hairs"]}, LOOK, DNA))
    assert model.fitted.predictor.circumstances.tolist() == [True, False, False, False]
    without = model.metrics["new_taxa"]["without"]["mean_cost"]
    assert without == pytest.approx(
        untested_metrics(model.recalibrate(alpha_new=None).fitted).forecast.expected["mean_cost"]
    )
    job = config(table, AS_GIVEN, label="species", ranks=RANKS, modalities=[SITE, PLACE])
    assert "Nothing bounds how often a new taxon" in succeeds("fit", "--config", job).out
    assert "describes the specimen" in refusal("fit", "--config", job, "--model.alpha_new", 0.2)


@pytest.mark.parametrize(
    ("written", "name", "above"),
    [
        ("new: F1; Agonum; muelleri", "Agonum muelleri", {"genus": "Agonum", "family": "F1"}),
        ("new: F1; Bembidion sp.", "", {"genus": "Bembidion", "family": "F1"}),
        ("new: F1; Taxon7", "Taxon7", {"family": "F1"}),
        ("f1 spp", "", {"family": "F1"}),
        ("new: ;", "new: ;", {}),
    ],
)
def test_a_lineage_on_a_sheet(written, name, above):
    cases = TableDataModule(insects(24, 2), "species", [DNA], ranks=RANKS).read_cases()
    assert read_answers(pd.Series([written]), cases)[0][::2] == (name, above)


def test_too_few_taxa_raise_the_default_and_refuse_a_value_that_was_set():
    job = config(catch(6, 30), AS_GIVEN, label="species", ranks=RANKS, modalities=[DNA])
    said = succeeds("fit", "--config", job).out
    assert "at most 14.3% of their specimens" in said and "too few for the usual 10.0%" in said
    again = "calibrate", "--ckpt_path", "out/alma.ckpt", "--output", "b.ckpt"
    assert "needs 9 classes to leave out" in refusal(*again, "--alpha_new", 0.1)
    assert "between 0 and 1" in refusal("fit", "--config", job, "--model.alpha_new", 10)
    assert "new taxa" not in succeeds(*again, "--without", "alpha_new").out
    assert 'They are "species", "genus", "family"' in refusal("fit", "--config", job, "--model.rank", "tribe")
    model = Cascade.load_from_checkpoint("out/alma.ckpt")
    with pytest.raises(InputError, match="calibration rows"):
        model.recalibrate(alpha_new=None, alpha=1e-4)
    assert model.fitted.predictor.recognition


@pytest.mark.slow
def test_a_genus_is_enough():
    table, later = catch(), catch(seed=1)
    job = config(
        table,
        AS_GIVEN | {"rank": "Genus", "alpha_new": None, "alpha": 0.02},
        label="species",
        ranks=RANKS,
        modalities=[SITE, LOOK, DNA],
    )
    succeeds("fit", "--config", job)
    succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", "--output", "species.ckpt", "--without", "rank")
    decided, by_species = (load(each).decide(later, read_all=False) for each in ("out/alma.ckpt", "species.ckpt"))
    assert (decided.label == later.genus).mean() > 0.93 and "species" not in set(decided["rank"])
    assert decided.cost.mean() < by_species.cost.mean()
    assert set(decided.set[decided.decision == "answer"].str.count(r"\|")) == {2}  # the genus's three species
    assert json.loads(Path("out/metrics.json").read_text())["test"]["answered"] > 0.9


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::alma_lightning.AlmaWarning")
def test_over_many_splits_the_guarantee_is_about_the_rank_and_new_genera_seldom_get_a_known_one():
    found = []
    for world in range(12):
        table, later = catch(60, 8, world=world), catch(60, 20, seed=1, world=world)
        for each in (table, later):
            each["look_0"], each["look_1"], each["look_2"], each["look_3"] = 0, 0, 0, 0  # so that genera are mistaken
        model, is_new = fitted(table[table.family != "F4"], (LOOK,), rank="genus"), later.family == "F4"
        named = (model.decide(later[is_new])["rank"] == "genus").mean()
        known, sets = later[~is_new], model.recalibrate(alpha_new=None).decide(later[~is_new])
        covered = [genus + " " in own or "more" in own for genus, own in zip(known.genus, sets.set, strict=True)]
        found.append([named, np.mean(covered), (sets.set.str.partition(" ")[0] == known.genus).mean()])
    (named, covered, control), errors = np.mean(found, 0), np.std(found, 0, ddof=1) / 12**0.5
    assert named < 0.1 + 2 * errors[0] and abs(covered - 0.95) < 0.01 + 2 * errors[1] and control < 0.9


@pytest.mark.slow
def test_a_rank_among_thousands_of_classes():
    table = insects(1020, 2, letters=60)
    model = fitted(table, (DNA,), rank="genus", order="listed", alpha_new=None)
    later = insects(1020, 1, seed=1, letters=60)[::5]
    assert (model.decide(later).label == later.genus).mean() > 0.9


def test_a_budget_buys_the_requests_of_the_highest_priority(checkpoint, monkeypatch):
    model, tray = load(checkpoint), catch(seed=1).drop(columns="read")
    tray.loc[:9, tray.columns.str.startswith("look")] = None  # these ask for something cheaper
    tray.to_csv("tray.csv", index=False)
    asked = model.decide(tray)
    assert (asked.priority.notna() == (asked.decision == "acquire")).all()
    monkeypatch.setattr("alma_lightning.inference.deciding._CHUNK_NUMBERS", 1)
    given = "predict", "--ckpt_path", checkpoint, "--input", "tray.csv", "--output", "plate.csv", "--budget"
    said, plate = succeeds(*given, 849).out, pd.read_csv("plate.csv")
    best = asked.priority[10:].nlargest(20).index
    assert set(plate.index[plate.decision == "acquire"]) == {*range(10), *best} and "That is 810.00 in all" in said
    waiting = plate[plate.decision == "wait"]
    assert len(waiting) == (asked.decision == "acquire").sum() - 30 > 0 and (waiting.promised == "no").all()
    assert (
        f"{len(waiting)} more wait" in said
        and plate.decision.tolist() == model.decide(tray, budget=849).decision.tolist()
    )
    assert "of 0 or more" in refusal(*given, -1) and "which cases" in refusal(*given, 40, "--format", "qiime2")


def test_the_chance_of_settling_is_that_of_a_logistic_regression(checkpoint, monkeypatch):
    monkeypatch.setattr("alma_lightning.inference.priorities._PULL_TO_USUAL", 1e-6)
    model = Cascade.load_from_checkpoint(checkpoint).fitted
    own, rows = model.calibrated, HeldOutCohorts.of(model, None).tuning
    routes = walk(rows, own.policy, own.guarantee)
    routes.stage[:2], routes.stage[2:] = torch.tensor([[0], [1]]), -1
    before = routes.beliefs.probabilities[0].amax(1).logit(1e-4)
    settles = torch.rand(len(rows), generator=torch.Generator().manual_seed(0)) < (0.4 * before - 1).sigmoid()
    routes.stops = lambda _: torch.stack([settles & False, settles, *[settles & False] * (len(routes.stage) - 2)])
    peer = LogisticRegression(C=1e9, tol=1e-8).fit(before[:, None], settles)
    assert fit_settling(routes, own.thresholds)[1].tolist() == pytest.approx([*peer.intercept_, *peer.coef_[0]], 1e-3)


@pytest.mark.parametrize(
    ("column", "size", "is_group"), [("tray", 8, True), ("Trap no", 8, True), ("plate", 96, False)]
)
def test_init_takes_a_tray_for_the_group_and_never_for_a_test(column, size, is_group):
    table = insects(24, 12).sample(frac=1, random_state=0).assign(**{column: np.arange(288) // size})
    table.to_csv("catch.csv", index=False)
    succeeds("init", "catch.csv", "--label", "species")
    source = yaml.safe_load(Path("catch.yaml").read_text())["data"]["init_args"]
    assert (source.get("group") == column) == is_group and column not in str(source["modalities"])


def test_sheets_take_coarser_taxa_and_lineages_and_no_barcode_is_asked_twice():
    known = insects(12, 20, letters=150)
    unknown = insects(18, 2, seed=1, letters=150)
    copies = pd.concat([unknown, known[::8]]).assign(specimen=lambda own: "copy of " + own.specimen)
    pool = pd.concat([unknown, copies]).assign(species=None, genus=None, family=None)
    rounds, model = {"rounds": 1, "labels_per_round": 80, "label_cost": 2}, {"estimator": None, "novelty": 0.05}
    job = config(pd.concat([known, pool]), model, rounds, label="species", ranks=RANKS, modalities=[DNA])
    succeeds("fit", "--config", job)
    sheet = pd.read_excel("out/labels/round-001.xlsx")
    reads = pool.set_index("specimen").read[sheet.id]
    assert set(reads) == set(unknown.read) - set(known.read) and reads.is_unique
    written = unknown.set_index("specimen").species.replace(
        {"G0 s0": "g0", "G1 s3": "G1 sp.", "G2 s6": "F0", "G4 s12": "new: Agonum gratiosum"}
        | {
            "G4 s13": "New: F1; Agonum; Agonum muelleri",
            "G4 s14": "new: Agonum sp.",
            "G5 s15": "new: F1; Bembidion lampros",
        }
        | {"G5 s16": "can't tell", "G5 s17": "G7"}
    )
    fill("out/labels/round-001.xlsx", written)
    assert '"G7" is not a class' in refusal("fit", "--config", job)
    fill("out/labels/round-001.xlsx", written.replace("G7", "skip"))
    said = succeeds("fit", "--config", job).out
    assert f"at hand and {len(sheet)} bought for {2 * len(sheet)}.00 in 1 round." in said
    cascade = Cascade.load_from_checkpoint("out/alma.ckpt")
    lineages = {*map(tuple, cascade.fitted.taxonomy.as_cells().to_numpy())}
    assert {("Agonum gratiosum", "Agonum", "F1"), ("Agonum muelleri", "Agonum", "F1")} < lineages
    assert {("Bembidion lampros", "Bembidion", "F1"), ("", "Agonum", "F1"), ("", "G0", "F0")} < lineages
    decided = cascade.decide(unknown).set_index(unknown.species).label
    assert set(decided["G4 s12"]) == {"Agonum gratiosum"} and set(decided["G4 s14"]) == {"Agonum"}
    assert (cascade.record.split["split"][len(known) :] == Split.TRAIN).all()


def test_under_a_rank_a_species_is_found_when_its_genus_is_named():
    data = TableDataModule(insects(30, 12, letters=60), "species", [DNA], ranks=["genus", "family"])
    metrics = fit(data, estimator=None, rank="genus").results
    assert metrics.test.wrong == 0 and metrics.test.answered > 0.9
    answered = [totals.diagnostics for totals in metrics.classes if totals.rows and totals.answered]
    assert {(shares["sensitivity"], shares["ppv"]) for shares in answered} == {(1, 1)}
