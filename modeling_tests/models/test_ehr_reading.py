"""What the pipeline reads of a record, what it says it could not, and when that ends `calibrated`."""

import random
import re
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from modeling_tests import tiny
from modeling_tests.tiny import CUT, START, event
from transformers_gloc.data import PreparedDataset, prepare
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models import EhrQuestionAnsweringPipeline, RecordError
from transformers_gloc.models.ehr_questions import find_test
from transformers_gloc.models.ehr_spelling import COLUMN_NAMES
from transformers_gloc.models.ehr_vocabulary import Concept, EhrVocabulary

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
UNITS = {
    "mmol/L": ["mEq/L", "10*-3.eq/L", "millimole per liter"],
    "10*3/uL": ["K/uL", "10^9/L", "/nL", "x10³/µL"],
    "mm[Hg]": ["mmHg", "mm Hg"],
    "/min": ["bpm", "beats/min", "1/min"],
    "Cel": ["°C", "degC"],
    "mg/dL": ["mg%", "mg/100 mL"],
    "%": ["percent"],
    "{score}": ["points"],
}
CODES = {"MEDS_BIRTH": ["SNOMED/184099003"], "GENDER//F": ["Gender/F", "SEX_FEMALE"], "GENDER//M": ["sex:male"]}


def respelled(frame, seed):
    """Each cell is respelled by itself, so that one record mixes several spellings."""
    choose = random.Random(seed).choice

    def cased(text):
        return choose(["{}", " {} "]).format(choose([str, str.lower, str.upper])(text))

    def code(text):
        if text.startswith("ICD10CM/"):
            text = choose([text, text.replace(".", ""), "DIAGNOSIS//ICD//10//" + text[8:].replace(".", "")])
        return cased(choose([text, *CODES.get(text, [])]))

    frame = frame.assign(
        code=frame["code"].map(code),
        unit=frame["unit"].map(lambda unit: cased(choose([unit, *UNITS.get(unit, [])])), na_action="ignore"),
    )
    return frame.rename(columns=lambda name: cased(choose(COLUMN_NAMES[name]).replace("_", choose("_ -"))))


@pytest.mark.parametrize("seed", range(3))
def test_a_record_answers_the_same_in_any_spelling_that_prepare_accepts(tmp_path, seed):
    ask, dataset = load_pipeline(FORMAT_1 / "gloc_ehr"), PreparedDataset(FORMAT_1 / "data")
    points = dataset.labels("long_stay").to_pylist()[seed::6]
    times = {point["subject_id"]: point["prediction_time"] for point in points}
    frames = {
        s: record.to_pandas().drop(columns=["source_table", "source_row"]) for s, record in dataset.records(times)
    }

    def answers(records):
        cases = [{"record": records[subject], "prediction_time": time} for subject, time in times.items()]
        counts = [len(ask.processor.cut(**case).events) for case in cases]
        return counts, [answer["probability"] for answer in ask(cases, task="long_stay", explain=False)]

    def prepared(name, frame):
        frame.to_csv(tmp_path / f"{name}.csv", index=False)
        return dict(prepare(tmp_path / f"{name}.csv", tmp_path / name).records())

    expected, whole = answers(frames), pd.concat(frames.values())
    others = {subject: respelled(frame, f"{seed} {subject}") for subject, frame in frames.items()}
    assert answers(others) == expected == answers({s: frame.to_dict("records") for s, frame in others.items()})
    assert answers(prepared("respelled", respelled(whole, seed))) == answers(prepared("clean", whole))


def test_icd_codes_are_read_with_and_without_dots_and_an_exact_spelling_comes_first():
    vocabulary = EhrVocabulary([Concept(code, code) for code in ("ICD10CM/I50.9", "ICD9CM/428.0", "XaIuD", "XaIUD")])
    codes = ["icd10cm/i509", "DIAGNOSIS//ICD//9//4280", "XaIuD", "XaIUD", "ICD9Proc/4280"]
    assert [vocabulary.concept_id(code, "", "", np.nan) for code in codes] == [2, 3, 4, 5, 0]


@pytest.fixture
def ask(model):
    """Lactate and sodium are routine, and adults were trained on."""
    processor = tiny.processor()
    vocabulary = processor.vocabulary
    vocabulary.quantiles[[2, 7]] = np.linspace([[20], [120]], [[95], [160]], 64, axis=-1)
    vocabulary.frequencies[vocabulary.first_qualified[[5, 7]]] = 1
    pipeline = EhrQuestionAnsweringPipeline(model, processor=processor)
    return lambda record, **options: pipeline(
        record=record, task="mortality", prediction_time=CUT, **{"explain": False, **options}
    )


def born(years):
    return [{"time": START - timedelta(days=365.25 * years), "code": "MEDS_BIRTH"}, *tiny.record(4)[1:]]


