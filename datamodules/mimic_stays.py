"""The joins behind MimicDataModule. Settings reach DuckDB as data, never as SQL."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from alma_lightning.errors import quote, require, some
from alma_lightning.files.sql import database

from .sql import viewing

_ID, _TEXT, _TIME = "BIGINT", "VARCHAR", "TIMESTAMP"
_EVENT = {"subject_id": _ID, "hadm_id": _ID, "charttime": _TIME, "storetime": _TIME}
_CODE = {"icd_code": _TEXT, "icd_version": _ID}
TABLES = {
    "d_icd_diagnoses": _CODE,
    "d_labitems": {"itemid": _ID},
    "diagnoses_icd": {"hadm_id": _ID} | _CODE,
    "patients": {"subject_id": _ID, "gender": _TEXT, "anchor_age": _ID, "anchor_year": _ID},
    "admissions": {"subject_id": _ID, "hadm_id": _ID, "admittime": _TIME, "dischtime": _TIME, "edregtime": _TIME},
    "omr": {"subject_id": _ID, "chartdate": _TIME, "seq_num": _ID, "result_name": _TEXT, "result_value": _TEXT},
    "labevents": _EVENT | {"labevent_id": _ID, "itemid": _ID, "valuenum": "DOUBLE"},
    "microbiologyevents": _EVENT
    | {"microevent_id": _ID, "micro_specimen_id": _ID, "chartdate": _TIME, "storedate": _TIME}
    | dict.fromkeys(["test_name", "org_name", "ab_name", "interpretation", "comments"], _TEXT),
}
# The start of `result_name`, the part of a value such as 120/80, and the range outside which it is a slip.
_VITALS = {
    "weight": ("Weight", 1, 40, 1000),
    "height": ("Height", 1, 36, 96),
    "bmi": ("BMI", 1, 8, 120),
    "systolic": ("Blood Pressure", 1, 40, 300),
    "diastolic": ("Blood Pressure", 2, 10, 200),
}
CHART = ["gender", "age", *_VITALS]


@dataclass
class Diagnosis:
    """A class, by the starts of its ICD codes.

    Args:
        name: The class's name.
        icd9: Codes in quotes, such as "041.7". Each also stands for the codes below it.
        icd10: The same for ICD-10.
    """

    name: str
    icd9: list[Any] = field(default_factory=list)
    icd10: list[Any] = field(default_factory=list)

    def __post_init__(self) -> None:
        codes = [*self.icd9, *self.icd10]
        sound = codes and all(isinstance(code, str) and code.strip(". ") for code in codes)
        require(sound, f"Diagnosis {quote(self.name)} needs codes, each in quotes: YAML reads 0417 as a number.")


@dataclass
class Recipe:
    hours: float | None
    diagnoses: list[Diagnosis]
    laboratory: dict[str, int]
    tests: list[str]
    organisms: list[str]
    antibiotics: list[str]


_LABELS = """
    CREATE TABLE labels AS SELECT hadm_id, min(slot) AS slot
    FROM source JOIN codes ON icd_version = version AND starts_with(trim(icd_code), code) GROUP BY hadm_id
"""
# A stay's window opens in the emergency department, whose tests carry no hadm_id.
_STAYS = """
    CREATE TABLE stays AS
    SELECT row_number() OVER (ORDER BY hadm_id) - 1 AS stay, hadm_id, subject_id, slot AS diagnosis, gender,
           anchor_age + year(admittime) - anchor_year AS age, least(edregtime, admittime) AS arrival, dischtime,
           coalesce(admittime + to_seconds(?::DOUBLE * 3600), dischtime) AS decision
    FROM source JOIN labels USING (hadm_id) JOIN patients USING (subject_id)
