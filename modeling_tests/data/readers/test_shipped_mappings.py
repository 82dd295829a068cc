"""eICU and PhysioNet 2019, as they are downloaded."""

import tarfile
from datetime import timedelta

import pandas as pd
import pyarrow.dataset
import pytest

from modeling_tests.data.mapped_sources import eicu_stay, write_sepsis_record
from modeling_tests.data.sources import descriptions, events, labels, open_data, prepared, write_tables
from transformers_gloc.data.readers.mapping.rows import ORIGIN
from transformers_gloc.errors import InputError


def minutes(dataset, code):
    return [((row["time"] - ORIGIN) / timedelta(minutes=1), row["numeric_value"]) for row in events(dataset, code)]


def test_the_three_tables_that_the_eicu_demo_lacks(tmp_path):
    """Their columns are those of eICU's documentation."""
    stay = {"patientUnitStayID": 1}
    lab = {"labResultOffset": 10, "labName": "sodium", "labResult": 131, "labResultText": "131"}
    lab |= {"labMeasureNameSystem": "mmol/L", "labResultRevisedOffset": 70}
    chart = {"nursingChartOffset": 5, "nursingChartEntryOffset": 30, "nursingChartCellTypeValLabel": "Heart Rate"}
    chart |= {"nursingChartCellTypeValName": "Heart Rate"}
    vitals = "temperature saO2 respiration cvp etCo2 systemicSystolic systemicDiastolic systemicMean paMean ICP"
    monitor = dict.fromkeys(vitals.split())
    source = write_tables(
        tmp_path / "icu",
        patient=[eicu_stay(1, age="> 89"), eicu_stay(2, status="Expired"), eicu_stay(3, status="")],
        lab=[stay | lab],
        nurseCharting=[stay | chart | {"nursingChartValue": value} for value in (88, "(3)")],
        vitalPeriodic=[stay | monitor | {"observationOffset": n, "heartRate": 100 + n} for n in range(0, 125, 5)],
    )
    dataset = prepared(tmp_path, source)
    assert (dataset.source_format, dataset.terms) == ("eicu", "credentialed")
    assert minutes(dataset, "LAB//sodium") == [(70, 131)]
    assert minutes(dataset, "NURSECHARTING//Heart Rate//Heart Rate")[0] == (30, 88)
    assert descriptions(dataset)["NURSECHARTING//Heart Rate//Heart Rate"] == "Heart Rate"
    assert minutes(dataset, "Monitored heart rate") == [(0, 100), (60, 160), (120, 220)]
    assert (ORIGIN - events(dataset, "MEDS_BIRTH")[0]["time"]).days // 365.25 == 90
    assert labels(dataset, "mortality") == {1: [False], 2: [True]}
    assert "readmission" not in dataset.tasks


def test_eicu_names_read_well(tmp_path):
    def order(stay, code, name):
        times = {"drugStartOffset": 5, "drugOrderOffset": 1, "drugStopOffset": 90, "drugOrderCancelled": "No"}
        return {"patientUnitStayID": stay, "drugHiclSeqno": code, "drugName": name} | times

    def at_home(stay, code, name):
        return order(stay, code, name) | {"drugOffset": 0, "drugEnteredOffset": 9}

    stays, exam = range(1, 7), {"patientUnitStayID": 1, "physicalExamOffset": 3, "physicalExamText": "120"}
    paths = ["Vitals/BP (systolic)/BP (systolic) Current", "Heart/Valve/s/p MVR", "Heart/Infarct/multiple/multiple"]
    source = write_tables(
        tmp_path / "icu",
        patient=[eicu_stay(stay) for stay in stays],
        medication=[order(stay, 37328, f"TICAGRELOR {stay}0 MG") for stay in stays]
        + [order(1, None, "5 ML CUP: Ticagrelor 90 MG") | {"drugStartOffset": 20}]
        + [order(stay, code, None) for stay in stays for code in (189, 190)],
        admissionDrug=[at_home(stay, 189, "DIGOXIN") for stay in stays] + [at_home(1, 190, "ONE PATIENT'S WORDS")],
        physicalExam=[exam | {"physicalExamPath": path} for path in paths],
    )
    dataset = prepared(tmp_path, source)
    names = descriptions(dataset)
    assert {code: name for code, name in names.items() if code.startswith("MEDICATION")} == {
        "MEDICATION//37328": "TICAGRELOR",
        "MEDICATION//189": "DIGOXIN",
        "MEDICATION//190": "Unnamed medication 190",
    }
    assert len(events(dataset, "MEDICATION//37328")) == 7
    assert names["ADMISSIONDRUG//DIGOXIN"] == "DIGOXIN, taken at home"
    examined = {name for code, name in names.items() if code.startswith("PHYSICALEXAM")}
    assert examined == {"BP (systolic) Current", "Valve, s/p MVR", "Infarct, multiple"}


def test_the_eicu_demo_matches_a_count_made_apart(tmp_path):
    dataset, stays = prepared(tmp_path, open_data("eicu-demo")), pd.read_csv(open_data("eicu-demo") / "patient.csv.gz")
    assert dataset.terms == "open"
    stays = stays.set_index("patientunitstayid").sort_index()
    cohort = stays[(stays["hospitaldischargeoffset"] >= 48 * 60) & ~(pd.to_numeric(stays["age"], errors="coerce") < 18)]
    expected = {
        "mortality": cohort["hospitaldischargestatus"].dropna() == "Expired",
        "long_stay": cohort["hospitaldischargeoffset"] >= 7 * 24 * 60,
    }
    for task, answers in expected.items():
        assert labels(dataset, task) == {stay: [answer] for stay, answer in answers.items()}
    splits = dataset.splits().to_pandas().join(stays["uniquepid"], on="subject_id").groupby("uniquepid")["split"]
    assert (len(splits), splits.nunique().max()) == (1841, 1)
    rows = pyarrow.dataset.dataset(dataset.event_files).to_table(["source_table", "time"]).to_pandas()
    apache = rows[rows["source_table"].str.startswith("apache")]
    assert set(apache["source_table"]) == {"apacheApsVar"}
    assert set(apache["time"]) == {ORIGIN + timedelta(hours=24)}


def test_physionet_2019_has_a_case_for_every_hour(tmp_path):
    source = tmp_path / "challenge"
    write_sepsis_record(source / "training_setA" / "p000017.psv", [{}, {"HR": 90}, {"HR": 120, "SepsisLabel": 1}])
    write_sepsis_record(tmp_path / "training_setB" / "p100002.psv", [{"Lactate": 2.5}])
    for folder in (source / "training_setA", tmp_path / "training_setB"):
        with tarfile.open(source / f"{folder.name}.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
    dataset = prepared(tmp_path, source)
    assert (list(dataset.tasks), dataset.terms) == (["sepsis"], "unknown")
    assert labels(dataset, "sepsis") == {17: [False, False, True], 100002: [False]}
    assert minutes(dataset, "PHYSIONET//HR") == [(120, 90), (180, 120)]
    assert not events(dataset, "HOSPITAL_DISCHARGE")
    assert labels(prepared(tmp_path, source / "training_setA.tar.gz"), "sepsis").keys() == {17}
    (source / "p000003.psv").write_text("HR|ICULOS\n80|1\n")
    with pytest.raises(InputError, match="does not have the columns of the other files"):
        prepared(tmp_path, source)
