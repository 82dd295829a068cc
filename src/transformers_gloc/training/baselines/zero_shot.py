"""A language model that reads the serialized record, with no training: directly, or after a chain of thought."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from scipy.special import expit
from transformers import AutoModelForCausalLM, Cache
from transformers.utils import ModelOutput

from ...errors import InputError
from ...models.response_format import ANSWER_OPEN, NO, YES, ResponseFormat
from ...progress import progress
from ..runner.workspace import Workspace
from ..settings import ZeroShot
from .cases import Results, held_out_cases
from .text import context_length, load_frozen, serialize

INTRODUCTION = "Here is a patient's hospital record, with the latest events first.\n\n"
ANSWER_FORMAT = "<answer>Yes</answer> or <answer>No</answer>"
DIRECT = f"Reply only with {ANSWER_FORMAT}."
CHAIN_OF_THOUGHT = f"Think step by step about the findings that matter, then end with {ANSWER_FORMAT}."


class ZeroShotReader:
    """Reads a batch of records once, and puts each question to copies of the cached keys and values."""

    def __init__(self, settings: ZeroShot, chain_of_thought: bool):
        self.model, self.tokenizer = load_frozen(AutoModelForCausalLM, settings.model, "baselines.zero_shot.model")
        self.text, self.settings = ResponseFormat(self.tokenizer, 0), settings
        self.instruction = CHAIN_OF_THOUGHT if chain_of_thought else DIRECT
        self.chain_tokens = settings.max_new_tokens if chain_of_thought else 0
        self.answer_ids = [self.text.encode(word)[0] for word in (YES, NO)]

    @torch.no_grad()
    def log_odds(self, records: Sequence[str], questions: Sequence[str]) -> np.ndarray:
        """`(questions, records)`, of Yes against No after the answer tag."""
        text, tag = self.text, self.text.encode(ANSWER_OPEN)
        asks = [[*text.encode(f"\n\n{question} {self.instruction}"), *text.after] for question in questions]
        opening = [*text.before, *text.encode(INTRODUCTION)]
        reserved = len(opening) + max(map(len, asks)) + self.chain_tokens + len(tag)
        room = min(self.settings.max_tokens, context_length(self.model, self.tokenizer) - reserved)
        if room < 1:
            raise InputError(
                f"The question and {self.chain_tokens} tokens of reasoning leave no room for a record in the context "
                f"of {self.settings.model}. Lower baselines.zero_shot.max_new_tokens, or choose another model."
            )
        # Not `text.encode`, whose cache would keep every record.
        ids = self.tokenizer(list(records), add_special_tokens=False, split_special_tokens=True)["input_ids"]
        prefix = text.pad([opening + row[:room] for row in ids], self.model.device)
        cache = self._forward(prefix["input_ids"], prefix["attention_mask"], None).cache
        scores = []
        for ask in asks:
            chains = self._think(prefix, cache, ask) if self.chain_tokens else [[]] * len(records)
            rest = text.pad([[*ask, *chain, *tag] for chain in chains], self.model.device)
            mask = torch.cat([prefix["attention_mask"], rest["attention_mask"]], dim=1)
            scores.append(self._yes_less_no(self._forward(rest["input_ids"], mask, deepcopy(cache)).last_hidden_state))
        return torch.stack(scores).cpu().numpy()

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: Cache | None) -> ModelOutput:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        return self.model.base_model(
            input_ids=ids, attention_mask=mask, position_ids=positions, cache=cache, use_cache=True
        )

    def _think(self, prefix: dict[str, torch.Tensor], cache: Cache, ask: list[int]) -> list[list[int]]:
        """Each record's greedy chain, up to its first answer tag if it has one."""
        rest = self.text.pad([ask] * len(prefix["input_ids"]), self.model.device)
        inputs = {name: torch.cat([prefix[name], rest[name]], dim=1) for name in prefix}
        output = self.model.generate(
            **inputs,
            cache=deepcopy(cache),
            do_sample=False,
            max_new_tokens=self.chain_tokens,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        chains = self.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [list(self.text.encode(chain.partition(ANSWER_OPEN)[0])) for chain in chains]

    def _yes_less_no(self, states: torch.Tensor) -> torch.Tensor:
        """In float32, since logits in bfloat16 are so coarse that most cases would tie."""
        head = self.model.get_output_embeddings()
        logits = states[:, -1].float() @ head.weight[self.answer_ids].float().to(states.device).T
        if head.bias is not None:
            logits += head.bias[self.answer_ids].to(states.device)
        return logits[:, 0] - logits[:, 1]


def run_zero_shot(workspace: Workspace, tasks: list[str], chain_of_thought: bool) -> Results:
    settings = workspace.recipe.baselines.zero_shot
    reader = ZeroShotReader(settings, chain_of_thought)
    size = settings.cot_cases if chain_of_thought else settings.direct_cases
    cases = {task: held_out_cases(workspace, task, size) for task in tasks}
    wanted = {task: {case.record for case in cases[task]} for task in tasks}
    texts = {
        record: serialize(workspace.store.events(record), workspace.vocabulary)
        for record in set().union(*wanted.values())
    }
    # A batch's records are asked the same questions, and are about equally long.
    groups = defaultdict(list)
    for record in sorted(texts, key=lambda record: (-len(texts[record]), record)):
        groups[tuple(task for task in tasks if record in wanted[task])].append(record)
    batches = [
        (asked, records[start : start + settings.batch_size])
        for asked, records in groups.items()
        for start in range(0, len(records), settings.batch_size)
    ]
    log_odds: dict[str, dict[int, float]] = defaultdict(dict)
    for asked, records in progress(batches, "Chains of thought" if chain_of_thought else "Direct answers"):
        questions = [workspace.dataset.tasks[task].question for task in asked]
        for task, row in zip(asked, reader.log_odds([texts[record] for record in records], questions), strict=True):
            log_odds[task].update(zip(records, row.tolist(), strict=True))
    for task in tasks:
        yield task, cases[task], expit([log_odds[task][case.record] for case in cases[task]])
