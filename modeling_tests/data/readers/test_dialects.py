"""What exports and the formats' own converters write, and a plain reading would lose or mistake."""

import pytest

from modeling_tests.data.readers.test_readers import write_parquet
from modeling_tests.data.sources import (
    at,
    descriptions,
    event,
    events,
    from_omop,
    from_table,
    labels,
    prepared,
    row,
    times,
    visit,
    write_csv,
    write_files,
)

START, TIME, END = at("2020-01-01 10:00"), at("2020-01-02 16:00"), at("2020-01-05 10:00")
COMMENTS = ["NEG.", "POS*.", "<0.01.  Over 0.10 suggests an infarct.", ">25*.", "4.5.", "Told Dr Ames.", "5550142."]
COMMENTS += ["Specimen held."] * 5
NOTES = {
    "HPI:\nHospital course:\nFluids.\nBrief Hospital Course:\n{}\nMedications on Admission:\nnone": "Sepsis.",
    "Brief Hospital Course:\n{}\nMedications on Admission:\nnone": "Discharge diagnosis: HF\nACUTE ISSUES:\nDiuresed.",
    "Brief Hospital Course:\n{}\nDischarge Medications:\nnone": "Came with pain\nHOSPITAL COURSE\nShe improved.",
    "Hospital course: {}\nDischarge condition: good": "Uneventful.",
}


@pytest.fixture(scope="module")
def mimic(tmp_path_factory):
    folder, patients = tmp_path_factory.mktemp("mimic") / "source", range(len(COMMENTS))
    stay = {"admittime": START, "dischtime": END, "hospital_expire_flag": 0, "discharge_location": "HOSPICE"}
    culture = {
        "chartdate": TIME.date(),
        "charttime": TIME,
        "storetime": END,
        "spec_type_desc": "BLOOD",
        "test_name": "X",
    }
    tables = {
        "patients": [
            {"gender": "F", "anchor_age": 60, "anchor_year": 2020, "dod": None if n else END.date()} for n in patients
        ],
        "admissions": [stay | {"hospital_expire_flag": int(n == 1)} for n in patients],
        "labevents": [{"itemid": 1, "charttime": TIME, "valuenum": None, "comments": text} for text in COMMENTS],
        "microbiologyevents": [culture | {"comments": text} for text in ("NO ORGANISMS SEEN.", "GRAM NEGATIVE RODS.")],
        "prescriptions": [{"starttime": TIME, "stoptime": stop, "drug": "Warfarin"} for stop in (START, END)],
        "discharge": [{"charttime": END, "text": note.format(course)} for note, course in NOTES.items()],
    }
    for name, rows in tables.items():
        write_csv(folder / f"{name}.csv", [{"subject_id": n, "hadm_id": n, **each} for n, each in enumerate(rows)])
    return prepared(folder.parent, folder)


def test_a_comment_gives_a_number_or_a_common_phrase(mimic):
    found = [(each["numeric_value"], each["text_value"]) for each in events(mimic, "LAB//1")]
    results = [(None, "NEG"), (None, "POS"), (pytest.approx(0.01), "<0.01"), (25, ">25"), (4.5, None)]
    assert found == [*results, (None, None), (None, None), *[(None, "SPECIMEN HELD")] * 5]
    stains = [each["text_value"] for each in events(mimic, "MICROBIOLOGY//BLOOD//X")]
    assert stains == ["NO ORGANISMS SEEN", "GRAM NEGATIVE RODS"]


def test_an_order_stopped_before_its_start_is_no_drug(mimic):
    assert [each["subject_id"] for each in events(mimic, "MEDICATION//START//Warfarin")] == [1]
    assert mimic.audit["tables"]["prescriptions"]["dropped"] == {"order stopped before its start": 1}


def test_a_death_in_a_hospice_on_the_day_of_discharge_is_not_in_hospital(mimic):
    assert [subject for subject, found in labels(mimic, "mortality").items() if found[0]] == [1]


def test_the_hospital_course_is_whole(mimic):
    assert mimic.stays()["hospital_course"].to_pylist()[: len(NOTES)] == list(NOTES.values())


def test_exact_repeats_are_kept_once(tmp_path):
    def result(number, value):
        return row("measurement", 1, str(TIME), "K", measurement_id=number, value_as_number=value)

    claim = row("procedure", 1, str(START), "claim", procedure_type_concept_id=45756900)
    tables = {"visit_occurrence": [visit(1, str(START), str(END))], "procedure_occurrence": [claim]}
    tables["measurement"] = [result("a1", 4), result("a2", 5), result("a3", 4)]
    dataset = from_omop(tmp_path, **{name: rows * 2 for name, rows in tables.items()})
    assert [each["numeric_value"] for each in events(dataset, "MEASUREMENT//K")] == [4, 5, 4]
    assert dataset.audit["rows"]["dropped"] == {"exact repeat of another row": 5}
    assert dataset.audit["stays"]["visits"] == 1
    assert times(dataset)["PROCEDURE//claim"] == str(END)


