import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

from modeling_tests import tiny
from transformers_gloc.models import GlocEhrConfig, GlocEhrForCausalLM
from transformers_gloc.models.modeling_ehr_memory import Selection
from transformers_gloc.models.modeling_gloc_ehr import pop_ehr_inputs

QUESTIONS = [tiny.QUESTION, "And a much longer question, to pad the other?"]
RECORDS = [tiny.record(0), tiny.record(4)]


def close(first, second):
    torch.testing.assert_close(first, second, atol=2e-4, rtol=1e-4)


@pytest.fixture
def batch(processor):
    return processor(text=QUESTIONS, records=RECORDS)


def test_with_no_record_it_is_a_random_qwen3(tmp_path):
    backbone = Qwen3ForCausalLM(Qwen3Config(vocab_size=50, **tiny.BACKBONE)).eval()
    for layer in backbone.model.layers:
        torch.nn.init.normal_(layer.self_attn.q_norm.weight)
    backbone.save_pretrained(tmp_path)
    model = GlocEhrForCausalLM.from_backbone(tmp_path, ehr_vocab_size=9, **tiny.EHR)
    ids = torch.randint(50, (2, 7))
    assert isinstance(model, Qwen3ForCausalLM) and isinstance(model.config, Qwen3Config)
    torch.testing.assert_close(model(ids).logits[..., :50], backbone(ids).logits)


def test_with_no_record_it_is_smollm2_and_with_one_it_generates(smollm2):
    processor = tiny.processor(AutoTokenizer.from_pretrained(smollm2))
    model = GlocEhrForCausalLM.from_backbone(smollm2, **tiny.EHR, **processor.model_settings())
    backbone = AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    inputs = processor(text=["What does a high lactate mean?"])
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits[..., : backbone.vocab_size], backbone(**inputs).logits)
    inputs = processor(text=[tiny.QUESTION], records=[tiny.record()])
    assert model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_the_default_config_has_the_papers_shapes():
    with torch.device("meta"):
        base = GlocEhrForCausalLM(GlocEhrConfig()).model
    assert [index for index, layer in enumerate(base.layers) if layer.global_attn] == [12, 14, 16, 18, 20, 22]
    assert [index for index, layer in enumerate(base.layers) if layer.local_attn] == [23, 25, 27]
    assert len(base.layers) == 28 and base.layers[12].global_attn.gate.shape == (1,)
    assert base.ehr_encoder.descriptions.shape == (20561, 2048)
    assert base.ehr_encoder.id_embedding.weight.shape == (20561, 768)
    assert [layer.attention.num_heads for layer in base.ehr_encoder.layers] == [12] * 8
    assert [layer.attention.num_heads for layer in base.resampler.layers] == [16] * 4
    assert base.resampler.queries.weight.shape == (64, 2048)
    assert (base.config.local_memory_size, base.config.gate_init) == (64, -2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"local_layers": [28]}, "after block 28"),
        ({"ehr_num_attention_heads": 7}, "no multiple"),
        ({"local_memory_size": 0}, "at least 1"),
        ({"format_version": 99}, "Upgrade"),
    ],
)
def test_an_impossible_config_fails_at_construction(settings, message):
    with pytest.raises(ValueError, match=message):
        GlocEhrConfig(**settings)


def test_saved_is_loaded(model, batch, tmp_path):
    model.model.layers[2].local_attn.gate.data.fill_(1.25)
    model.save_pretrained(tmp_path)
    loaded = GlocEhrForCausalLM.from_pretrained(tmp_path)
    assert loaded.model.layers[2].local_attn.gate.item() == 1.25
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)


@pytest.mark.parametrize("pool_events", [True, False])
def test_padded_is_alone(pool_events):
    processor = tiny.processor(pool_events=pool_events)
    model = tiny.model(processor)
    together = model(**processor(text=QUESTIONS, records=RECORDS)).logits
    for row, (question, record) in enumerate(zip(QUESTIONS, RECORDS, strict=True)):
        alone = model(**processor(text=[question], records=[record])).logits[0]
        close(together[row, -len(alone) :], alone)


