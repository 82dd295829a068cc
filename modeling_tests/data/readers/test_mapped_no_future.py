"""For every reader that a mapping drives: whatever changes after the cut, the events known by then stay the same."""

import random
import sqlite3
from contextlib import closing
from datetime import timedelta

import pandas as pd
import pytest

from modeling_tests.data.mapped_sources import eicu_stay, write_sepsis_record
from modeling_tests.data.sources import events, prepared, write_csv, write_tables
from transformers_gloc.data.readers import eicu
from transformers_gloc.data.readers.mapping.language import load_mapping
from transformers_gloc.data.readers.mapping.rows import ORIGIN

CUT_HOURS = 20
PATIENTS = range(1, 9)


def draws(future):
    """Each patient's hours, with random numbers that depend on `future` only after the cut."""
    for patient in PATIENTS:
        last = CUT_HOURS + random.Random(f"{patient} {future}").randrange(2, 40)
        for hour in range(1, last):
            yield patient, hour, last, random.Random(f"{patient} {hour} {future if hour > CUT_HOURS else ''}")


def stamp(hours):
    return str(ORIGIN + timedelta(hours=hours))


def as_wide(folder, future):
    rows = [
        {"id": patient, "seen": stamp(hour), "age": rng.randrange(50, 60), "sex": rng.choice("FM")}
        | {"pulse": rng.choice([None, 70, 71.5]), "dx": rng.choice(["I10", "J18.9"]), "shock": rng.randrange(2)}
        for patient, hour, _, rng in draws(future)
    ]
    random.Random(future).shuffle(rows)
    return prepared(folder, write_csv(folder / "t.csv", rows), id_column="id", target="shock", time_column="seen")


def as_database(folder, future):
    stays, labs, bills = {}, [], []
    for patient, hour, last, rng in draws(future):
        stays[patient] = {"id": patient, "visit": patient, "start": stamp(0), "stop": stamp(last), "dead": last % 2}
        stays[patient]["ward"] = f"ward {last}"
        labs.append({"visit": patient, "at": rng.randrange(hour), "back": stamp(hour), "test": "k", "v": rng.random()})
        if hour > CUT_HOURS:
            bills.append({"id": patient, "on": stamp(rng.randrange(CUT_HOURS)), "icd": rng.choice(["I10", "J90"])})
    with closing(sqlite3.connect(folder / "ehr.db")) as database:
        for name, rows in {"stays": list(stays.values()), "labs": labs, "bills": bills}.items():
            pd.DataFrame(rows).to_sql(name, database, index=False)
    (folder / "m.yaml").write_text("""
        id: id
        tables:
          stays: {visit: visit, stay: {start: start, end: stop, died: dead}, columns: all}
          labs: {visit: visit, time: at:hours, known: back, code: test, value: v}
          bills: {time: on, code: icd, system: ICD10, billed: true}
    """)
    return prepared(folder, folder / "ehr.db", mapping=folder / "m.yaml")


def as_eicu(folder, future):
    stays, apache, charted = {}, {}, []
    worst = load_mapping(eicu.MAPPING).tables["apacheApsVar"].columns
    for patient, hour, last, rng in draws(future):
        key = {"patientunitstayid": patient}
        stays[patient] = eicu_stay(patient, 60 * last, rng.choice(["Alive", "Expired"])) | {"apacheadmissiondx": last}
        apache[patient] = key | dict.fromkeys(worst, last)
        times = {"respchartoffset": rng.randrange(60 * hour), "respchartentryoffset": 60 * hour}
        charted.append(key | times | {"respchartvaluelabel": "PEEP", "respchartvalue": rng.randrange(20)})
    tables = {"patient": list(stays.values()), "apacheApsVar": list(apache.values()), "respiratoryCharting": charted}
    return prepared(folder, write_tables(folder / "icu", **tables))


def as_physionet_2019(folder, future):
    hours = {patient: [] for patient in PATIENTS}
    for patient, hour, last, rng in draws(future):
        hours[patient].append({"HR": rng.randrange(60, 120), "SepsisLabel": int(hour > last - 9)})
    for patient, rows in hours.items():
        write_sepsis_record(folder / "training" / f"p{patient:06}.psv", rows)
    return prepared(folder, folder / "training")


@pytest.mark.parametrize("write", [as_wide, as_database, as_eicu, as_physionet_2019])
def test_another_future_leaves_the_past_alone(tmp_path_factory, write):
    cut, before, after = ORIGIN + timedelta(hours=CUT_HOURS), {}, {}
    for future in "ab":
        rows = [row | {"source_row": None} for row in events(write(tmp_path_factory.mktemp(future), future))]
        before[future] = sorted(str(row) for row in rows if (row["time"] or cut) <= cut)
        after[future] = sorted(str(row) for row in rows if (row["time"] or cut) > cut)
    assert before["a"] == before["b"]
    assert len(before["a"]) >= CUT_HOURS * len(PATIENTS)
    assert after["a"] != after["b"]
