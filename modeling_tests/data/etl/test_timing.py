"""Each timing rule, on one hand-made timeline."""

import pytest

from modeling_tests.data.sources import at, event, events, from_omop, from_table, row, stay, times, visit

END = "2020-01-09 15:00:00"


def condition(time, name, type_id=32817, visit_id=1, person=1, **more):
    return row("condition", person, time, name, condition_type_concept_id=type_id, visit_occurrence_id=visit_id, **more)


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    return from_omop(
        tmp_path_factory.mktemp("timing"),
        visit_occurrence=[
            visit(1, "2020-01-01 10:00", "2020-01-04 09:00", visit_occurrence_id=1),
            visit(1, "2020-01-04 20:00", END, visit_occurrence_id=2),
            visit(1, "2020-03-01 08:00", "2020-03-01 13:00", 9203, visit_occurrence_id=3),
            visit(1, "2020-01-01 06:00", "2020-01-01 11:00", 9203, visit_occurrence_id=4),
            visit(2, "2020-05-01 08:00", None, visit_occurrence_id=5),
        ],
        condition_occurrence=[
            condition("2020-01-01 10:00", "billed", 32821),
            condition("2020-01-02 12:00", "old billing type", 32019),
            condition("2020-01-02 12:00", "claim", 32855),
            condition("2020-01-02 12:00", "old claim", 38000200),
            condition("2020-01-02 12:00", "discharge status", condition_status_concept_id=32896),
            condition("2020-01-02 12:00", "billed with no visit", 32821, None),
            condition("2020-01-09", "billed on the last day", 32821, 2),
            condition("2020-01-01 06:00", "billed on the way in", 32821, 4),
            condition("2020-01-01 10:00", "at admission"),
            condition("2020-01-01 10:00", "at admission with no visit", visit_id=None),
            condition("2020-01-01", "first day"),
            condition("2020-01-01 00:00", "first midnight", visit_id=None),
            condition("2020-01-04 20:00", "at the second admission", visit_id=2),
            condition(None, "undated"),
            condition("2020-01-01 10:00", "admitting", condition_status_concept_id=32890),
            condition("2020-01-01 10:00", "complaint", 32822),
            condition("2020-01-01 10:00", "problem", 32840),
            condition("2020-01-01 14:00", "found later"),
            condition("2020-01-20 12:00", "billed late", 32821),
            condition("2020-03-01 08:00", "billed in emergency", 32821, 3),
            condition("2020-05-01 08:00", "billed in an open stay", 32821, 5, person=2),
            condition(None, "undated with no visit", visit_id=None),
        ],
        procedure_occurrence=[
            row("procedure", 1, "2020-01-02", "dated"),
            row("procedure", 1, "2020-01-02 08:00", "timed"),
            row("procedure", 1, "2020-01-02 08:00", "billed", procedure_type_concept_id=32821),
        ],
        observation=[
            row("observation", 1, "2020-01-02 00:00", "all midnight"),
            row("observation", 1, "2020-01-01 00:00", "disposition", value_as_concept_id=4216643),
        ],
        measurement=[
            row("measurement", 1, "2020-01-02 00:00", "true midnight", value_as_number=1),
            row("measurement", 1, "2020-01-02 06:00", "morning", value_as_number=1),
            row("measurement", 1, "2020-01-02", "own clock", measurement_time="07:30"),
        ],
        drug_exposure=[
            row("drug", 1, "2020-01-01 12:00", "course", drug_exposure_end_date="2020-01-05"),
            row("drug", 1, "2020-01-03 12:00", "backwards", drug_exposure_end_date="2020-01-01"),
            row("drug", 1, "2020-01-03 12:00", "placeholder", drug_exposure_end_date="1900-01-01"),
        ],
    )


@pytest.fixture(scope="module")
def known(hospital):
    return times(hospital)


@pytest.mark.parametrize(
    "name",
    [
        *("billed", "old billing type", "claim", "old claim", "discharge status", "billed with no visit"),
        *("billed on the last day", "billed on the way in", "at admission", "at admission with no visit"),
        *("first day", "first midnight", "at the second admission", "undated"),
    ],
)
def test_final_diagnoses_are_known_at_the_end_of_the_merged_stay(known, name):
    assert known[f"CONDITION//{name}"] == END