def test_eager_is_sdpa(model, batch):
    is_text = batch["attention_mask"].bool()
    assert model.config._attn_implementation == "sdpa"
    sdpa = model(**batch).logits[is_text]
    model.set_attn_implementation("eager")
    assert model.model.resampler.layers[0].attention.config._attn_implementation == "eager"
    close(model(**batch).logits[is_text], sdpa)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_cached_is_uncached(model, batch, cache):
    options = {"min_new_tokens": 5, "max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    cached = model.generate(**batch, cache_implementation=cache, **options)
    close(torch.stack(cached.logits), torch.stack(model.generate(**batch, use_cache=False, **options).logits))


def test_a_forward_pass_hands_on_its_cache(model, processor):
    inputs = processor(text=[tiny.QUESTION], records=RECORDS[:1])
    memory, ids = model.model.encode_records(**pop_ehr_inputs(inputs)), inputs["input_ids"]
    cache = model(ids[:, :-1], ehr_memory=memory).cache
    close(model(ids[:, -1:], cache=cache, ehr_memory=memory).logits, model(ids, ehr_memory=memory).logits[:, -1:])


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}])
def test_a_padded_batch_generates_what_each_row_does_alone(model, processor, batch, options):
    options = {"min_new_tokens": 6, "max_new_tokens": 6, **options}
    pairs = zip(QUESTIONS, RECORDS, strict=True)
    alone = [model.generate(**processor(text=[q], records=[record]), **options)[:, -6:] for q, record in pairs]
    assert model.generate(**batch, **options)[:, -6:].tolist() == torch.cat(alone).tolist()


@pytest.mark.parametrize("options", [{"do_sample": True, "num_return_sequences": 4}, {"num_beams": 4}])
def test_generate_encodes_each_record_once(model, batch, options):
    encoded, projected = [], []
    model.model.ehr_encoder.register_forward_hook(lambda _, __, states: encoded.append(len(states)))
    model.model.layers[2].local_attn.attention.kv_proj.register_forward_hook(
        lambda *call: projected.append(len(call[2]))
    )
    model.generate(**batch, min_new_tokens=5, max_new_tokens=5, **options)
    assert encoded == projected == [2]


def test_the_placeholder_is_never_sampled(model, batch):
    bias = [[[model.config.ehr_token_id], 100.0]]
    written = model.generate(**batch, do_sample=True, min_new_tokens=4, max_new_tokens=4, sequence_bias=bias)[:, -4:]
    assert model.config.ehr_token_id not in written


def test_the_inserted_memory_attends_both_ways_and_text_is_causal(model, processor):
    model.set_attn_implementation("eager")
    weights = model(**processor(text=[tiny.QUESTION], records=RECORDS[:1]), output_attentions=True).attentions[0][0, 0]
    expected = torch.ones_like(weights).tril().bool()
    expected[:3, :3] = True
    assert torch.equal(weights > 0, expected)


def test_a_placeholder_without_its_record_fails(model, batch):
    with pytest.raises(ValueError, match="no record"):
        model(batch["input_ids"])
    with pytest.raises(ValueError, match="needs 3 <EMR>"):
        model(**{**batch, "input_ids": batch["input_ids"][:, -2:], "attention_mask": None})


@pytest.mark.parametrize("route", ["global", "local"])
def test_a_route_that_is_off_is_a_gate_of_minus_30(model, batch, route):
    is_text = batch["attention_mask"].bool()
    opened = model(**batch).logits[is_text]
    with model.model.without_routes(route):
        closed = model(**batch).logits[is_text]
    assert not torch.allclose(opened, closed, atol=1e-2)
    close(model(**batch).logits[is_text], opened)
    for name, parameter in model.named_parameters():
        if name.endswith(f"{route}_attn.gate"):
            parameter.data.fill_(-30)
    close(model(**batch).logits[is_text], closed)


def test_selection(model, batch):
    inputs = pop_ehr_inputs(batch)
    hard = model.model.encode_records(**inputs)
    scores = hard.selector_logits.masked_fill(~inputs["ehr_attention_mask"], -torch.inf)
    assert torch.equal(hard.local_positions, scores.topk(4).indices)
    left_out = inputs["ehr_attention_mask"].scatter(1, hard.local_positions, False)
    forced = model.model.encode_records(Selection(size=1, forced=left_out), **inputs)
    assert left_out.gather(1, forced.local_positions).all()
    barred = model.model.encode_records(Selection(barred=~left_out), **inputs)
    assert torch.equal(left_out.gather(1, barred.local_positions), barred.local_mask)


@pytest.mark.parametrize("soft", [True, False])
def test_the_scorer_gets_a_gradient_from_soft_selection_only(model, batch, soft):
    memory = model.model.encode_records(Selection(soft=soft), **pop_ehr_inputs(batch))
    model(**batch, ehr_memory=memory).logits[:, -1, 9].sum().backward()
    gradient = model.model.selector.scorer[0].weight.grad
    assert (gradient is not None and gradient.abs().max() > 1e-4) == soft


def test_checkpointing_gives_the_same_gradients(model, batch):
    gradients = []
    model.model.ehr_encoder.requires_grad_(False)
    for _ in range(2):
        model.train().zero_grad()
        model(**batch).logits[:, -1, 9].sum().backward()
        gradients.append(model.model.resampler.queries.weight.grad.clone())
        model.activation_checkpointing_enable()
    close(*gradients)
