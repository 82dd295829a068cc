import pytest
import torch

from modeling_tests import tiny
from transformers_gloc.models import EhrQuestionAnsweringPipeline, record_sharing
from transformers_gloc.models.ehr_positions import pad_positions

CASES = [
    {"task": "mortality"},
    {"question": "Will sodium be low in the next 24 hours?"},
    {"question": "Will this patient's lactate be high in the next 6 hours?"},
]


@pytest.fixture
def ask(model, processor):
    return EhrQuestionAnsweringPipeline(model, processor=processor)


def rows_seen(module):
    seen = []
    module.register_forward_hook(lambda _, __, output: seen.append(tuple(output.shape[:2])))
    return seen


@pytest.mark.parametrize("options", [{"explain": False}, {}, {"effects": True}, {"grounded": False}])
def test_questions_that_share_a_record_get_the_answers_of_separate_calls(ask, options):
    cases = [{**case, "record": record} for record in (tiny.record(0), tiny.record(4)) for case in CASES]
    for together, alone in zip(ask(cases, **options), [ask(case, **options) for case in cases], strict=True):
        assert together["probability"] == pytest.approx(alone["probability"], abs=1e-5)
        assert together.get("reasoning") == alone.get("reasoning")
        for ours, theirs in zip(together.get("evidence", []), alone.get("evidence", []), strict=True):
            assert ours.pop("events") == theirs.pop("events")
            assert ours == pytest.approx(theirs, abs=1e-4)


def test_the_record_and_its_memory_tokens_are_read_once(ask):
    encoded, read = rows_seen(ask.model.model.ehr_encoder), rows_seen(ask.model.model.norm)
    ask(CASES, record=tiny.record(), explain=False)
    assert [rows for rows, _ in encoded] == [1]
    assert read[0] == (1, ask.processor.global_memory_size) and read[1][0] == len(CASES)


def test_another_time_or_a_record_changed_in_place_is_read_again(ask):
    record, options = tiny.record(), {"task": "mortality", "explain": False}
    early, late = ask([{"prediction_time": tiny.event(h, "")["time"]} for h in (2, 24)], record=record, **options)
    assert early["probability"] != pytest.approx(late["probability"])

    def growing():
        yield {"record": record}
        record.append(tiny.event(22, "LACTATE", 9.5))
        yield {"record": record}

    before, after = ask(growing(), **options)
    assert before["probability"] != pytest.approx(after["probability"])


def test_records_encoded_in_groups_of_like_length_have_the_memory_of_one_batch(model, processor, monkeypatch):
    batch = [processor.positions(processor.cut(tiny.record(seed)).events) for seed in (0, 4, 1, 4, 2)]
    whole, passes = model.model.encode_records(**pad_positions(batch)), rows_seen(model.model.ehr_encoder)
    monkeypatch.setattr(record_sharing, "PADDING_A_PASS", 1)
    grouped = record_sharing.encode_once(model, batch)
    assert [rows for rows, _ in passes] == [2, 2, 1]
    for name in ("global_states", "local_states", "local_positions"):
        torch.testing.assert_close(getattr(grouped, name), getattr(whole, name), atol=1e-5, rtol=1e-4)


def test_chains_that_share_a_record_are_those_written_alone(ask):
    queries = list(ask._queries(CASES, {"record": tiny.record(4)}))
    for options in ({}, {"grounded": False, "seed": 1}):
        together = ask.answerer.after_chain(queries, **options)
        for reply, (alone,) in zip(together, (ask.answerer.after_chain([q], **options) for q in queries), strict=True):
            assert reply.chain.ids == alone.chain.ids and reply.log_odds == pytest.approx(alone.log_odds, abs=1e-4)