"""
# `omr` has dates alone, so a value counts as known once its day is over.
_CHART = """
    SELECT stay, slot, arg_max(value, (chartdate, seq_num, value)) AS value
    FROM (SELECT *, try_cast(split_part(result_value, '/', part) AS DOUBLE) AS value
          FROM source JOIN vitals ON starts_with(result_name, name)) JOIN stays USING (subject_id)
    WHERE value BETWEEN low AND high AND chartdate + INTERVAL 1 DAY <= decision GROUP BY ALL
"""
_LABORATORY = """
    SELECT stay, slot, arg_min(valuenum, epoch_ms(charttime)::HUGEINT * 1000000000000 + labevent_id) AS value
    FROM source JOIN items USING (itemid) JOIN stays USING (subject_id)
    WHERE isfinite(valuenum) AND storetime <= decision
      AND coalesce(source.hadm_id = stays.hadm_id, charttime BETWEEN arrival AND dischtime)
    GROUP BY ALL
"""
# A row with no `org_name` has its result in `comments`, if anywhere: a Gram stain always, and mixed flora mostly.
_FINDINGS = r"""
    SELECT *, replace(upper(coalesce(comments, '')), 'NO POLYMORPHONUCLEAR', 'no white cells') AS said,
        CASE WHEN upper(org_name) LIKE 'CANDIDA%' THEN upper(org_name) || ' YEAST'
             WHEN org_name IS NOT NULL THEN upper(org_name)
             WHEN regexp_matches(said, 'MIXED BACTERIAL (FLORA|TYPES)') THEN 'MIXED BACTERIAL FLORA'
             ELSE nullif(array_to_string(regexp_extract_all(
                 said, 'FIELD\): +((GRAM (POSITIVE|NEGATIVE)|[A-Z ]*YEAST|MULTIPLE ORGANISMS)[A-Z ]*)', 1), ' '), '')
        END AS organism,
        CASE WHEN organism = 'CANCELLED' THEN 'cancelled'
             WHEN organism IS NULL AND regexp_matches(said, 'TEST (CANCELLED|NOT PERFORMED)') THEN 'cancelled'
             WHEN organism IS NOT NULL OR starts_with(said, 'POSITIVE') THEN 'positive'
             WHEN regexp_matches(said, '(^|\. +)(NO |NEGATIVE)|^< ?10,000|COMMENSAL') THEN 'negative'
             ELSE 'unclear' END AS finding
    FROM source
"""
# Of each test, the first specimen with a result; failing that, the first that is still pending.
_CULTURES = f"""
    CREATE TABLE cultures AS
    SELECT stay, upper(trim(test_name)) AS test, microevent_id, micro_specimen_id AS specimen,
           coalesce(charttime, chartdate) AS taken, finding, ab_name, interpretation,
           regexp_replace(replace(organism, '/', ' '), ' NOT .*', '') AS organism,
           coalesce(coalesce(storetime, storedate + INTERVAL 1 DAY) <= decision, false) AS known
    FROM ({_FINDINGS}) AS source JOIN stays USING (subject_id)
    WHERE taken <= decision AND NOT (known AND finding = 'cancelled')
      AND coalesce(source.hadm_id = stays.hadm_id, charttime BETWEEN arrival AND dischtime,
                   chartdate BETWEEN date_trunc('day', arrival) AND dischtime)
    QUALIFY rank() OVER (PARTITION BY stay, test ORDER BY known DESC, taken, specimen) = 1
