"""A label rests on what was observed, and every exclusion has its true reason."""

from datetime import datetime, timedelta

import pytest

from modeling_tests.data.sources import death, event, from_omop, from_table, labels, prepared, row, spans, stay, visit
from transformers_gloc.data.etl.outcomes import discharge_outcome
from transformers_gloc.errors import InputError

START, END = "2020-01-01 10:00", "2020-01-05 10:00"
DAY_ONE, DAY_TWO = "2020-01-01 12:00", "2020-01-02 16:00"


def excluded(dataset, task):
    return dataset.audit["tasks"][task]["flow"]["excluded"]


@pytest.mark.parametrize(
    ("outcome", "texts"),
    [
        ("died", ["DIED", "Dead/Expired", "expired=1", "Death: Yes", "Expired, no autopsy", "alive=false"]),
        ("died", ["hospital_expire_flag//1.0", "InHospitalDeath", "Expired in a medical facility", "did not survive"]),
        ("survived", ["Alive, not deceased", "expired=0", "Death: No", "Death//N", "death_flag=FALSE//HOME"]),
        ("survived", ["did not die", "non-death discharge", "HOSPICE", "Skilled Nursing Facility", "expired//0.0"]),
        ("open", ["Still patient", "still in hospital", "Not yet discharged"]),
        (None, ["", "UNK", "Other", "Death: unknown", "Dietician"]),
    ],
)
def test_the_words_of_a_discharge(outcome, texts):
    assert {text: discharge_outcome(text) for text in texts} == dict.fromkeys(texts, outcome)


def test_a_discharge_that_says_both_is_refused():
    with pytest.raises(InputError, match="Write the discharges that are deaths as DIED"):
        discharge_outcome("alive or dead")


def test_discharges_in_a_table_of_events(tmp_path):
    endings = ["//Alive, not deceased", "//expired=0", "//DIED", "//Still patient", "//HOSPICE", "", ""]
    rows = [event(number, START, "HOSPITAL_ADMISSION") for number in range(7)]
    rows += [event(number, END, f"HOSPITAL_DISCHARGE{ending}") for number, ending in enumerate(endings)]
    rows += [event(4, END[:10], "MEDS_DEATH"), event(5, END[:10], "MEDS_DEATH")]
    rows += [event(6, END, "DISCHARGE_DISPOSITION", text_value="Expired")]
    for number, died in ((7, END), (8, "2020-06-01")):  # No discharge is written.
        rows += [event(number, START, "HOSPITAL_ADMISSION"), event(number, died, "MEDS_DEATH")]
    dataset = from_table(tmp_path, rows)
    assert labels(dataset, "mortality") == dict.fromkeys([0, 1, 4], [False]) | dict.fromkeys([2, 5, 6, 7], [True])
    assert excluded(dataset, "mortality") == {"stay still open": 2}


def test_how_an_omop_visit_ended(tmp_path):
    dataset = from_omop(
        tmp_path,
        visit_occurrence=[
            visit(1, START, END, visit_type_concept_id=32220),
            visit(2, START, END, discharged_to_concept_id=32220),
            visit(3, START, END, discharged_to_concept_id=32218),
            visit(4, START, END, discharged_to_concept_id=2_000_000_001),
            visit(5, START, END, discharged_to_concept_id=8546),
            visit(6, START, "2020-01-09 10:00"),
            visit(7, START, END),
            visit(8, START, "2020-01-09 10:00"),
        ],
        death=[death(5, END[:10]), death(6, "2020-01-06 10:00"), death(7, DAY_TWO)],
        concept=[
            {"concept_id": 2_000_000_001, "concept_name": "Expired", "vocabulary_id": "Local", "concept_code": "X"}
        ],
    )
    assert labels(dataset, "mortality") == {3: [True], 4: [True], 5: [False], 6: [True], 8: [False]}
    assert excluded(dataset, "mortality") == {"stay still open": 2, "stay under 48 hours": 1}
    assert spans(dataset, 6) == [("2020-01-01 10:00:00", "2020-01-06 10:00:00")]
    assert [subject for subject, found in labels(dataset, "long_stay").items() if found[0]] == [8]


def followed(tmp_path, *periods):
    visits = [visit(number, START, END) for number in range(1, 7)]
    visits += [visit(6, "2020-01-10 10:00", "2020-01-11 10:00"), visit(6, "2020-09-01 10:00", "2020-09-01 11:00", 9202)]
    names = ("person_id", "observation_period_start_date", "observation_period_end_date")
    periods = [dict(zip(names, period, strict=True)) for period in periods]
    return from_omop(tmp_path, visit_occurrence=visits, death=[death(2, "2020-01-08")], observation_period=periods)


def test_a_readmission_needs_follow_up(tmp_path):
    ends = {1: "2020-01-07", 2: "2020-01-08", 3: "2020-09-01", 4: "2020-01-10", 6: "2020-09-01"}
    dataset = followed(tmp_path, *((n, "2019-01-01", end) for n, end in ends.items()), (4, "2020-01-11", "2020-06-01"))
    assert labels(dataset, "readmission") == {2: [False], 3: [False], 4: [False], 5: [False], 6: [True, False]}
    assert excluded(dataset, "readmission") == {"observation ends within 30 days of discharge": 1}
    assert list(dataset.audit["tasks"]["readmission"]["noted"].values()) == [1]


