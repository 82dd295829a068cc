import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from transformers import AutoModel, AutoProcessor, AutoTokenizer, pipeline

from modeling_tests import tiny
from transformers_gloc.models import EhrQuestionAnsweringPipeline, GlocEhrForCausalLM, GlocEhrProcessor, RecordError
from transformers_gloc.models.answer_scoring import answer_log_odds, yes_no_log_odds
from transformers_gloc.training.tokenizer import train_tokenizer

CASE = {"record": tiny.record(4), "task": "mortality", "prediction_time": "2024-03-02 08:00"}
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["transformers_gloc"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor, pipeline

path, case = sys.argv[1], json.loads(sys.argv[2])
model = AutoModel.from_pretrained(path, trust_remote_code=True)
assert type(AutoModelForCausalLM.from_pretrained(path, trust_remote_code=True)).__name__ == type(model).__name__
processor = AutoProcessor.from_pretrained(path, trust_remote_code=True)
ids = model.generate(**processor(text=["Why?"], records=[case["record"]], return_tensors="pt"))
pipeline("ehr-question-answering", model=path, trust_remote_code=True).save_pretrained(path + "_again")
ask = pipeline("ehr-question-answering", model=path + "_again", trust_remote_code=True)
print(json.dumps([type(model).__name__, ids.tolist(), ask(**case)]))
"""


@pytest.fixture
def ask(model, processor):
    return EhrQuestionAnsweringPipeline(model, processor=processor)


def assert_same(answer, expected):
    for item, other in zip(answer.get("evidence", []), expected.get("evidence", []), strict=True):
        assert item == other | {
            name: pytest.approx(other[name], abs=1e-4) for name in ("effect", "probability_without")
        }
    assert answer | {"evidence": 0} == expected | {
        "evidence": 0,
        "probability": pytest.approx(expected["probability"], abs=1e-4),
    }


def test_a_checkpoint_loads_where_the_package_is_not_installed(ask, tmp_path, monkeypatch):
    ask.model.save_pretrained(tmp_path / "model")
    ask.processor.save_pretrained(str(tmp_path / "model"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, tmp_path / "model", json.dumps(CASE, default=str)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    name, ids, answer = json.loads(done.stdout.splitlines()[-1])
    assert name == "GlocEhrForCausalLM"
    assert ids == ask.model.generate(**ask.processor(text=["Why?"], records=[CASE["record"]])).tolist()
    expected = ask(**CASE)
    assert_same(answer, expected)


def test_with_the_package_imported_no_remote_code_is_needed(ask, tmp_path):
    ask.save_pretrained(str(tmp_path))
    assert type(AutoModel.from_pretrained(tmp_path)) is GlocEhrForCausalLM
    assert type(AutoProcessor.from_pretrained(tmp_path)) is GlocEhrProcessor
    for options in ({}, {"trust_remote_code": True}):
        loaded = pipeline("ehr-question-answering", model=str(tmp_path), **options)
        assert loaded(**CASE)["probability"] == pytest.approx(ask(**CASE)["probability"], abs=1e-5)


@pytest.mark.parametrize("kind", ["phrases", "bytes", "smollm2"])
@pytest.mark.parametrize("options", [{}, {"seed": 1}, {"max_chain_tokens": 400, "seed": 2}])
def test_even_a_random_model_cites_only_findings_of_each_record_once(kind, options, request):
    tokenizers = {
        "phrases": lambda: None,
        "bytes": lambda: train_tokenizer([], 1),
        "smollm2": lambda: AutoTokenizer.from_pretrained(request.getfixturevalue("smollm2")),
    }
    processor = tiny.processor(tokenizers[kind]())
    ask = EhrQuestionAnsweringPipeline(tiny.model(processor), processor=processor)
    records = [tiny.record(seed) for seed in range(5)] + [[tiny.event(0, "HOSPITAL_ADMISSION")]]
    queries = [ask.preprocess({"record": record}, task="mortality") for record in records]
    for record, reply in zip(records, ask.answerer.after_chain(queries, **options), strict=True):
        assert processor.tokenizer.decode(reply.chain.ids).endswith("<answer>")
        assert len(set(reply.chain.bullets)) == len(reply.chain.bullets) >= min(1, len(record) - 1)
        assert reply.matches == reply.chain.bullets and set(reply.matches) <= set(reply.query.findings)


@pytest.mark.parametrize("options", [{}, {"explain": False}, {"grounded": False}, {"seed": 1}])
def test_a_batch_gives_each_case_its_own_answer(ask, options):
    cases = [{"record": tiny.record(seed)} for seed in range(5)]
    for case, together in zip(cases, ask(cases, task="mortality", batch_size=3, **options), strict=True):
        alone = ask(**case, task="mortality", **options)
        assert_same(together, alone)
        assert alone["answer"] == ("Yes" if alone["probability"] >= 0.25 else "No")


def test_free_decoding_writes_what_generate_does(ask):
    inputs = ask.processor(text=[tiny.QUESTION], records=[tiny.record()])
    written = ask.model.generate(**inputs)[0, inputs["input_ids"].shape[1] :].tolist()
    (reply,) = ask.forward([ask.preprocess({"record": tiny.record()}, task="mortality")], grounded=False)
    assert reply.chain.ids == ask.processor.format.closed_chain(written)


def test_the_same_call_gives_the_same_result_and_leaves_the_random_state(ask):
    state = torch.get_rng_state()
    assert ask(**CASE) == ask(**CASE) and ask(**CASE, seed=3) == ask(**CASE, seed=3) != ask(**CASE, seed=4)
    assert torch.equal(torch.get_rng_state(), state)


def test_answers_of_several_tokens_are_scored_by_their_mean_log_likelihood():
    processor = tiny.processor(train_tokenizer([], 1))
    model, text = tiny.model(processor), processor.format
    prefix = text.prompt("Q", with_record=False) + text.chain()

    def likelihood(word):
        ids = torch.tensor([[*prefix, *text.encode(word)]])
        return -model(ids, labels=ids.where(torch.arange(ids.shape[1]) >= len(prefix), -100)).loss

    torch.testing.assert_close(answer_log_odds(model, text, [prefix], None)[0], likelihood("Yes") - likelihood("No"))


def test_a_seed_gives_the_same_answers_from_several_threads(ask):
    cases = [CASE | {"record": tiny.record(seed), "seed": 1, "grounded": seed % 2 == 0} for seed in range(12)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda case: ask(**case), cases)) == [ask(**case) for case in cases]


def test_yes_and_no_are_read_in_float32_under_autocast(model, processor):
    text, states = processor.format, torch.randn(5, 1, model.config.hidden_size) * 20
    logits = model.lm_head(states[:, 0])
    with torch.autocast("cpu", torch.bfloat16):
        log_odds = yes_no_log_odds(model, text, lambda _: states)
    torch.testing.assert_close(log_odds, logits[:, text.encode("Yes")[0]] - logits[:, text.encode("No")[0]])


def test_a_padded_batch_is_answered_in_float16(ask):
    cases = [{"record": tiny.record(seed), "task": "mortality"} for seed in (0, 4)]
    expected = [answer["probability"] for answer in ask(cases)]
    ask.model.half()
    assert [answer["probability"] for answer in ask(cases, seed=1)] == pytest.approx(expected, abs=0.02)


def test_calibrated_only_at_the_trained_point_and_on_a_record_that_it_can_read(ask):
    assert ask(**CASE, explain=False)["calibrated"] is True
    assert not ask(**CASE | {"prediction_time": tiny.START + timedelta(days=5)}, explain=False)["calibrated"]
    foreign = CASE["record"] + [tiny.event(1, "OTHER")] * 30
    assert not ask(**CASE | {"record": foreign}, explain=False)["calibrated"]


def test_questions(ask):
    record = {"record": tiny.record(), "prediction_time": tiny.CUT, "explain": False}
    assert ask(question=" will this patient DIE in hospital", **record) == ask(task="mortality", **record)
    assert ask(record["record"], task="mortality") == ask(record=record["record"], task="mortality")
    for unknown in ({"question": "Will it rain?"}, {"task": "sepsis"}):
        with pytest.raises(RecordError, match="mortality: Will this patient die"):
            ask(**unknown, **record)
    with pytest.raises(TypeError, match="no option explian"):
        ask(**CASE, explian=False)
    pretrained = EhrQuestionAnsweringPipeline(ask.model, processor=tiny.processor(open_questions=True))
    assert pretrained(question="Will it rain?", **record)["calibrated"] is False
