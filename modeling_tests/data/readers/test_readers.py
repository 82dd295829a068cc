"""MIMIC-IV, MEDS, EHRSHOT and PhysioNet 2012, each on a small source in its published layout."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modeling_tests.data.sources import at, descriptions, events, labels, prepared, spans, times, write_files
from transformers_gloc.errors import InputError

MIMIC = {
    "hosp/patients.csv": "subject_id,gender,anchor_age,anchor_year,dod\n1,F,60,2150,2150-01-05\n2,M,40,2150,2150-03-01",
    "hosp/admissions.csv": """subject_id,hadm_id,admittime,dischtime,deathtime,admission_type,hospital_expire_flag
        1,11,2150-01-01 10:00:00,2150-01-05 10:00:00,2150-01-05 14:00:00,URGENT,1
        2,22,2150-01-01 10:00:00,2150-01-05 10:00:00,,URGENT,0""",
    "hosp/diagnoses_icd.csv": "subject_id,hadm_id,seq_num,icd_code,icd_version\n1,11,1,E8809,9\n1,11,2,E8809,10",
    "hosp/procedures_icd.csv": "subject_id,hadm_id,chartdate,icd_code,icd_version\n1,11,2150-01-01,0039,9",
    "hosp/d_labitems.csv": "itemid,label,fluid,category\n5,Sodium,Urine,Chemistry",
    "hosp/labevents.csv": """subject_id,hadm_id,itemid,charttime,storetime,value,valuenum,valueuom
        1,,5,2150-01-02 09:00:00,2150-01-02 11:00:00,___,20,mEq/L""",
    "hosp/microbiologyevents.csv": """subject_id,chartdate,charttime,storedate,storetime,spec_type_desc,test_name,org_name,ab_name,interpretation
        1,2150-01-01,2150-01-01 11:00:00,2150-01-04,,BLOOD,CULTURE,E. COLI,AMPICILLIN,R""",  # noqa: E501
    "icu/d_items.csv": "itemid,label,category\n7,Heart Rate,Routine Vital Signs\n8,Alarm,Alarms\n9,Propofol,Drugs",
    "icu/icustays.csv": """subject_id,hadm_id,first_careunit,intime,outtime,los
        1,11,MICU,2150-01-01 12:00:00,2150-01-04 12:00:00,3""",
    "icu/inputevents.csv": """subject_id,itemid,starttime,endtime,storetime,amount,amountuom,rate,rateuom
        1,9,2150-01-01 13:00:00,2150-01-03 13:00:00,2150-01-01 13:05:00,480,mg,10,mg/hour""",
    "icu/chartevents.csv": "subject_id,itemid,charttime,storetime,value,valuenum\n"
    + "".join(
        f"1,{item},2150-01-01 {hour}:00:00,2150-01-01 {hour}:20:00,{hour},{hour}\n"
        for item in (7, 8)
        for hour in range(12, 24)
    ),
    "note/discharge.csv": """note_id,subject_id,hadm_id,note_type,note_seq,charttime,storetime,text
        1-DS-1,1,11,DS,1,2150-01-05 00:00:00,2150-01-07 10:00:00,"Name: ___
        Brief Hospital Course:
        Shock, treated.
        TRANSITIONAL ISSUES:
        None.
        Discharge Medications:
        None"
    """,
}


def test_mimic(tmp_path):
    dataset = prepared(tmp_path, write_files(tmp_path / "mimic", MIMIC))
    known = times(dataset)
    assert dataset.source_format == "mimic-iv"
    assert labels(dataset, "mortality") == {1: [True], 2: [False]}
    assert {known[code] for code in ("ICD9CM/E880.9", "ICD10CM/E88.09", "ICD9Proc/00.39")} == {"2150-01-05 10:00:00"}
    assert known["LAB//5"] == "2150-01-02 11:00:00"
    assert known["MICROBIOLOGY//BLOOD//CULTURE"] == known["SUSCEPTIBILITY//AMPICILLIN"] == "2150-01-04 23:59:59"
    assert known["ICU_DISCHARGE"] == "2150-01-04 12:00:00"
    assert (known["INFUSION_START//9"], known["INFUSION_END//9"]) == ("2150-01-01 13:00:00", "2150-01-03 13:00:00")
    assert (events(dataset, "LAB//5")[0]["text_value"], descriptions(dataset)["LAB//5"]) == (None, "Sodium in urine")
    assert dataset.stays()["hospital_course"].to_pylist() == ["Shock, treated.\nTRANSITIONAL ISSUES:\nNone.", None]
    assert [found["numeric_value"] for found in events(dataset, "LAB//7")] == [12, 16, 20]
    assert dataset.audit["tables"]["chartevents"]["dropped"] == {
        "charted again within 4 hours": 9,
        "charted outside the categories read": 12,
    }
    assert prepared(tmp_path, tmp_path / "mimic", chart_hours=0).audit["tables"]["chartevents"]["kept"] == 24


def write_parquet(path, names, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist([dict(zip(names.split(), row, strict=True)) for row in rows]), path)


def test_meds_with_admission_events(tmp_path):
    source, start, end = tmp_path / "meds", at("2020-01-01 10:00"), at("2020-01-05 10:00")
    for subject, split, left in ((1, "train", "DIED"), (2, "held_out", "HOME")):
        write_parquet(
            source / "data" / split / "0.parquet",
            "subject_id time code numeric_value",
            (subject, None, "GENDER//M", None),
            (subject, start, "HOSPITAL_ADMISSION//URGENT//ER", None),
            (subject, at("2020-01-01"), "PROCEDURE//ICD//9//3961", None),
            (subject, start, "LAB//50983//mEq/L", 140.0),
            (subject, end, f"HOSPITAL_DISCHARGE//{left}", None),
            (subject, at("2020-03-01"), "MEDS_DEATH", None),
        )
    write_parquet(source / "metadata" / "codes.parquet", "code description", ("LAB//50983//UNK", "Sodium"))
    shipped = [(1, end, True), (2, end, False)]
    write_parquet(source / "labels" / "sepsis" / "0.parquet", "subject_id prediction_time boolean_value", *shipped)
    dataset = prepared(tmp_path, source)
    assert labels(dataset, "mortality") == labels(dataset, "sepsis") == {1: [True], 2: [False]}
    assert dataset.labels("sepsis", "held_out")["subject_id"].to_pylist() == [2]
    assert times(dataset)["ICD9Proc/39.61"] == str(end)
    assert events(dataset, "LAB//50983//mEq/L")[0]["unit"] == "mEq/L"
    assert descriptions(dataset)["LAB//50983//mEq/L"] == "Sodium"
    assert descriptions(dataset)["ADMISSION//URGENT//ER"] == "Admission: URGENT, ER"

    write_parquet(source / "metadata" / "subject_splits.parquet", "subject_id split", (2, "train"))
    with pytest.raises(InputError, match="patient 2 in two splits: held_out and train"):
        prepared(tmp_path, source)


def test_meds_with_visits_that_end(tmp_path):
    start, end = at("2020-01-01 10:00"), at("2020-01-09 10:00")
    write_parquet(
        tmp_path / "meds" / "data" / "0.parquet",
        "patient_id time code end visit_id table",
        (1, at("1950-01-01"), "Gender/F", None, None, "person"),
        (1, start, "Visit/IP", end, 5, "visit"),
        (1, start, "SNOMED/91302008", None, 5, "condition"),
        (1, start, "RxNorm/1", end, 5, "drug_exposure"),
        (1, start, "LOINC/1", None, 5, "note"),
    )
    dataset = prepared(tmp_path, tmp_path / "meds")
    assert spans(dataset, 1) == [(str(start), str(end))]
    assert (times(dataset)["SNOMED/91302008"], times(dataset)["GENDER//F"]) == (str(end), "None")
    assert events(dataset, "RxNorm/1")[0]["end"] == end
    assert dataset.audit["rows"]["dropped"] == {"a note": 1}


def test_ehrshot(tmp_path):
    header = "patient_id,prediction_time,value,label_type\n"
    files = {
        "data/ehrshot.csv": """,patient_id,start,end,code,value,unit,visit_id,omop_table
            0,1,1950-01-01 00:00:00,,SNOMED/3950001,,,,person
            1,1,2020-01-01 10:00:00,2020-01-09 10:00:00,Visit/IP,,,5.0,visit_occurrence
            2,1,2020-01-01 11:00:00,,LOINC/2951-2,131,mmol/L,5.0,measurement
            3,1,2020-01-01 12:00:00,,LOINC/5778-6,Yellow,,5.0,measurement
            4,2,2020-01-01 10:00:00,2020-01-04 10:00:00,Visit/IP,,,6.0,visit_occurrence""",
        "splits/person_id_map.csv": "split,omop_person_id\nval,1\ntest,2",
        "benchmark/guo_los/labeled_patients.csv": header
        + "1,2020-01-01T23:59:00,True,boolean\n2,2020-01-01T23:59:00,False,boolean",
        "benchmark/lab_anemia/labeled_patients.csv": header
        + "1,2020-01-02T10:00:00,2,categorical\n2,2020-01-02T10:00:00,0,categorical",
        "benchmark/chexpert/labeled_patients.csv": header + "1,2020-01-02T10:00:00,8192,categorical",
    }
    dataset = prepared(tmp_path, write_files(tmp_path / "ehrshot", files))
    assert labels(dataset, "guo_los") == labels(dataset, "lab_anemia") == {1: [True], 2: [False]}
    assert dataset.audit["tasks"]["chexpert"] == {"skipped": "its labels are not yes or no"}
    assert dataset.splits()["split"].to_pylist() == ["tuning", "held_out"]
    results = [(found["numeric_value"], found["text_value"]) for found in events(dataset) if "LOINC" in found["code"]]
    assert results == [(131, None), (None, "Yellow")]
    assert times(dataset)["MEDS_BIRTH"] == "1950-01-01 00:00:00"


def test_physionet(tmp_path):
    record = """Time,Parameter,Value
        00:00,RecordID,{}
        00:00,Age,54
        00:00,Gender,1
        00:00,Height,-1
        00:00,ICUType,3
        01:30,Na,1.4e2
        02:00,,7
        48:00,MechVent,1"""
    outcomes = "RecordID,SAPS-I,SOFA,Length_of_stay,Survival,In-hospital_death\n"
    files = {f"set-{part}/{number}.txt": record.format(number) for number, part in enumerate("aab", 1)}
    files |= {"Outcomes-a.txt": outcomes + "1,6,1,7,-1,0\n2,6,1,-1,3,1", "Outcomes-b.txt": outcomes + "3,6,1,6,-1,0"}
    dataset = prepared(tmp_path, write_files(tmp_path / "challenge", files))
    assert labels(dataset, "mortality") == {1: [False], 2: [True], 3: [False]}
    assert labels(dataset, "long_stay") == {1: [True], 3: [False]}
    assert dataset.labels("mortality", "held_out").to_pylist()[0]["prediction_time"] == events(dataset)[-1]["time"]
    assert len(dataset.prediction_points(dataset.tasks["mortality"])) == 3
    found = [(descriptions(dataset)[e["code"]], e["numeric_value"]) for e in events(dataset) if e["subject_id"] == 3]
    valueless = ["Male", "Birth", "Hospital admission", "Medical ICU"]
    assert found == [*((name, None) for name in valueless), ("Serum sodium", 140), ("Mechanical ventilation", None)]
    assert dataset.audit["rows"]["dropped"] == {"no code": 3, "unknown, written as -1": 3}


def test_a_plain_table(tmp_path):
    text = """subject_id,time,code,value,units,description,ward
        1,2020-01-01 10:00,K,4.1,mmol/L,Potassium,A
        1,2020-01-01 11:00,K,<2,mmol/L,,A
        1,2020-01-01 11:00,K2,4,mmol/L,potassium,A
        1,,SEX,female,,,A"""
    dataset = prepared(tmp_path, write_files(tmp_path / "export", {"ward.csv": text}))
    assert [(found["numeric_value"], found["text_value"]) for found in events(dataset, "K")] == [
        (pytest.approx(4.1), None),
        (2, "<2"),
    ]
    assert descriptions(dataset) == {"GENDER//F": "Female", "K": "Potassium (K)", "K2": "potassium (K2)"}
    assert dataset.audit["remarks"]["columns not read (ward)"] == 1
