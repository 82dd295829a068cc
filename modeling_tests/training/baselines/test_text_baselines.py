import json

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModel, AutoTokenizer

from modeling_tests import tiny
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.predictions import read_predictions
from transformers_gloc.models.ehr_events import Timeline
from transformers_gloc.training.baselines import text, train_baselines
from transformers_gloc.training.baselines.embeddings import RecordEmbedder
from transformers_gloc.training.baselines.text import serialize
from transformers_gloc.training.baselines.zero_shot import INTRODUCTION, ZeroShotReader
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.settings import ZeroShot

RECORDS = ["Today:\n- Lactate, very high: 7 mmol/l\n- Sepsis\n- Anemia", "Today:\n- Gout"]
QUESTIONS = ["Will this patient die?", "Will this patient stay for a week or longer?"]


@pytest.fixture(scope="module")
def minilm():
    try:
        return snapshot_download(
            "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "model.safetensors", "*.txt"]
        )
    except OSError as error:
        pytest.skip(f"MiniLM could not be downloaded: {error}")


@pytest.fixture
def backbone(tiny_run, monkeypatch):
    """A small language model, loaded in float32 so that results can be compared closely."""
    monkeypatch.setattr(text, "has_bf16", lambda: False)
    return tiny_run.backbone


def test_a_record_is_written_once_a_concept_with_the_latest_first():
    midnight = -tiny.START.hour
    record = [
        {"time": tiny.START.replace(year=tiny.START.year - 60), "code": "MEDS_BIRTH"},
        tiny.event(midnight - 200, "HOSPITAL_ADMISSION"),
        tiny.event(midnight - 199, "LACTATE", 0.1),
        tiny.event(midnight - 198, "GOUT"),
        tiny.event(midnight + 1, "HOSPITAL_ADMISSION"),
        tiny.event(midnight + 2, "LACTATE", 1.5),
        tiny.event(midnight + 3, "SEPSIS"),
        tiny.event(midnight + 4, "SODIUM", 140),
        tiny.event(midnight + 25, "SEPSIS"),
        tiny.event(midnight + 26, "LACTATE", 6.1),
        tiny.event(midnight + 40, "ANEMIA"),
    ]
    vocabulary = tiny.vocabulary()
    events = Timeline.of(record, vocabulary).at(record[-2]["time"]).events
    assert serialize(events, vocabulary).splitlines() == [
        "Patient:",
        "- Age, typical for the cohort: 60",
        "Today:",
        "- Lactate, very high for the cohort: 6.1 mmol/l (1.5 to 6.1)",
        "- Sepsis",
        "Yesterday:",
        "- Sodium, normal: 140 mmol/l",
        "- Admission",
        "10 days ago:",
        "- Gout",
    ]


def plainly(reader, record, question):
    """One prompt with no padding and no shared cache."""
    encode, model = reader.text.encode, reader.model
    ids = [*reader.text.before, *encode(INTRODUCTION), *encode(record)[: reader.settings.max_tokens]]
    ids += [*encode(f"\n\n{question} {reader.instruction}"), *reader.text.after]
    if reader.chain_tokens:
        chain = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=reader.chain_tokens)[0, len(ids) :]
        ids += encode(reader.tokenizer.decode(chain, skip_special_tokens=True).partition("<answer>")[0])
    logits = model(torch.tensor([[*ids, *encode("<answer>")]])).logits[0, -1]
    return (logits[encode("Yes")[0]] - logits[encode("No")[0]]).item()


@pytest.mark.parametrize(("chain_of_thought", "max_tokens"), [(False, 8192), (True, 8192), (False, 3)])
def test_a_batch_with_a_shared_cache_scores_as_each_prompt_alone(backbone, chain_of_thought, max_tokens):
    reader = ZeroShotReader(ZeroShot(model=backbone, max_tokens=max_tokens, max_new_tokens=6), chain_of_thought)
    expected = [[plainly(reader, record, question) for record in RECORDS] for question in QUESTIONS]
    np.testing.assert_allclose(reader.log_odds(RECORDS, QUESTIONS), expected, atol=1e-4)


