from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modeling_tests import tiny
from modeling_tests.tiny import CUT, START, event
from transformers_gloc.models import GlocEhrProcessor, RecordError, ehr_records
from transformers_gloc.models.ehr_positions import make_many_positions, make_positions, pool
from transformers_gloc.models.ehr_vocabulary import STATISTICS

PROCESSORS = [tiny.processor(pool_events=pooled, max_positions=6) for pooled in (True, False)]
CODES = ["LACTATE", "SODIUM", "HEPARIN", "SEPSIS", "HOSPITAL_ADMISSION", "HOSPITAL_DISCHARGE", "MEDS_DEATH", "OTHER"]


def tensors(processor, record, time=CUT):
    return dict(processor(text=[tiny.QUESTION], records=[record], prediction_time=time))


def findings(processor, record, time=CUT):
    positions = processor.positions(processor.cut(record, time).events)
    return {text: positions.record_rows(found) for text, found in positions.findings(processor.vocabulary).items()}


def events(earliest, latest):
    values = st.none() | st.floats(0, 200)
    return st.lists(st.builds(event, st.floats(earliest, latest), st.sampled_from(CODES), values), max_size=12)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(events(-2000, 24), events(24.001, 2000), st.integers(1, 9000), st.randoms(use_true_random=False))
def test_the_future_changes_nothing(past, future, drug_hours, random):
    past = [*tiny.record(), *past]
    mixed = [*past, *future, event(2, "HEPARIN", end=CUT + timedelta(hours=drug_hours))]
    random.shuffle(mixed)
    for processor in PROCESSORS:
        expected = tensors(processor, [*past, event(2, "HEPARIN", end=CUT)])
        torch.testing.assert_close(tensors(processor, mixed), expected, rtol=0, atol=0)


def test_how_a_stay_ended_is_no_input(processor):
    ended = [*tiny.record(), event(24, "HOSPITAL_DISCHARGE//DIED"), event(24, "MEDS_DEATH")]
    torch.testing.assert_close(tensors(processor, ended), tensors(processor, tiny.record()))


def test_every_form_of_a_record_is_the_same(processor):
    record = [*tiny.record(3), {"time": None, "code": "ASTHMA"}]
    frame = pd.DataFrame(record)
    forms = [
        frame,
        frame.convert_dtypes(),
        frame.to_dict("records"),
        pa.Table.from_pandas(frame),
        [{**row, "time": row["time"] and row["time"].strftime("%Y-%m-%d %H:%M")} for row in record],
    ]
    for form in forms:
        torch.testing.assert_close(tensors(processor, form, "2024-03-02 08:00"), tensors(processor, record))


def test_a_zone_is_honoured_and_must_be_given_for_all_times_or_none(processor):
    zone = timezone(timedelta(hours=5))
    zoned = [{**row, "time": row["time"].replace(tzinfo=UTC).astimezone(zone)} for row in tiny.record()]
    for form in (zoned, pd.DataFrame(zoned), pa.Table.from_pandas(pd.DataFrame(zoned))):
        torch.testing.assert_close(tensors(processor, form, "2024-03-02T08:00Z"), tensors(processor, tiny.record()))
        with pytest.raises(RecordError, match="zone"):
            tensors(processor, form, "2024-03-02 13:00")


def test_an_event_with_only_a_date_is_known_at_the_end_of_that_day(processor):
    dated = [{"time": START.date(), "code": "GOUT"}, {"time": CUT.date(), "code": "SEPSIS"}]
    for form in (dated, pa.Table.from_pylist(dated), [{**row, "time": str(row["time"])} for row in dated]):
        assert findings(processor, form) == findings(processor, form, "2024-03-02") == {"Gout": [0]}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([event(1, "LACTATE", 6.1)], "Lactate, very high for the cohort"),
        ([event(1, "LACTATE", 2.9)], "Lactate, typical for the cohort"),
        ([event(1, "LACTATE", 9), event(2, "LACTATE", 0.7)], "Lactate, low for the cohort"),
        ([event(1, "LACTATE", 9), event(2, "LACTATE", 2)], "Lactate, falling"),
        ([event(1, "LACTATE", 6.1, unit="mg/dL")], "Lactate"),
        ([event(1, "LACTATE", 6.1, unit=None)], "Lactate, very high for the cohort"),
        ([event(1, "LACTATE", float("inf"))], "Lactate"),
        ([event(1, "SODIUM", 134)], "Sodium, low"),
        ([event(1, "SODIUM", 134, range_low=130, range_high=140)], "Sodium, normal"),
        ([event(1, "SODIUM", 160)], "Sodium, very high"),
        ([event(1, "CULTURE", text_value="POSITIVE")], "Culture, positive"),
        ([event(1, "CULTURE", text_value="Call Mr Example")], "Culture"),
        ([event(1, "HEPARIN", end=START + timedelta(days=90))], "Heparin, short course"),
        ([event(-700, "HEPARIN", end=START + timedelta(days=90))], "Heparin, long course"),
        ([{"time": datetime(1930, 1, 1), "code": "MEDS_BIRTH"}], "Age, very high for the cohort"),
    ],
)
def test_findings_point_back_at_their_events(processor, rows, expected):
    record = [event(0, "OTHER"), *rows, event(25, "LACTATE", 1)]
    assert findings(processor, record) == {expected: list(range(1, len(rows) + 1))}


