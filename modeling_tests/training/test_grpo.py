import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import GRPOTrainer

from transformers_gloc.models.answer_scoring import answer_log_odds
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.grpo import make_trainer


@pytest.fixture
def trainer(tiny_run, tmp_path):
    model = tiny_run.load_model("sft")
    model.model.ehr_encoder.requires_grad_(False)
    built = make_trainer(tiny_run, model, tmp_path, steps=3)
    built.current_gradient_accumulation_steps = 1
    built.model.train()
    return built


def memory_of(model, example):
    return model.model.encode_records(**pad_positions([example.positions()]))


@torch.no_grad()
def own_log_probs(model, trainer, example, ids):
    prompt = trainer.text.prompt(example.question)
    logits = model(torch.tensor([prompt + ids]), ehr_memory=memory_of(model, example)).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


def test_each_completion_is_sampled_and_scored_with_its_own_record(trainer):
    # Make the record matter to every token, and the two models differ.
    for seed, model in enumerate((trainer.model, trainer.ref_model)):
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "_attn.attention" in name or "resampler" in name and parameter.ndim == 2:
                parameter.data.normal_(std=0.5)
    trainer.generation_config.top_k = trainer.generation_kwargs["top_k"] = 1
    batch = trainer._prepare_inputs([{"prompt": str(key)} for key in (0, 1) for _ in range(4)])
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    policy, *_ = trainer._get_per_token_logps_and_entropies(
        trainer.model, ids, mask, batch["completion_ids"].shape[1], images=batch["images"]
    )
    keys = [trainer.examples.index(example) for (example,) in batch["images"]]
    assert sorted(keys) == [0] * 4 + [1] * 4
    for row, key in enumerate(keys):
        written = batch["completion_ids"][row][batch["completion_mask"][row].bool()].tolist()
        steps = range(len(written))
        own = own_log_probs(trainer.model, trainer, trainer.examples[key], written)
        reference = own_log_probs(trainer.ref_model, trainer, trainer.examples[key], written)
        other = own_log_probs(trainer.model, trainer, trainer.examples[1 - key], written)
        assert own.index_fill(1, torch.tensor(trainer.model.config.ehr_token_id), -99).argmax(-1).tolist() == written
        torch.testing.assert_close(policy[row, steps], own[steps, written], atol=1e-3, rtol=0)
        torch.testing.assert_close(
            batch["ref_per_token_logps"][row, steps], reference[steps, written], atol=1e-3, rtol=0
        )
        assert (other - own)[steps, written].abs().max() > 0.01


def test_the_loss_is_trls_plus_the_answer_sufficiency_and_replay_losses(trainer):
    text, model = trainer.text, trainer.model
    batch = trainer._prepare_inputs([{"prompt": str(key)} for key in (0, 1) for _ in range(4)])
    chain = text.chain(["Sepsis"], "Grave.")
    batch["completion_ids"] = torch.tensor([chain + text.ending(True)] * 8)
    batch["completion_mask"] = torch.ones_like(batch["completion_ids"])
    batch["ref_per_token_logps"] = torch.full(batch["completion_ids"].shape, -5.0)
    expected = GRPOTrainer.compute_loss(trainer, model, batch)
    for (example,) in batch["images"]:
        prompt, memory = text.prompt(example.question), memory_of(model, example)
        bullets_alone = text.prompt(example.question, with_record=False) + text.chain(["Sepsis"])
        for weight, prefix, record in [
            (1, prompt + chain, memory),
            (0.5, bullets_alone, None),
            (1, prompt + text.chain(), memory),
        ]:
            log_odds = answer_log_odds(model, text, [prefix], record)
            expected = expected + weight / 8 * binary_cross_entropy_with_logits(
                log_odds, torch.tensor([1.0 * example.label])
            )
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected, atol=1e-4, rtol=1e-4)


def test_prompts_are_balanced_and_metadata_has_no_credit(trainer, tiny_run):
    assert len({(example.question, example.label) for example in trainer.examples}) == len(trainer.examples) == 6
    visits = {concept.name for concept in tiny_run.vocabulary.concepts if concept.type == "visit"}
    credits = trainer.examples[0].credits()
    assert visits and not visits & set(credits) and all(0 <= credit <= 1 for credit in credits.values())