@pytest.mark.parametrize(
    ("added", "unread", "calibrated"),
    [
        ([], [], True),
        ([event(4, "RARE"), event(5, "RARE")], [("RARE", None, "unknown code", 2)], True),
        ([event(4, "LACTATE", 40, unit="mg/dL")], [("LACTATE", "mg/dL", "unknown unit", 1)], False),
        ([event(4, "LACTATE", "off scale")], [("LACTATE", "mmol/L", "unknown value", 1)], False),
        ([event(4, "LACTATE")], [("LACTATE", None, "no value", 1)], True),
        ([event(4, f"DX{n}") for n in range(3)], [(f"DX{n}", None, "unknown code", 1) for n in range(3)], False),
        ([event(25, "LACTATE", 40, unit="mg/dL"), event(25, "RARE"), event(25, "SODIUM", 0)], [], True),
        ([event(4, "SODIUM", 0)], [], False),
        ([event(4, "LACTATE", -1)], [], False),
        ([event(4, "LACTATE", 4400)], [], False),
        ([event(20, "MEDS_DEATH")], [], False),
    ],
)
def test_an_answer_lists_what_was_unread_and_is_uncalibrated_if_that_could_matter(ask, added, unread, calibrated):
    answer = ask([*born(60), *added])
    assert answer["unread"] == [dict(zip(("code", "unit", "reason", "count"), row, strict=True)) for row in unread]
    assert (answer["calibrated"], answer["question"]) == (calibrated, tiny.QUESTION)


def test_a_test_that_lost_its_numbers_or_its_code_ends_calibration(ask):
    in_another_column = [{key.replace("numeric_value", "result"): row[key] for key in row} for row in born(60)]
    recoded = [row | {"code": "LOCAL/17"} if row["code"] == "SODIUM" else row for row in born(60)]
    for record, reason in ((in_another_column, "no value"), (recoded, "unknown code")):
        answer = ask(record)
        assert {item["reason"] for item in answer["unread"]} == {reason} and not answer["calibrated"]
    assert ask([*born(60), event(4, "LOCAL/17", 3)])["calibrated"]


def test_only_the_ages_of_training_are_calibrated_and_300_is_just_over_89(ask):
    assert [ask(born(years))["calibrated"] for years in (0, 9, 19, 91.4, 120, 300)] == [0, 0, 1, 1, 0, 0]
    assert ask(born(300))["probability"] == pytest.approx(ask(born(91.4))["probability"], abs=1e-6)


@pytest.mark.parametrize(
    "result",
    [{"numeric_value": ">9"}, {"text_value": "> 9"}, {"numeric_value": 9, "text_value": ">9"}, {"value": "≥9"}],
)
def test_a_censored_result_is_a_number_at_its_bound(ask, result):
    answer = ask([*born(60), event(22, "LACTATE", unit="mmol/L", **result)])
    assert answer == ask([*born(60), event(22, "LACTATE", 9)])


def test_a_censored_result_lies_beyond_its_bound(processor):
    records = [[event(1, "SODIUM", text)] for text in ("<135", "135", "145", ">145")]
    assert [processor.cut(record).events.side.item() for record in records] == [-1, 0, 0, 1]


@pytest.mark.parametrize("column", ["subject_id", "patient_id", "person_id", "Patient ID"])
def test_two_patients_in_one_record_are_refused(ask, column):
    assert ask([row | {column: [7, 7.0, "7", None][n % 4]} for n, row in enumerate(born(60))]) == ask(born(60))
    mixed = [row | {column: n % 2} for n, row in enumerate(born(60))]
    for record in (mixed, pd.DataFrame(mixed)):
        with pytest.raises(RecordError, match="more than one"):
            ask(record)


@pytest.mark.parametrize(
    ("days", "end", "finding"),
    [(90, None, "Heparin"), (90, 3, "Heparin, short course"), (90, 40, "Heparin, long course")]
    + [(2, end, "Heparin, short course") for end in (None, 40)],
)
def test_a_drug_gets_a_word_on_its_length_only_if_that_is_known(processor, days, end, finding):
    start = CUT - timedelta(days=days)
    snapshot = processor.cut([{"time": start, "code": "HEPARIN", "end": end and start + timedelta(days=end)}], CUT)
    assert list(processor.positions(snapshot.events).findings(processor.vocabulary)) == [finding]


def test_an_open_end_in_the_year_9999_is_read_in_any_zone(ask):
    ends = ("9999-12-31T23:59:59-12:00", "2030-01-01")
    first, second = (ask([*born(60), event(9, "HEPARIN", end=end)]) for end in ends)
    assert first == second


def test_an_order_that_was_stopped_before_its_start_is_no_drug(ask):
    assert ask([*born(60), event(9, "HEPARIN", end=START)]) == ask(born(60))


def test_a_timeline_knows_where_the_patient_is(processor):
    codes = ["HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE", "HOSPITAL_ADMISSION", "MEDS_DEATH"]
    timeline = processor.timeline([event(-5, "GOUT"), *map(event, (0, 10, 20, 30), codes)])
    snapshots = [processor.cut(timeline, START + timedelta(hours=hours)) for hours in (-1, 0, 10, 25, 30)]
    assert [(each.in_hospital, each.has_died) for each in snapshots] == [(0, 0), (1, 0), (0, 0), (1, 0), (0, 1)]
    assert timeline.at(datetime(2024, 3, 1, 9)).hours_since_admission == 1


@pytest.mark.parametrize("tests", [("WBC in urine", "White Blood Cells", "Sodium"), ("WBC in urine", "Sodium")])
def test_a_short_name_is_never_taken_for_the_test_in_urine(tests):
    with pytest.raises(RecordError, match=re.escape("; ".join(tests[:-1]))):
        find_test("WBC", tests)
    assert find_test("urine WBC", tests) == "WBC in urine"