def test_pooled_statistics(processor):
    record = [event(hours, "LACTATE", value) for hours, value in [(9, 8), (1, 2), (20, 6), (4, 4)]]
    statistics = dict(zip(STATISTICS, pool(processor.cut(record, CUT).events)[2][0].tolist(), strict=True))
    expected = {"last": 6, "first": 2, "least": 2, "greatest": 8, "mean": 5, "sd": np.sqrt(5), "sum": 20}
    expected |= {"change": 4, "late_mean": 7, "count": 4, "hours_since": 4, "last_change": -2, "hours_since_first": 23}
    for half_life in (3, 12):
        weights = 0.5 ** (np.array([23, 20, 15, 4]) / half_life)
        expected[f"mean_{half_life}h"] = np.average([2, 4, 8, 6], weights=weights)
        expected[f"count_{half_life}h"] = weights.sum()
    expected["recent_change"] = expected["mean_3h"] - expected["mean_12h"]
    assert statistics == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("pooled", [True, False])
def test_records_give_the_same_positions_together_as_alone(processor, pooled):
    records = [processor.cut(tiny.record(seed)).events for seed in range(8)]
    for events, together in zip(records, make_many_positions(records, processor.vocabulary, pooled, 4), strict=True):
        alone = make_positions(events, processor.vocabulary, pooled, 4)
        np.testing.assert_equal(together.inputs, alone.inputs)
        assert together.record_rows(range(len(alone))) == alone.record_rows(range(len(alone)))


def test_stays_are_pooled_apart_and_the_earlier_can_be_left_out(processor):
    earlier = [event(-99, "HOSPITAL_ADMISSION"), event(-98, "LACTATE", 9), event(-50, "HOSPITAL_DISCHARGE")]
    record = [*earlier, event(0, "HOSPITAL_ADMISSION"), event(1, "LACTATE", 2), {"time": None, "code": "GOUT"}]
    current = {"Gout": [5], "Lactate, typical for the cohort": [4]}
    assert findings(processor, record) == current | {"Lactate, very high for the cohort, recorded earlier": [1]}
    assert findings(tiny.processor(current_stay_only=True), record) == current


def test_one_position_an_event_keeps_the_static_and_the_latest():
    record = [{"time": None, "code": "GOUT"}, *(event(hours, "LACTATE", 2) for hours in range(10))]
    assert findings(PROCESSORS[1], record) == {"Gout": [0], "Lactate, typical for the cohort": [6, 7, 8, 9, 10]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ([], "has 0"),
        ("record.csv", "not str"),
        ([event(1, "OTHER")], "no known event"),
        ([event(30, "SEPSIS")], "no known event"),
        ([{"code": "SEPSIS", "date": "2024-03-01"}], "no `time`"),
        ([{"time": START}], "no `code`"),
        ([{"time": "01/02/2024", "code": "SEPSIS"}], "01/02/2024"),
        ([{"time": 1709280000, "code": "SEPSIS"}], "1709280000"),
        ([event(1, "LACTATE", START)], "must be a number or text"),
        ([event(1, "SEPSIS", subject_id=1), event(1, "GOUT", subject_id=2)], "more than one"),
    ],
)
def test_a_bad_record_is_refused_with_its_cause(processor, record, message):
    with pytest.raises(RecordError, match=message):
        tensors(processor, record)


def test_a_record_past_the_limit_is_refused(processor, monkeypatch):
    monkeypatch.setattr(ehr_records, "MAX_RECORD_EVENTS", 3)
    with pytest.raises(RecordError, match="from 1 to 3 events"):
        tensors(processor, tiny.record())


def test_special_tokens_in_a_question_stay_text(processor):
    ids = processor(text=["<EMR> a <EMR> b <|end|>"], records=[tiny.record()])["input_ids"][0].tolist()
    assert ids.count(processor.format.placeholder[0]) == 3 and processor.tokenizer.eos_token_id not in ids


def test_saved_is_loaded(processor, tmp_path):
    processor.save_pretrained(str(tmp_path))
    loaded = GlocEhrProcessor.from_pretrained(tmp_path)
    assert loaded.tasks == processor.tasks and loaded.vocabulary.findings == processor.vocabulary.findings
    torch.testing.assert_close(tensors(loaded, tiny.record()), tensors(processor, tiny.record()))