def test_meds_etl_of_omop(tmp_path):
    destinations = ["SNOMED/397709008", "CMS Place of Service/34", "CMS Place of Service/21"]
    rows = [(n, START, "Visit/IP", END, "visit", n) for n in range(3)]
    rows += [(n, END, code, END, "visit", n) for n, code in enumerate(destinations)]
    write_parquet(tmp_path / "meds" / "data" / "0.parquet", "subject_id time code end table visit_id", *rows)
    dataset = prepared(tmp_path, tmp_path / "meds")
    assert labels(dataset, "mortality") == {0: [True], 1: [False], 2: [False]}
    assert not times(dataset).keys() & destinations
    assert dataset.audit["stays"]["visits"] == 3


def test_the_two_conversions_of_mimic(tmp_path):
    rows = []
    for n, (left, test) in enumerate([("DIED", "LAB//RESULT//50983//mEq/L"), ("HOME", "MIMIC_IV_LABITEM/50983")]):
        rows += [
            (n, None, "MIMIC_IV_Gender/F", None, None, "hosp/patients", None),
            (n, START, "MIMIC_IV_Admission/URGENT", None, END, "hosp/admissions", n),
            (n, END, f"MIMIC_IV_Discharge_Location/{left}", None, None, "hosp/admissions", n),
            (n, TIME, "ICD9Proc/96.04", None, None, "hosp/procedures_icd", n),
            (n, TIME, test, 130.0 + 10 * n, None, "hosp/labevents", n),
        ]
    write_parquet(
        tmp_path / "meds" / "data" / "0.parquet", "subject_id time code numeric_value end table visit_id", *rows
    )
    dataset = prepared(tmp_path, tmp_path / "meds", lab_tasks=["low_sodium"])
    assert labels(dataset, "mortality") == labels(dataset, "low_sodium") == {0: [True], 1: [False]}
    assert {"GENDER//F", "ADMISSION//URGENT"} <= times(dataset).keys()
    assert not any("Discharge_Location" in code for code in times(dataset))
    assert times(dataset)["ICD9Proc/96.04"] == str(END)
    assert events(dataset, "LAB//RESULT//50983//mEq/L")[0]["unit"] == "mEq/L"


def test_ehrshot_in_meds(tmp_path):
    source, later = tmp_path / "meds", at("2020-08-01 10:00")
    stay = [
        (START, "Visit/IP", "visit"),
        (START, "SNOMED/38341003", "condition_occurrence"),
        (later, "Visit/OP", "visit"),
    ]
    write_parquet(
        source / "data" / "0.parquet", "subject_id time code omop_table", *((n, *e) for n in range(3) for e in stay)
    )
    grades = [(0, TIME, None, 0), (1, TIME, None, 2), (2, TIME, None, 0), (2, TIME, None, 1)]
    columns = "subject_id prediction_time boolean_value integer_value"
    write_parquet(source / "labels" / "lab_hyponatremia" / "labels.parquet", columns, *grades)
    concepts = "concept_id,concept_name,vocabulary_id,concept_code\n316866,Hypertensive disorder,SNOMED,38341003"
    dataset = prepared(tmp_path, source, vocabulary=write_files(tmp_path / "athena", {"CONCEPT.csv": concepts}))
    assert dataset.tasks["lab_hyponatremia"].question == "Will the next result show hyponatremia?"
    assert labels(dataset, "lab_hyponatremia") == {0: [False], 1: [True]}
    assert dataset.audit["tasks"]["lab_hyponatremia"]["flow"]["excluded"] == {"listed as both true and false": 2}
    assert descriptions(dataset)["SNOMED/38341003"] == "Hypertensive disorder"
    assert times(dataset)["SNOMED/38341003"] == str(later)


def test_categories_have_titles_and_spellings_of_a_code_are_one(tmp_path):
    codes = ["ICD9CM/250", "icd9cm/428", "ICD9CM/V58.6", "LAB//Lactate", "LAB//Lactate", "lab//LACTATE"]
    rows = [event(n, str(TIME), code) for n, code in enumerate(codes)]
    rows += [event(9, "1720-01-01", "MEDS_BIRTH"), event(9, str(START), "HOSPITAL_ADMISSION")]
    dataset = from_table(tmp_path, rows)
    assert {code: name for code, name in descriptions(dataset).items() if "/" in code} == {
        "ICD9CM/250": "Diabetes mellitus",
        "ICD9CM/428": "Heart failure",
        "ICD9CM/V58.6": "Long-term (current) drug use",
        "LAB//Lactate": "Lab: Lactate",
    }
    assert times(dataset)["MEDS_BIRTH"].startswith("1928")  # MIMIC-III writes an age over 89 as 300.