def test_periods_that_end_at_the_last_event_say_nothing(tmp_path):
    dataset = followed(tmp_path, *((number, START[:10], END[:10]) for number in (1, 3, 4, 5)))
    assert excluded(dataset, "readmission") == {}
    assert any("observation periods that were not used" in remark for remark in dataset.audit["remarks"])


def test_mistyped_dates_do_not_move_the_end_of_the_source(tmp_path):
    first = datetime(2023, 1, 1, 9)
    days = [(number, 2 * number + later) for number in range(150) for later in ((0, 20) if number % 5 == 0 else (0,))]
    rows = [e for n, day in days for e in stay(n, str(first + timedelta(day)), str(first + timedelta(day + 3)))]
    typos = [event(100, "2024-07-20 12:00", "VITAL//RR", 18), event(149, "2023-12-27 12:00", "VITAL//RR", 18)]
    clean, mistyped = from_table(tmp_path, rows), from_table(tmp_path, rows + typos)
    assert mistyped.end_of_source == clean.end_of_source
    assert labels(mistyped, "readmission") == labels(clean, "readmission")


# Each patient's results on the first and on the second day.
RESULTS = {
    "LOINC/777-3": {
        1: ([190], [160, "<10"]),
        2: ([190], ["less than 150"]),
        3: ([190], [">1000"]),
        4: ([170, "<10"], [25]),
        5: ([190], [160, "<200"]),
        6: ([190], ["clotted"]),
    },
    "LOINC/2951-2": {1: ([140], [0, 139]), 2: ([0], [129]), 3: ([141], [9999]), 4: ([138], [142])},
}


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    rows = [each for number in range(1, 8) for each in stay(number, START, END)]
    rows += [event(7, DAY_TWO, "LOINC/777-3", 90, unit="%")]
    for code, patients in RESULTS.items():
        for subject, days in patients.items():
            unit = ("K/uL", "x10^9/L")[subject % 2] if "777" in code else ("mEq/L", "MMOL/L")[subject % 2]
            for time, values in zip((DAY_ONE, DAY_TWO), days, strict=True):
                rows += [event(subject, f"{time}:0{n}", code, value, unit=unit) for n, value in enumerate(values)]
    own = {"own_sodium": {"codes": ["loinc/2951-2"], "below": 135}}
    return from_table(tmp_path_factory.mktemp("ward"), rows, lab_tasks=["low_platelets", "low_sodium"], thresholds=own)


def test_a_bound_makes_a_label_only_where_it_settles_the_question(ward):
    assert labels(ward, "low_platelets") == {1: [True], 2: [True], 3: [False]}
    assert excluded(ward, "low_platelets") == {
        "last value already low": 1,
        "result is a bound that leaves the question open": 1,
        "measured only in another unit (%)": 1,
        "result is not a number": 1,
    }


@pytest.mark.parametrize("task", ["low_sodium", "own_sodium"])
def test_an_implausible_result_makes_no_label(ward, task):
    assert labels(ward, task) == {1: [False], 2: [True], 4: [False]}
    assert excluded(ward, task)["result is implausible"] == 1
    assert ward.audit["tasks"][task]["noted"] == {"with an implausible result, which was passed over": 2}


def test_omop_operators_and_units(tmp_path):
    def result(number, concept, value, **more):
        return row("measurement", number, DAY_TWO, "", measurement_concept_id=concept, value_as_number=value, **more)

    lactate = [
        result(1, 1, 4, operator_concept_id=4172704),
        result(2, 1, 4),
        result(3, 1, 4, value_source_value=">4.0"),
    ]
    sodium = [
        result(1, 3019550, 128, unit_concept_id=9557),
        result(2, 3019550, 141, unit_concept_id=8753),
        result(3, 3019550, 141, unit_concept_id=77, unit_source_value="mmol/l"),
        result(4, 3019550, 128, unit_concept_id=77),
    ]
    dataset = from_omop(
        tmp_path,
        {"lab_tasks": ["low_sodium"], "thresholds": {"high": {"codes": ["OMOP/1"], "above": 4}}},
        visit_occurrence=[visit(number, START, END) for number in range(1, 5)],
        measurement=lactate + sodium,
        concept=[
            {"concept_id": 9557, "concept_name": "mEq per liter", "vocabulary_id": "UCUM", "concept_code": "10*-3.eq/L"}
        ],
    )
    assert labels(dataset, "high") == {1: [True], 2: [False], 3: [True]}
    assert labels(dataset, "low_sodium") == {1: [True], 2: [False], 3: [False], 4: [True]}


def test_a_test_with_only_bounds_is_read_at_them(tmp_path):
    rows = [each for number in (1, 2) for each in stay(number, START, END)]
    rows += [event(1, DAY_TWO, "LOINC/2951-2", "<135"), event(2, DAY_TWO, "LOINC/2951-2", "<140")]
    stepped = prepared(tmp_path, from_table(tmp_path, rows).path, lab_tasks=["low_sodium"])
    assert labels(stepped, "low_sodium") == {1: [True], 2: [False]}
