from dataclasses import replace

import pytest
import torch

from benchmarks.speed.grpo_step import PlainGrpoTrainer
from transformers_gloc.errors import InputError
from transformers_gloc.models.decoding import sample
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.grpo import make_trainer
from transformers_gloc.training.trainers import grpo, packing
from transformers_gloc.training.trainers.grpo import GlocEhrGRPOTrainer


@pytest.fixture
def build(tiny_run, tiny_recipe, tmp_path):
    def built(overrides=(), kind=GlocEhrGRPOTrainer):
        run = Workspace(load_recipe(tiny_recipe, ["grpo.attribution_share=0", *overrides]), tiny_run.out)
        model = run.load_model("sft")
        model.model.ehr_encoder.requires_grad_(False)
        made = make_trainer(run, model, tmp_path, 3, kind)
        made.current_gradient_accumulation_steps = 1
        made.model.train()
        # Make the record matter to every token, and the two models differ.
        for seed, model in enumerate((made.model, made.ref_model)):
            torch.manual_seed(seed)
            for name, parameter in model.named_parameters():
                if "_attn.attention" in name or "resampler" in name and parameter.ndim == 2:
                    parameter.data.normal_(std=0.5)
        return made

    return built


def prompts(trainer, *indices):
    return [trainer.train_dataset[index] for index in indices for _ in range(4)]


def memory_of(model, example):
    return model.model.encode_records(**pad_positions([example.positions]))


@torch.no_grad()
def own_log_probs(model, trainer, example, ids):
    prompt = example.prompt
    logits = model(torch.tensor([prompt + ids]), ehr_memory=memory_of(model, example)).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)


def test_each_completion_is_sampled_from_its_own_record_while_others_end(build, monkeypatch):
    trainer, seen = build(["grpo.temperature=0.7"]), []

    def draw_and_end_some(logits, uniforms):
        tokens = sample(logits, uniforms).clamp(min=3)
        tokens[len(seen) % 3 :: 5] = trainer.text.tokenizer.eos_token_id
        seen.append(logits.log_softmax(-1))
        return tokens

    monkeypatch.setattr(grpo, "sample", draw_and_end_some)
    batch = trainer._prepare_inputs(prompts(trainer, 0, 1))
    assert len(seen[0]) == 8 > len(seen[-1]) and len(set(batch["completion_mask"].sum(1).tolist())) > 2
    for row, (example,) in enumerate(batch["images"]):
        assert example.positions is trainer.train_dataset[row // 4]["positions"]
        written = batch["completion_ids"][row][batch["completion_mask"][row].bool()].tolist()
        assert trainer.text.tokenizer.eos_token_id not in written[:-1]
        for record, is_own in ((example, True), (trainer.examples[7 - row], False)):
            logits = own_log_probs(trainer.model, trainer, record, written) / 0.7
            logits[:, trainer.model.config.ehr_token_id] = -torch.inf
            steps = zip(logits.log_softmax(-1), seen, strict=False)
            matches = all(own.isclose(rows, atol=1e-3).all(1).any() for own, rows in steps)
            # A row of one or two tokens may begin as one of the other record's does.
            assert matches if is_own else not matches or len(written) < 3


def test_tokens_are_drawn_as_often_as_their_probability():
    torch.manual_seed(0)
    shares = torch.tensor([0, 0.2, 0, 0.7, 0.1, 0])
    drawn = sample(shares.log().expand(20_000, -1), torch.rand(20_000)).bincount(minlength=6) / 20_000
    torch.testing.assert_close(drawn, shares, atol=0, rtol=0.1)


@pytest.mark.parametrize("max_logits", [packing.MAX_LOGITS, 5000])
def test_the_reference_loss_and_gradients_are_those_of_the_plain_trainer(build, monkeypatch, max_logits):
    monkeypatch.setattr(packing, "MAX_LOGITS", max_logits)
    results = []
    for kind in (GlocEhrGRPOTrainer, PlainGrpoTrainer):
        trainer = build(["grpo={temperature: 0.8, soft_targets: 0.7}"], kind)
        text, row = trainer.text, trainer.train_dataset[1]
        row["positions"] = replace(row["positions"], asked=1, direction=1)
        written = [
            text.chain(["Sepsis", "Gout"], "Grave.") + text.ending(True),
            text.chain(["Sepsis", "Anemia"], "Mild.") + text.ending(False),
            text.chain(["Sepsis", "Gout"], "Cut short")[:-4],
            [*text.encode("No tag."), text.tokenizer.eos_token_id],
        ]
        monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, ids=written: (ids + ids[::-1], None, None))
        batch = trainer._generate_and_score_completions(prompts(trainer, 0, 1))
        (loss := trainer.compute_loss(trainer.model, batch)).backward()
        gradients = {name: weight.grad for name, weight in trainer.model.named_parameters() if weight.grad is not None}
        entropy = trainer._metrics["train"]["entropy"]
        results.append((batch["ref_per_token_logps"], batch["advantages"], loss, entropy, gradients))
    assert results[0][1].all()
    torch.testing.assert_close(*results, atol=2e-4, rtol=1e-3)


def test_accumulation_keeps_each_group_whole(build):
    trainer, seen = build(["grpo.batch_size=1", "grpo.trainer={gradient_accumulation_steps: 3}"]), []
    for trainer._step in range(3):
        seen += [example for (example,) in trainer._prepare_inputs(prompts(trainer, 0, 1, 2))["images"]]
    assert seen == trainer.examples and len(set(seen)) == 3


def test_a_sampling_setting_that_would_be_ignored_is_refused(build):
    with pytest.raises(InputError, match="whole distribution"):
        build(["grpo.trainer={top_k: 5}"])


def test_prompts_are_balanced_and_metadata_has_no_credit(build, tiny_run):
    trainer = build(["grpo.attribution_share=0.5"])
    assert len({(row["question"], row["label"]) for row in trainer.train_dataset}) == len(trainer.train_dataset) == 6
    visits = {concept.name for concept in tiny_run.vocabulary.concepts if concept.type == "visit"}
    credits = trainer.train_dataset[0]["findings"]
    assert visits and not visits & set(credits) and all(0 <= credit <= 1 for credit in credits.values())