"""
_MICROBIOLOGY = {
    "tests": (
        ["not ordered", "pending", "unclear", "negative", "positive"],
        """SELECT stay, slot, max(CASE WHEN known THEN 1 + list_position(['unclear', 'negative', 'positive'], finding)
                                       ELSE 1 END) AS value
           FROM cultures JOIN names ON test = name GROUP BY ALL""",
    ),
    "organisms": (
        ["no result", "not found", "found"],
        """SELECT stay, slot, max(CASE WHEN contains(' ' || organism, ' ' || replace(name, '/', ' ')) THEN 2
                                       ELSE 1 END) AS value
           FROM cultures, names WHERE known AND finding != 'unclear' GROUP BY ALL""",
    ),
    "antibiotics": (
        ["not tested", "susceptible", "intermediate", "resistant"],
        """SELECT stay, slot, arg_min(strpos('SIR', interpretation), (taken, microevent_id)) AS value
           FROM cultures JOIN names ON upper(ab_name) = name
           WHERE known AND interpretation IN ('S', 'I', 'R') GROUP BY ALL""",
    ),
}


def build(sources: dict[str, Path], recipe: Recipe, cache: Path) -> pd.DataFrame:
    """One row for each stay that has one of the diagnoses. Each source is read once."""
    with database(cache) as db:

        def run(table: str, query: str, *values: object) -> pd.DataFrame:
            with viewing(db, sources[table], TABLES[table]):
                return db.execute(query, values).df()

        for table in TABLES:  # a missing column shows before the long scans
            run(table, "SELECT 1")
        db.register("codes", _codes(recipe, run("d_icd_diagnoses", "SELECT icd_code, icd_version FROM source")))
        unknown = some(set(recipe.laboratory.values()) - set(run("d_labitems", "SELECT itemid FROM source").itemid))
        require(not unknown, f"{sources['d_labitems']} has no itemid {unknown}. Correct `laboratory`.")
        run("diagnoses_icd", _LABELS)
        run("patients", "CREATE TABLE patients AS SELECT subject_id, gender, anchor_age, anchor_year FROM source")
        run("admissions", _STAYS, recipe.hours)
        stays = db.sql("SELECT hadm_id, subject_id, diagnosis, gender, age FROM stays ORDER BY stay").df()
        require(len(stays), f"No stay in {sources['admissions'].parent} has any of the diagnoses. Check their codes.")
        stays["diagnosis"] = np.array([diagnosis.name for diagnosis in recipe.diagnoses])[stays.diagnosis]

        def spread(long: pd.DataFrame, names: list[str]) -> pd.DataFrame:
            wide = np.full((len(stays), len(names)), np.nan)
            wide[long.stay, long.slot] = long.value
            return pd.DataFrame(wide, columns=names)

        db.register("vitals", _slots(list(_VITALS.values()), ["name", "part", "low", "high"]))
        db.register("items", _slots(list(recipe.laboratory.values()), ["itemid"]).astype("int64"))
        chart = spread(run("omr", _CHART), list(_VITALS))
        laboratory = spread(run("labevents", _LABORATORY), [f"lab {name}" for name in recipe.laboratory])
        # Never empty, so that a stay without results counts as measured, not as awaiting its measurement.
        parts = [stays, chart, laboratory, laboratory.notna().sum(axis=1).rename("lab results known")]
        run("microbiologyevents", _CULTURES)
        for kind, (states, query) in _MICROBIOLOGY.items():
            if names := list(dict.fromkeys(name.strip().upper() for name in getattr(recipe, kind))):
                db.register("names", _slots(names, ["name"]))
                codes = spread(db.sql(query).df(), [f"micro {kind[:-1]} {name.lower()}" for name in names]).fillna(0)
                parts.append(codes.astype(int).apply(pd.array(states, "str").take))
    return pd.concat(parts, axis=1)


def _slots(rows: list[Any], columns: list[str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=columns).reset_index(names="slot")


def _codes(recipe: Recipe, known: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for slot, diagnosis in enumerate(recipe.diagnoses):
        for version, written in ((9, diagnosis.icd9), (10, diagnosis.icd10)):
            for code in (code.replace(".", "").strip().upper() for code in written):
                exists = known.icd_code[known.icd_version == version].str.startswith(code).any()
                lacking = f"d_icd_diagnoses has no ICD-{version} code {quote(code)} ({diagnosis.name})."
                require(exists, f"{lacking} Correct it.")
                rows.append((slot, version, code))
    require(rows, "`diagnoses` is empty. List at least two.")
    return pd.DataFrame(rows, columns=["slot", "version", "code"])
