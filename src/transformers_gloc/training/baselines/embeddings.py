"""Frozen text embeddings of the serialized record, with a linear head."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.preprocessing import StandardScaler
from transformers import AutoModel
from transformers.utils import cached_file

from ...progress import progress
from ..runner.workspace import Workspace
from .cases import Results, held_out_cases, known_cases
from .linear import regress
from .text import context_length, load_frozen, serialize


class RecordEmbedder:
    """An embedding model, pooled as its sentence-transformers files say, and else by the mean of its states."""

    def __init__(self, name: str, max_tokens: int):
        self.model, self.tokenizer = load_frozen(AutoModel, name, "baselines.text_embeddings.model")
        self.max_tokens = max_tokens
        trained_length = _side_file(name, "sentence_bert_config.json").get("max_seq_length") or max_tokens
        self.window = min(max_tokens, trained_length, context_length(self.model, self.tokenizer))
        pooling = _side_file(name, "1_Pooling/config.json")
        modes = {pooling.get("pooling_mode"), *(key for key, is_on in pooling.items() if is_on is True)}
        self.position = None
        if modes & {"cls", "pooling_mode_cls_token"}:
            self.position = 0
        elif modes & {"lasttoken", "pooling_mode_lasttoken"}:
            self.position = -1

    @torch.no_grad()
    def __call__(self, text: str) -> np.ndarray:
        """A unit vector. A text longer than the model's window is read in parts, each weighed by its length."""
        windows = self.tokenizer(
            text, truncation=True, max_length=self.window, return_overflowing_tokens=True, split_special_tokens=True
        )
        total = torch.zeros(())
        for ids in windows["input_ids"][: self.max_tokens // self.window]:
            states = self.model(torch.tensor([ids], device=self.model.device)).last_hidden_state[0].float().cpu()
            total = total + len(ids) * (states.mean(0) if self.position is None else states[self.position])
        return torch.nn.functional.normalize(total, dim=0).numpy()


def _side_file(name: str, file: str) -> dict[str, Any]:
    try:
        path = cached_file(name, file)
    except OSError:
        return {}
    return json.loads(Path(path).read_text(encoding="utf-8")) if path else {}


def run_text_embeddings(workspace: Workspace, tasks: list[str]) -> Results:
    recipe, settings = workspace.recipe, workspace.recipe.baselines.text_embeddings
    embed = RecordEmbedder(settings.model, settings.max_tokens)
    vectors: dict[int, np.ndarray] = {}
    for task in tasks:
        known = known_cases(workspace, task, settings.training_cases or sys.maxsize)
        held_out = held_out_cases(workspace, task, settings.held_out_cases)
        records = [case.record for case in known + held_out]
        for record in progress(sorted(set(records) - set(vectors)), f"Embedding records, {task}"):
            vectors[record] = embed(serialize(workspace.store.events(record), workspace.vocabulary))
        rows = np.stack([vectors[record] for record in records])
        rows = StandardScaler().fit(rows[: len(known)]).transform(rows)
        predict = regress(rows[: len(known)], known, recipe.baselines.folds, recipe.seed)
        yield task, held_out, predict(rows[len(known) :])
