"""Stays and the built-in tasks. Each patient is one case that people in this field have hit."""

from datetime import date

import pytest

from modeling_tests.data.sources import (
    at,
    death,
    event,
    events,
    from_omop,
    from_table,
    labels,
    person,
    spans,
    stay,
    visit,
)
from transformers_gloc.data import Task

DATED_DEATH, FLAG, LATER_DEATH, GHOST, REVERSED, OPEN, NESTED, LONG, CHILD, SHORT, EMERGENCY, LAST, DONOR, LOST = range(
    14
)
VISITS = [
    visit(DATED_DEATH, "2020-01-01 10:00", "2020-01-05 09:00"),
    visit(FLAG, "2020-01-01 10:00", "2020-01-05 09:00", discharge_to_concept_id=4216643),
    visit(LATER_DEATH, "2020-01-01 10:00", "2020-01-05 09:00"),
    visit(GHOST, "2020-01-01 10:00", "2020-01-05 09:00"),
    visit(GHOST, "2020-01-05 09:01", "2020-01-05 11:00"),
    visit(REVERSED, "2020-01-05 10:00", "2020-01-01 09:00"),
    visit(OPEN, "2020-12-20 10:00", None),
    visit(NESTED, "2020-01-10 10:00", "2020-01-12 10:00"),
    visit(NESTED, "2020-01-03 10:00", "2020-01-04 10:00", 32037),
    visit(NESTED, "2020-01-01 10:00", "2020-01-10 08:00"),
    visit(LONG, "2020-02-15 10:00", "2020-02-18 10:00", visit_occurrence_id=1),
    visit(LONG, "2020-01-01 10:00", "2020-02-10 10:00", visit_occurrence_id=2),
    visit(CHILD, "2020-01-01 10:00", "2020-01-09 10:00"),
    visit(SHORT, "2020-01-01 10:00", "2020-01-03 09:59"),
    visit(EMERGENCY, "2020-01-01 10:00", "2020-01-03 10:00", 581385),
    visit(EMERGENCY, "2020-01-10 10:00", "2020-01-11 09:00", 9203),
    visit(EMERGENCY, "2020-01-15 10:00", "2020-01-19 10:00", 9202),
    visit(LAST, "2020-12-20 10:00", "2020-12-31 10:00"),
    visit(DONOR, "2020-01-01 10:00", "2020-01-04 10:00"),
    visit(LOST, "2020-01-01 10:00", None),
    visit(LOST, "2020-06-01 10:00", "2020-06-04 10:00"),
]
TABLES = {
    "person": [person(number, 2005 if number == CHILD else 1950) for number in range(14)],
    "visit_occurrence": VISITS,
    "death": [
        death(DATED_DEATH, "2020-01-05"),
        death(LATER_DEATH, "2020-01-26 12:00"),
        death(GHOST, "2020-01-05 09:00"),
        death(DONOR, "2020-01-01 22:00"),
    ],
}


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    return from_omop(tmp_path_factory.mktemp("stays"), **TABLES)


def test_mortality(hospital):
    died, survived = (DATED_DEATH, FLAG, GHOST), (LATER_DEATH, NESTED, EMERGENCY, LAST, LOST)
    expected = {**dict.fromkeys(died, [True]), **dict.fromkeys(survived, [False]), LONG: [False, False]}
    assert labels(hospital, "mortality") == expected
    assert hospital.labels("mortality")["prediction_time"][0].as_py() == at("2020-01-02 10:00")
    assert events(hospital, "MEDS_DEATH")[1]["time"] == at("2020-01-05 09:00")


def test_long_stay(hospital):
    assert {subject for subject, found in labels(hospital, "long_stay").items() if any(found)} == {NESTED, LONG, LAST}


def test_readmission(hospital):
    not_back = dict.fromkeys((LATER_DEATH, NESTED, SHORT, EMERGENCY, LOST), [False])
    assert labels(hospital, "readmission") == {**not_back, LONG: [True, False]}


def test_every_stay_left_out_is_counted(hospital):
    assert hospital.audit["tasks"]["mortality"]["flow"] == {
        "from": "stays",
        "candidates": 16,
        "excluded": {
            "discharge before admission": 1,
            "patient under 18": 1,
            "stay still open": 2,
            "stay under 48 hours": 1,
            "died before the prediction time": 1,
        },
    }


def test_merged_visits_have_one_admission_and_one_discharge(hospital):
    assert spans(hospital, NESTED) == [("2020-01-01 10:00:00", "2020-01-12 10:00:00")]
    codes = dict(hospital.records([NESTED]))[NESTED]["code"].to_pylist()
    assert (codes.count("HOSPITAL_ADMISSION"), codes.count("HOSPITAL_DISCHARGE")) == (1, 1)


