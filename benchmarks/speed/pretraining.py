"""Encoder pre-training at one position an event, against `BertForMaskedLM` of the same size on padded batches.

Both take full steps, with AdamW and in float32, on the same masked records, and the time includes making the batches.
BERT's come in the order drawn, padded to their longest record. It has no attention dropout, as the encoder has none.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn
from transformers import BertConfig, BertForMaskedLM

from transformers_gloc.models import GlocEhrConfig
from transformers_gloc.training.examples.sampling import BUCKETS, draw
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.encoder import EncoderForPretraining, collate_masked

from .inputs import EVENTS, best_seconds, workspaces

SETTINGS = [f"vocabulary={{pool_events: false, max_positions: {EVENTS}}}", "backbone.max_steps=0"]
#: Records a batch. The long ones take fewer, for the benchmark's time.
BATCH_SIZES = {"physionet2012": 16, "simulated_2048": 2}


def bert_like(config: GlocEhrConfig) -> BertForMaskedLM:
    return BertForMaskedLM(
        BertConfig(
            vocab_size=config.ehr_vocab_size,
            hidden_size=config.ehr_hidden_size,
            num_hidden_layers=config.ehr_num_hidden_layers,
            num_attention_heads=config.ehr_num_attention_heads,
            intermediate_size=4 * config.ehr_hidden_size,
            max_position_embeddings=EVENTS,
            type_vocab_size=config.ehr_num_types,
            hidden_dropout_prob=config.ehr_dropout,
            attention_probs_dropout_prob=0,
        )
    )


def as_bert_inputs(batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    names = {"input_ids": "ehr_input_ids", "token_type_ids": "ehr_type_ids", "attention_mask": "ehr_attention_mask"}
    return {"labels": batch["labels"], **{name: batch[ours] for name, ours in names.items()}}


def training(model: nn.Module, pairs: list, size: int, collate: Callable, device: str) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-4, fused=True)

    def train() -> None:
        for start in range(0, len(pairs), size):
            batch = {name: tensor.to(device) for name, tensor in collate(pairs[start : start + size]).items()}
            model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def compare_on(workspace: Workspace, size: int, layers: int, device: str) -> dict:
    config, stays, settings = workspace.config(summary=False), workspace.store.stays("train"), workspace.recipe.encoder
    config.ehr_num_hidden_layers, collate = layers, partial(collate_masked, workspace)
    drawn = draw(stays, BUCKETS * size, workspace.recipe.seed, lambda case: case.task)
    scheduled = workspace.schedule(stays, settings.model_copy(update={"batch_size": size}), BUCKETS)
    assert set(drawn) == set(scheduled)
    jobs = {
        "ours": training(EncoderForPretraining(config, settings.contrast_weight), scheduled, size, collate, device),
        "peer": training(bert_like(config), drawn, size, lambda pairs: as_bert_inputs(collate(pairs)), device),
    }
    events = collate(drawn)["ehr_attention_mask"].sum().item()
    rates = {name: events / seconds for name, seconds in best_seconds(jobs, 2, device).items()}
    what = f"Pre-training, against BERT (width {config.ehr_hidden_size}, depth {layers})"
    return {"what": what, **rates, "unit": "events/s", "ratio": rates["ours"] / rates["peer"]}


def compare(scratch: Path, device: str) -> list[dict]:
    """With the encoder of recipe `cpu`, and with four times its depth, where sparing the last layer counts for less."""
    return [
        {"records": records, **compare_on(workspace, BATCH_SIZES[records], layers, device)}
        for records, workspace in workspaces(scratch, "cpu", SETTINGS, "backbone", "pretraining").items()
        for layers in (workspace.recipe.encoder.num_layers, 4 * workspace.recipe.encoder.num_layers)
    ]
