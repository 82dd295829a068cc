import pytest
import torch
from transformers import TrainerControl, TrainerState, TrainingArguments

from modeling_tests import tiny
from transformers_gloc.models import GlocEhrForCausalLM
from transformers_gloc.models.answer_scoring import answer_log_odds
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.grounded_decoding import write_chains
from transformers_gloc.models.response_format import ResponseFormat
from transformers_gloc.training.settings import ModelLoop
from transformers_gloc.training.standardization import standardize
from transformers_gloc.training.trainers import GlocEhrSFTCollator
from transformers_gloc.training.trainers.loop import StopEarly, part_of, training_only


@pytest.fixture
def batch(processor):
    row = {
        "task": "mortality",
        "label": True,
        "evidence": ["Sepsis", "Lactate, high for the cohort"],
        "reasoning": "So.",
    }
    return GlocEhrSFTCollator(processor)([row | {"record": tiny.record(seed)} for seed in range(4)])


def inputs_of(batch):
    return {name: value for name, value in batch.items() if name not in ("marked", "examples", "labels")}


def pull_of_the_local_route(processor, batch, loudness, standardized):
    """How far it moves the logits of a backbone whose hidden states are `loudness` times as large as usual."""
    model = tiny.model(processor, standardized=standardized)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data *= loudness
    if standardized:
        standardize(model, batch)
    with torch.no_grad(), model.model.without_routes("local"):
        closed = model(**inputs_of(batch)).logits
    return ((model(**inputs_of(batch)).logits - closed)[:, -10:].norm() / closed[:, -10:].norm()).item()


def test_the_record_is_heard_however_large_the_hidden_states_are(processor, batch):
    assert pull_of_the_local_route(processor, batch, 1e5, standardized=False) < 0.05
    assert pull_of_the_local_route(processor, batch, 1e5, standardized=True) > 0.2


def test_the_measured_statistics_are_saved(processor, batch, tmp_path):
    standardize(model := tiny.model(processor, standardized=True), batch)
    model.save_pretrained(tmp_path)
    loaded = GlocEhrForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(**inputs_of(batch)).logits, model(**inputs_of(batch)).logits)


@pytest.mark.parametrize("settings", [{"train": ["backbone"]}, {"lora_rank": 2}])
def test_frozen_blocks_do_not_learn(model, settings):
    with training_only(model, ModelLoop(frozen_blocks=1, **settings)):
        names = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert {part_of(name) for name in names} == {"backbone"} and any(".layers.1." in name for name in names)
    assert not [name for name in names if ".layers.0." in name or "embed_tokens" in name]


@pytest.mark.parametrize("grounded", [True, False])
def test_the_answer_where_decoding_ends_is_that_of_the_whole_chain(processor, model, grounded):
    records = [processor.positions(processor.cut(tiny.record(seed)).events) for seed in range(5)]
    text, memory = processor.format, model.model.encode_records(**pad_positions(records))
    prompts, findings = [text.prompt(tiny.QUESTION)] * 5, [each.findings(processor.vocabulary) for each in records]
    chains = write_chains(model, text, prompts, memory, findings if grounded else None, 40, range(5))
    whole = answer_log_odds(model, text, [prompts[0] + chain.ids for chain in chains], memory)
    assert [chain.log_odds for chain in chains] == pytest.approx(whole.tolist(), abs=1e-4)


def test_a_template_loses_its_own_system_prompt(smollm2):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    kept, left_out = (tokenizer.decode(ResponseFormat(tokenizer, 0, keep).prompt("Why?")) for keep in (True, False))
    assert (
        "helpful" in kept and "helpful" not in left_out and left_out.endswith("Why?<|im_end|>\n<|im_start|>assistant\n")
    )


@pytest.mark.parametrize(("step", "stops"), [(39, False), (40, True)])
def test_a_loop_stops_after_patience_worse_checkpoints(tmp_path, step, stops):
    arguments, control = TrainingArguments(tmp_path, eval_steps=10, use_cpu=True), TrainerControl()
    StopEarly(2).on_step_begin(arguments, TrainerState(global_step=step, best_global_step=20), control)
    assert control.should_training_stop == stops