def test_the_gap_the_age_and_the_end_are_settings(tmp_path):
    settings = {"merge_gap_hours": 0, "minimum_age": 0, "end_of_source": date(2021, 6, 1), "inpatient_concepts": [9202]}
    found = labels(from_omop(tmp_path, settings, **TABLES), "readmission")
    assert (found[NESTED], found[CHILD], found[LAST], found[EMERGENCY]) == (
        [True, False],
        [False],
        [False],
        [True, False],
    )
    assert GHOST not in found


def test_stray_dates_do_not_move_the_end_of_the_source(tmp_path):
    strays = [
        visit(SHORT, "2099-01-01 10:00", "2099-01-01 11:00", 9202),
        visit(CHILD, "2020-12-25 10:00", "2099-12-31"),
    ]
    dataset = from_omop(tmp_path, **{**TABLES, "visit_occurrence": VISITS + strays})
    assert dataset.audit["end_of_source"]["date"] == "2020-12-31"
    assert LAST not in labels(dataset, "readmission")
    assert spans(dataset, CHILD)[1] == ("2020-12-25 10:00:00", "None")


def test_a_stay_of_dates_keeps_its_length_in_days(tmp_path):
    visits = [visit(1, "2020-01-01 00:00", "2020-01-08 00:00"), visit(2, "2020-01-01 00:00", "2020-01-03 00:00")]
    dataset = from_omop(tmp_path, visit_occurrence=visits)
    assert spans(dataset, 1) == [("2020-01-01 23:59:59", "2020-01-08 23:59:59")]
    assert labels(dataset, "long_stay") == {1: [True], 2: [False]}
    assert dataset.audit["tasks"]["mortality"]["skipped"] == "all 2 labels are false"
    assert list(dataset.tasks) == ["long_stay"]


def test_admission_events_are_paired_with_their_discharges(tmp_path):
    rows = [
        *stay(1, "2020-01-01 10:00", "2020-01-10 10:00"),
        *stay(1, "2020-01-03 10:00", "2020-01-04 10:00"),
        event(2, "2020-01-01 10:00", "HOSPITAL_ADMISSION"),
        *stay(2, "2020-05-01 10:00", "2020-05-04 10:00"),
        event(3, "2020-01-01 10:00", "HOSPITAL_DISCHARGE"),
        *stay(3, "2020-02-01 10:00", "2020-02-04 10:00") * 2,
        *stay(4, "2020-01-05 10:00", "2020-01-01 10:00", visit_id="a"),
        event(5, "2020-01-01 10:00", "HOSPITAL_ADMISSION//URGENT"),
        event(5, "2020-01-05 10:00", "HOSPITAL_DISCHARGE//DIED"),
    ]
    dataset = from_table(tmp_path, rows)
    assert spans(dataset, 1) == [("2020-01-01 10:00:00", "2020-01-10 10:00:00")]
    assert spans(dataset, 2) == [("2020-01-01 10:00:00", "None"), ("2020-05-01 10:00:00", "2020-05-04 10:00:00")]
    assert spans(dataset, 3) == [("2020-02-01 10:00:00", "2020-02-04 10:00:00")]
    assert dataset.audit["stays"]["discharge_before_admission"] == 1
    assert dataset.audit["rows"]["dropped"] == {"discharge with no admission": 1}
    assert labels(dataset, "mortality") == {1: [False], 2: [False], 3: [False], 5: [True]}
    assert not any("DIED" in row["code"] for row in events(dataset))


def asked(dataset, task, time=None):
    return [
        (row["subject_id"], str(row["prediction_time"])) for row in dataset.prediction_points(task, time).to_pylist()
    ]


def test_prediction_points_include_open_and_short_stays_but_not_the_dead(hospital):
    points = asked(hospital, Task("from elsewhere", "?", "admission", 24))
    assert (OPEN, "2020-12-21 10:00:00") in points
    assert {subject for subject, _ in points} == set(range(14)) - {REVERSED, DONOR}
    assert OPEN not in dict(asked(hospital, Task("later", "?", "admission", 24 * 20)))
    discharged = set(dict(asked(hospital, hospital.tasks["readmission"])))
    assert discharged == {LATER_DEATH, NESTED, LONG, CHILD, SHORT, EMERGENCY, LAST, LOST}


def test_at_a_time_the_patients_in_hospital_are_asked(hospital):
    points = asked(hospital, hospital.tasks["mortality"], at("2020-12-25 08:00"))
    assert points == [(OPEN, "2020-12-25 08:00:00"), (LAST, "2020-12-25 08:00:00")]


@pytest.mark.parametrize("others", [[], stay(2, "1995-01-01 10:00", "1995-01-05 10:00")])
def test_a_lone_patient_in_hospital_now_is_asked(tmp_path, others):
    rows = [
        event(1, "1990-01-01 10:00", "ICD9CM/4019"),
        event(1, "2024-03-01 08:00", "HOSPITAL_ADMISSION"),
        event(1, "2024-03-02 09:00", "LAB//lactate", 6),
    ]
    points = asked(from_table(tmp_path, rows + others), Task("mortality", "?", "admission", 24))
    assert (1, "2024-03-02 08:00:00") in points
