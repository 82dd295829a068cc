"""Training on a response to a prompt and a record, for both alignments and rationale SFT."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import SFTTrainer

from ...models import GlocEhrForCausalLM
from ...models.ehr_positions import Positions, pad_positions
from ...models.modeling_ehr_memory import EhrMemory, Selection
from ...models.modeling_gloc_ehr import pop_ehr_inputs
from ...models.response_format import NO, YES, ResponseFormat, pad_left
from ..loop_trainer import LoopTrainer
from .packing import Packed


@dataclass
class TextExample:
    """`marked` positions are those that the selector should find. `probability` makes the answer a soft target."""

    positions: Positions
    prompt: list[int]
    response: list[int]
    marked: list[int] = field(default_factory=list)
    probability: float | None = None

    def target(self, text: ResponseFormat) -> list[int]:
        """A response with a `probability` stops at its answer tag, and is ended here."""
        return self.response + ([] if self.probability is None else text.ending(self.probability >= 0.5))


@dataclass
class Objective:
    """How the local memory is filled, and the losses beside the response's."""

    local_memory_size: int | None = None
    soft: bool = False
    force_marked: bool = False
    bar_marked: bool = False
    selector_weight: float = 0
    budget: float = 0.1
    budget_weight: float = 0
    answer_weight: float = 0
    replay_weight: float = 0


def collate_text(examples: list[TextExample], text: ResponseFormat) -> dict[str, Any]:
    """Labels cover the response only. `answer_columns` count back from its end to a soft answer."""
    batch: dict[str, Any] = pad_positions([example.positions for example in examples])
    marked, rows, labels, answers = np.zeros(batch["ehr_attention_mask"].shape, bool), [], [], []
    for row, example in enumerate(examples):
        marked[row, example.marked] = True
        target = example.target(text)
        rows.append(example.prompt + target)
        labels.append([-100] * len(example.prompt) + target)
        answers.append(len(example.response) - len(target))
    batch |= {**text.pad(rows), "labels": pad_left(labels, -100), "answer_columns": torch.tensor(answers)}
    return batch | {"marked": torch.from_numpy(marked), "examples": examples}


class TextTrainer(LoopTrainer, SFTTrainer):
    """TRL's loss on the response. One pass, with the record encoded once, gives it and the losses of `objective`."""

    def __init__(self, *args: Any, objective: Objective, text: ResponseFormat, **kwargs: Any):
        super().__init__(*args, processing_class=text.tokenizer, **kwargs)
        self.objective, self.text = objective, text

    def get_batch_samples(self, *args: Any) -> tuple[list[dict], Any]:
        """Positions are counted over the whole step, as tokens are, so it does not matter how the step is divided."""
        batches, tokens = super().get_batch_samples(*args)
        positions = torch.stack([batch["ehr_attention_mask"].sum() for batch in batches]).float().mean()
        self.positions_a_batch = self.accelerator.reduce(positions.to(self.args.device), "mean")
        return batches, tokens

    def batch_loss(self, model: Any, inputs: dict, return_outputs: bool = False, **kwargs: Any) -> torch.Tensor:
        goal, marked, ehr_inputs = self.objective, inputs["marked"], pop_ehr_inputs(inputs)
        forced, barred = (marked if wanted else None for wanted in (goal.force_marked, goal.bar_marked))
        selection = Selection(goal.local_memory_size, goal.soft, forced, barred)
        memory = model.base_model.encode_records(selection, **ehr_inputs)

        mask = ehr_inputs["ehr_attention_mask"]
        logits, is_marked = memory.selector_logits[mask], marked[mask]
        missed = binary_cross_entropy_with_logits(logits, is_marked.float(), reduction="sum")
        extra = goal.selector_weight * missed / (self.positions_a_batch if model.training else len(logits))
        if goal.budget_weight and not is_marked.all():
            extra = extra + goal.budget_weight * (logits[~is_marked].sigmoid().mean() - goal.budget) ** 2

        outputs, answer_loss = self._score(model, inputs, memory)
        loss = super().batch_loss(lambda **_: outputs, inputs, **kwargs)
        return loss + (extra + answer_loss) / (self.current_gradient_accumulation_steps if model.training else 1)

    def _score(self, model: GlocEhrForCausalLM, inputs: dict, memory: EhrMemory) -> tuple[SimpleNamespace, Any]:
        """What TRL reads of a forward pass, and the loss on the teacher's probability after the chain and without one.

        A hard Yes or No would teach the model to be sure, and the order of its probabilities would be lost.
        """
        goal, text, examples = self.objective, self.text, inputs["examples"]
        packed, is_soft = Packed(len(examples)), examples[0].probability is not None
        counted = [packed.add(row, example.prompt, example.target(text)) for row, example in enumerate(examples)]
        words, direct = [], []
        for row, example in enumerate(examples if is_soft else ()):
            words += [packed.add(row, example.prompt + example.response, text.encode(word)[:1]) for word in (YES, NO)]
            if goal.replay_weight:
                direct.append(packed.add_answers(row, example.prompt + text.chain(), text))
        scores = packed.score(model, memory)
        log_probs, entropy, is_top = (values[: counted[-1].stop] for values in vars(scores).values())
        outputs = SimpleNamespace(log_probs=log_probs, entropy=entropy, is_top1=is_top)
        outputs.label_mask = inputs["labels"] != -100
        if not is_soft:
            return outputs, 0
        hard_answers = torch.tensor([places.stop for places in counted], device=log_probs.device)
        outputs.log_probs = log_probs.index_fill(0, hard_answers + inputs["answer_columns"], 0)
        targets = log_probs.new_tensor([example.probability for example in examples])
        yes, no = scores.padded(words).log_probs.view(-1, 2).T
        loss = -goal.answer_weight * (targets * yes + (1 - targets) * no).mean()
        if direct:
            loss = loss + goal.replay_weight * binary_cross_entropy_with_logits(scores.log_odds(direct), targets)
        return outputs, loss
