import torch

from modeling_tests import tiny
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.stages.encoder import EncoderForPretraining


def records(processor, seeds):
    return pad_positions([processor.positions(processor.cut(tiny.record(seed)).events) for seed in seeds])


def test_computing_the_masked_positions_alone_gives_the_loss_and_gradients_of_computing_all(processor, monkeypatch):
    model = EncoderForPretraining(tiny.model(processor, ehr_num_hidden_layers=2).config, 0.1, 1).eval()
    inputs = records(processor, range(5))
    is_masked = inputs["ehr_attention_mask"] & (torch.rand(inputs["ehr_input_ids"].shape) < 0.4)
    labels, forward, results = inputs["ehr_input_ids"].where(is_masked, -100), model.ehr_encoder.forward, []
    for encode in (forward, lambda wanted, **ehr: forward(**ehr).take_along_dim(wanted[..., None], 1)):
        monkeypatch.setattr(model.ehr_encoder, "forward", encode)
        loss = model(labels, inputs["ehr_values"], **inputs)["loss"]
        results.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    torch.testing.assert_close(*results)


def test_several_threads_give_the_same_gradients_each_time(processor):
    model, inputs, threads = tiny.model(processor), records(processor, [*range(5)] * 2000), torch.get_num_threads()
    direction = torch.randn(10_000, model.config.local_memory_size, model.config.hidden_size)

    def gradient():
        states = model.model.encode_records(**inputs).local_states
        return torch.autograd.grad((states * direction).sum(), model.model.embed_tokens.weight)[0]

    torch.set_num_threads(4)
    try:
        first = gradient()
        assert all(torch.equal(first, gradient()) for _ in range(4))
    finally:
        torch.set_num_threads(threads)


def test_the_sampled_softmax_estimates_the_whole_one(processor, monkeypatch):
    model = EncoderForPretraining(tiny.model(processor, ehr_vocab_size=20_000).config, 0).eval()
    inputs = records(processor, range(5))
    labels = inputs["ehr_input_ids"].where(inputs["ehr_attention_mask"], -100)
    sampled = model(labels, **inputs)["loss"].item()
    monkeypatch.setattr("transformers_gloc.training.stages.encoder.SAMPLED_TOKENS", 20_000)
    whole = model(labels, **inputs)["loss"].item()
    assert sampled != whole and abs(sampled - whole) < 0.1
