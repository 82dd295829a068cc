"""The trainers as a user calls them: with rows of records, and no run folder."""

import runpy
from pathlib import Path

import pandas as pd
import pytest
import torch
from datasets import Dataset

from modeling_tests import checkpoints, tiny
from transformers_gloc.errors import InputError
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.training.trainers import (
    GlocEhrGRPOConfig,
    GlocEhrGRPOTrainer,
    GlocEhrSFTConfig,
    GlocEhrSFTTrainer,
)

QUIET = {"report_to": "none", "bf16": False, "disable_tqdm": True, "save_strategy": "no"}
CASE = {"task": "mortality", "prediction_time": tiny.CUT}


@pytest.fixture
def checkpoint(tmp_path):
    return checkpoints.saved(tmp_path / "checkpoint", checkpoints.gloc_ehr())


def rows(as_record=list):
    """The answer is Yes where the record has sepsis."""
    records = [[{"numeric_value": None, "unit": None} | event for event in tiny.record(seed)] for seed in (0, 1)]
    return [
        CASE | {"record": as_record(record), "label": label}
        for record, label in zip(records, ("No", "Yes"), strict=True)
    ]


@pytest.mark.parametrize("dataset", [rows(pd.DataFrame), Dataset.from_list(rows())], ids=["list", "Dataset"])
def test_sft_learns_the_labels_and_saves_an_uncalibrated_checkpoint(checkpoint, tmp_path, dataset):
    args = GlocEhrSFTConfig(tmp_path / "tuned", max_steps=20, learning_rate=0.01, **QUIET)
    trainer = GlocEhrSFTTrainer(checkpoint, args, train_dataset=dataset, eval_dataset=dataset)
    trainer.train()
    trainer.save_model()
    before, after = load_pipeline(checkpoint), load_pipeline(tmp_path / "tuned")
    without, with_sepsis = after([CASE | {"record": row["record"]} for row in rows()])
    assert without["probability"] < 0.15 < 0.4 < with_sepsis["probability"] and not with_sepsis["calibrated"]
    torch.testing.assert_close(*(ask.model.model.ehr_encoder.state_dict() for ask in (before, after)))
    assert trainer.evaluate()["eval_loss"] < trainer.state.log_history[0]["loss"]


def test_grpo_follows_a_users_reward_which_gets_the_datasets_columns(checkpoint, tmp_path):
    seen = []

    def likes_a_letter(completions, letter, findings, **_):
        seen.append((letter, ["Sepsis" in found for found in findings]))
        return [sum(map(text.__contains__, own)) for text, own in zip(completions, letter, strict=True)]

    dataset = [row | {"letter": letters, "label": None} for row, letters in zip(rows(), ("e", "ee"), strict=True)]
    no_labels = {"answer_weight": 0, "sufficiency_weight": 0, "replay_weight": 0}
    sizes = {"max_steps": 12, "num_generations": 16, "max_completion_length": 1, "logging_steps": 4}
    sizes |= {"per_device_train_batch_size": 32, "per_device_eval_batch_size": 16}
    args = GlocEhrGRPOConfig(tmp_path, learning_rate=0.01, **sizes, **no_labels, **QUIET)
    trainer = GlocEhrGRPOTrainer(checkpoint, likes_a_letter, args, Dataset.from_list(dataset), dataset)
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    assert trainer.evaluate()["eval_reward"] > before + 0.5
    assert all(has_sepsis == [own == "ee" for own in letters] for letters, has_sepsis in seen)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"label": "maybe"}, "not 'maybe'"), ({"label": None}, "`label`"), ({"record": None}, "`record`")],
)
def test_a_row_that_cannot_be_read_is_named(checkpoint, tmp_path, change, message):
    dataset = [row | change for row in rows()]
    for trainer in (
        GlocEhrSFTTrainer(checkpoint, GlocEhrSFTConfig(tmp_path, **QUIET), train_dataset=dataset),
        GlocEhrGRPOTrainer(checkpoint, args=GlocEhrGRPOConfig(tmp_path, **QUIET), train_dataset=dataset),
    ):
        with pytest.raises(InputError, match=message):
            trainer.train()


def test_the_example_trains_a_runs_model_with_its_own_reward(tiny_run, tmp_path):
    example = runpy.run_path(Path(__file__).parents[3] / "examples" / "train_with_your_own_reward.py")
    trainer = example["main"](tiny_run.out, tmp_path, steps=2)
    assert "rewards/cites_abnormal_results/mean" in trainer.state.log_history[-1]
    before, after = (load_pipeline(folder).model.lm_head.weight for folder in (tiny_run.out, tmp_path))
    assert not torch.equal(before, after)