@pytest.mark.parametrize(
    ("code", "time"),
    [
        ("CONDITION//admitting", "2020-01-01 10:00:00"),
        ("CONDITION//complaint", "2020-01-01 10:00:00"),
        ("CONDITION//problem", "2020-01-01 10:00:00"),
        ("CONDITION//found later", "2020-01-01 14:00:00"),
        ("CONDITION//billed late", "2020-01-20 12:00:00"),
        ("CONDITION//billed in emergency", "2020-03-01 13:00:00"),
        ("PROCEDURE//dated", "2020-01-02 23:59:59"),
        ("PROCEDURE//timed", "2020-01-02 08:00:00"),
        ("PROCEDURE//billed", END),
        ("OBSERVATION//all midnight", "2020-01-02 23:59:59"),
        ("MEASUREMENT//true midnight", "2020-01-02 00:00:00"),
        ("MEASUREMENT//own clock", "2020-01-02 07:30:00"),
    ],
)
def test_other_events_are_known_when_they_could_be(known, code, time):
    assert known[code] == time


def test_what_cannot_be_placed_is_dropped_and_counted(hospital, known):
    conditions = hospital.audit["tables"]["condition_occurrence"]
    assert conditions["dropped"] == {"coded for a stay that has no end": 1, "no time": 1}
    assert (conditions["read"], conditions["kept"], sum(conditions["moved"].values())) == (22, 20, 15)
    assert hospital.audit["tables"]["observation"]["dropped"] == {"says how a stay ended": 1}
    assert not {"CONDITION//billed in an open stay", "OBSERVATION//disposition"} & known.keys()


def test_a_drug_keeps_an_end_that_can_be_true(hospital):
    assert events(hospital, "DRUG//course")[0]["end"] == at("2020-01-05 23:59:59")
    assert events(hospital, "DRUG//placeholder")[0]["end"] is None
    assert hospital.audit["tables"]["drug_exposure"]["dropped"] == {"order stopped before its start": 1}


def test_a_record_is_in_order_and_points_at_its_source(hospital):
    record = dict(hospital.records([1]))[1].to_pylist()
    assert (record[0]["code"], record[0]["time"]) == ("GENDER//F", None)
    assert [e["time"] for e in record[1:]] == sorted(e["time"] for e in record[1:])
    assert [e["code"] for e in record if str(e["time"]) == END][-1] == "HOSPITAL_DISCHARGE"
    timed = events(hospital, "PROCEDURE//timed")[0]
    assert (timed["source_table"], timed["source_row"]) == ("procedure_occurrence", 2)


def test_the_same_rules_hold_in_a_table_of_events(tmp_path):
    dataset = from_table(
        tmp_path,
        [
            *stay(1, "2020-01-01 10:00", END, visit_id=7),
            event(1, "2020-01-01 10:00", "ICD10CM/A419"),
            event(1, "2020-01-01 10:00", "I50.9"),
            event(1, None, "DIAGNOSIS//pneumonia", visit_id=7),
            event(1, "2020-01-02 10:00", "DRG//871"),
            event(1, "2020-01-01 10:00", "ADMITTING_DIAGNOSIS//fever"),
            event(1, "2020-01-02 00:00", "PROCEDURE//biopsy"),
            event(1, "2020-01-02 08:00", "URINE_TOTAL", 900, end="2020-01-03 08:00"),
            event(1, None, "LAB//lactate", 9),
            event(1, None, "EYE_COLOR//BLUE"),
            event(1, "2020-01-01 10:00", "DISCHARGE_DISPOSITION//HOSPICE"),
        ],
    )
    assert times(dataset) == {
        **dict.fromkeys(["ICD10CM/A41.9", "I50.9", "DIAGNOSIS//pneumonia", "DRG//871", "HOSPITAL_DISCHARGE"], END),
        **dict.fromkeys(["HOSPITAL_ADMISSION", "ADMITTING_DIAGNOSIS//fever"], "2020-01-01 10:00:00"),
        "PROCEDURE//biopsy": "2020-01-02 23:59:59",
        "URINE_TOTAL": "2020-01-03 08:00:00",
        "EYE_COLOR//BLUE": "None",
    }


def test_a_few_times_of_day_do_not_turn_dates_into_midnights(tmp_path):
    rows = [row("measurement", 1, f"2020-01-{day} 00:00", str(day)) for day in range(10, 30)]
    known = times(from_omop(tmp_path, measurement=[*rows, row("measurement", 1, "2020-02-01 08:00", "timed")]))
    assert (known["MEASUREMENT//10"], known["MEASUREMENT//timed"]) == ("2020-01-10 23:59:59", "2020-02-01 08:00:00")


def test_a_stay_with_no_end_does_not_hide_later_years(tmp_path):
    billed = [condition(time, time[:4], 32821, None) for time in ("2020-01-02 08:00", "2021-01-02 08:00")]
    dataset = from_omop(tmp_path, visit_occurrence=[visit(1, "2020-01-01 10:00", None)], condition_occurrence=billed)
    assert times(dataset)["CONDITION//2021"] == "2021-01-02 08:00:00"
    assert times(dataset)["CONDITION//2020"] == "2021-01-02 23:59:59"  # The source's end.