def test_the_answer_that_a_chain_ends_with_is_cut_off_before_scoring(backbone, monkeypatch):
    reader = ZeroShotReader(ZeroShot(model=backbone), chain_of_thought=True)

    def score(reply):
        ids = torch.tensor([reader.text.encode(reply)])
        monkeypatch.setattr(reader.model, "generate", lambda input_ids, **_: torch.cat([input_ids, ids], dim=1))
        return reader.log_odds(RECORDS[:1], QUESTIONS[:1]).item()

    assert score("Sepsis. <answer>Yes</answer>") == score("Sepsis. <answer>No") == score("Sepsis. ") != score("Gout. ")


def test_a_chain_too_long_for_the_context_is_refused(backbone):
    with pytest.raises(InputError, match="max_new_tokens"):
        ZeroShotReader(ZeroShot(model=backbone, max_new_tokens=10**6), True).log_odds(RECORDS, QUESTIONS)


def test_a_model_that_cannot_be_loaded_names_its_setting(tmp_path):
    with pytest.raises(InputError, match="baselines.zero_shot.model"):
        ZeroShotReader(ZeroShot(model=str(tmp_path)), False)


def test_a_chat_model_tells_yes_from_no(smollm2):
    reader = ZeroShotReader(ZeroShot(model=smollm2), chain_of_thought=False)
    assert reader.tokenizer.batch_decode([[token] for token in reader.answer_ids]) == ["Yes", "No"]
    assert reader.tokenizer.decode(reader.text.after).endswith("assistant\n")
    assert len(set(reader.log_odds(RECORDS, QUESTIONS).ravel())) == 4


def test_a_long_record_is_read_past_the_window_and_up_to_the_limit(minilm):
    embed, start = RecordEmbedder(minilm, max_tokens=512), "Sepsis. " * 100
    assert embed.window == 256
    assert not np.allclose(embed(start + "Gout"), embed(start + "Anemia"))
    assert np.array_equal(embed(start * 2 + "Gout"), embed(start * 2 + "Anemia"))


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": False, "pooling_mode_lasttoken": True}, lambda states: states[-1]),
        ({"pooling_mode": "cls"}, lambda states: states[0]),
    ],
)
def test_an_embedding_model_is_pooled_as_its_files_say(backbone, tmp_path, pooling, pool):
    model, tokenizer = AutoModel.from_pretrained(backbone), AutoTokenizer.from_pretrained(backbone)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    if pooling:
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    expected = pool(model(**tokenizer(RECORDS[0], return_tensors="pt")).last_hidden_state[0].detach())
    np.testing.assert_allclose(RecordEmbedder(str(tmp_path), 8192)(RECORDS[0]), expected / expected.norm(), atol=1e-5)


def test_the_text_baselines_answer_their_samples(tiny_run, tiny_recipe, backbone, tmp_path):
    settings = {
        "systems": ["text_embeddings", "zero_shot_direct", "zero_shot_cot"],
        "text_embeddings": {"model": backbone, "max_tokens": 128, "held_out_cases": 6},
        "zero_shot": {"model": backbone, "max_new_tokens": 3, "batch_size": 2, "direct_cases": 5, "cot_cases": 3},
    }
    train_baselines(Workspace(load_recipe(tiny_recipe, flags={"baselines": settings}), tiny_run.out), tmp_path)
    predictions = read_predictions(tmp_path) | read_predictions(tiny_run.out / "predictions")
    for task in tiny_run.dataset.tasks:
        tables = [predictions[system][task] for system in ["direct", *settings["systems"]]]
        cases = [{tuple(row.values())[:3] for row in table.to_pylist()} for table in tables]
        assert cases[0] > cases[1] > cases[2] > cases[3]
        assert [len(set(table["predicted_boolean_probability"].to_pylist())) for table in tables[1:]] == [6, 5, 3]
