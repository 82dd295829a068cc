import numpy as np
import pytest

from modeling_tests import tiny
from modeling_tests.models import forecasting
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models import RecordError

CASE = {"record": tiny.record(2), "prediction_time": tiny.CUT}
SODIUM = {"event": "sodium", "below": 130, "within": "12h"}


@pytest.fixture(scope="module")
def ask(processor):
    return forecasting.pipeline(processor.tokenizer)


def probabilities(answers):
    return np.array([answer["probability"] for answer in answers])


def test_the_exact_form_and_a_sentence_give_one_answer(ask):
    answer = ask(**CASE, **SODIUM)
    assert answer["question"] == "Will Serum sodium be below 130 mmol/L at any time within 12 hours, if it is measured?"
    assert answer == ask(**CASE, question="How likely is sodium to fall under 130 within 12 hours?")
    assert answer == ask(**CASE, event="SODIUM", below="130 mEq/L", within="0.5d")
    assert answer["probability"] == ask(**CASE, **SODIUM, explain=False)["probability"]


@pytest.mark.parametrize("seed", range(3))
def test_a_risk_never_falls_as_the_horizon_grows_or_the_limit_loosens(ask, seed):
    case = {"record": tiny.record(seed), "within": [f"{hours}h" for hours in (1, 2, 3, 5, 6, 7, 24, 30, 100, 168)]}
    for side, limits in (("below", np.arange(117, 164, 1.5)), ("above", np.arange(163, 116, -1.5))):
        answers = ask([{side: limit} for limit in limits], event="sodium", explain=False, **case)
        risks = np.array([probabilities(row) for row in answers])
        assert (np.diff(risks, axis=0) >= 0).all() and (np.diff(risks, axis=1) >= 0).all()
        assert risks[0, 0] < risks[-1, -1]
    for event in ("death", "heparin"):
        assert (np.diff(probabilities(ask(**case, event=event, explain=False))) > 0).all()


def test_forecasts_and_tasks_in_one_list_equal_single_calls(ask):
    cases = [SODIUM, {"task": "mortality"}, {"event": "sepsis", "within": "3d"}, {**SODIUM, "record": tiny.record(4)}]
    together = ask(cases, **CASE)
    assert probabilities(together) == pytest.approx(probabilities(ask(**CASE | case) for case in cases), abs=1e-5)


def test_a_later_event_changes_nothing(ask):
    later = [*CASE["record"], tiny.event(25, "SODIUM", 110), tiny.event(26, "MEDS_DEATH")]
    assert ask(**CASE | {"record": later}, **SODIUM) == ask(**CASE, **SODIUM)


def test_the_test_is_cited_and_each_effect_equals_asking_again(ask):
    evidence = ask(**CASE, **SODIUM)["evidence"]
    assert any("sodium" in bullet["text"] for bullet in evidence)
    for bullet in evidence:
        rest = [event for row, event in enumerate(CASE["record"]) if row not in bullet["events"]]
        again = ask(**CASE | {"record": rest}, **SODIUM, explain=False)
        assert again["probability"] == pytest.approx(bullet["probability_without"], abs=1e-5)


@pytest.mark.parametrize(
    ("question", "reason"),
    [
        ({**SODIUM, "within": "30d"}, "from 1 hour to 7 days"),
        ({**SODIUM, "within": "10 min"}, "from 1 hour"),
        ({**SODIUM, "below": 90}, "beyond the training data"),
        ({**SODIUM, "below": "130 mg/dL"}, "in mmol/L"),
        ({**SODIUM, "below": float("nan")}, "Give a number"),
        ({**SODIUM, "above": 150}, "either `below` or `above`"),
        ({"event": "sodium", "within": "6h"}, "is a test"),
        ({"event": "heparin", "above": 5, "within": "6h"}, "no test"),
        ({"event": "gout", "within": "6h"}, "Too few training patients"),
        ({"event": "scurvy", "within": "6h"}, "knows no"),
        ({"event": "death"}, "needs a horizon"),
        ({"question": "Will he die?", "within": "6h"}, "go with `event`"),
    ],
)
def test_what_cannot_be_answered_is_refused_with_the_reason(ask, question, reason):
    with pytest.raises(RecordError, match=reason):
        ask(**CASE, **question)


def test_a_forecast_that_cannot_apply_to_the_patient_is_refused(ask):
    with pytest.raises(RecordError, match="death before"):
        ask(record=[*CASE["record"], tiny.event(21, "MEDS_DEATH")], **SODIUM)
    with pytest.raises(RecordError, match="has been discharged"):
        ask(record=[*CASE["record"], tiny.event(21, "HOSPITAL_DISCHARGE")], event="discharge", within="1d")


def test_a_saved_checkpoint_forecasts_and_embeds_alike(ask, tmp_path):
    ask.save_pretrained(tmp_path)
    loaded = load_pipeline(tmp_path)
    assert loaded(**CASE, **SODIUM) == ask(**CASE, **SODIUM)
    vectors = loaded.embed([{"record": tiny.record(0)}, CASE])
    assert vectors.shape == (2, 16 + 8) and vectors[1] == pytest.approx(ask.embed(**CASE), abs=1e-5)
    assert not np.allclose(*vectors)
