"""Training on a response to a prompt and a record, for both alignments and rationale SFT."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import SFTConfig, SFTTrainer

from ..models.answer_scoring import answer_log_odds
from ..models.ehr_positions import Positions, pad_positions
from ..models.modeling_ehr_memory import Selection
from ..models.modeling_gloc_ehr import pop_ehr_inputs
from ..models.response_format import NO, YES, ResponseFormat, pad_left
from .loop import NoTelemetry, fit, make_arguments, training_only
from .sampling import Examples
from .settings import ModelLoop
from .workspace import Workspace


@dataclass
class TextExample:
    """`marked` positions are those that the selector should find. `probability` makes the answer a soft target."""

    positions: Positions
    prompt: list[int]
    response: list[int]
    marked: list[int] = field(default_factory=list)
    probability: float | None = None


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
    """Labels cover the response only. A response with a `probability` stops at its answer tag, and is ended here."""
    batch: dict[str, Any] = pad_positions([example.positions for example in examples])
    batch["marked"] = torch.zeros_like(batch["ehr_attention_mask"])
    rows, labels, answers = [], [], []
    for row, example in enumerate(examples):
        batch["marked"][row, example.marked] = True
        ending = [] if example.probability is None else text.ending(example.probability >= 0.5)
        rows.append(example.prompt + example.response + ending)
        labels.append([-100] * len(example.prompt) + example.response + ending)
        answers.append(-len(ending))
    batch |= {**text.pad(rows), "labels": pad_left(labels, -100)}
    if examples[0].probability is not None:
        batch["answer_columns"] = torch.tensor(answers)
        batch["probabilities"] = torch.tensor([example.probability for example in examples])
        batch["direct_prefixes"] = [example.prompt + text.chain() for example in examples]
    return batch


class TextTrainer(NoTelemetry, SFTTrainer):
    """TRL's loss on the response, with the record encoded once for it and for the losses of `objective`."""

    def __init__(self, *args: Any, objective: Objective, text: ResponseFormat, **kwargs: Any):
        super().__init__(*args, processing_class=text.tokenizer, **kwargs)
        self.objective, self.text = objective, text

    def compute_loss(self, model: nn.Module, inputs: dict, return_outputs: bool = False, **kwargs: Any) -> torch.Tensor:
        goal, marked, ehr_inputs = self.objective, inputs.pop("marked"), pop_ehr_inputs(inputs)
        forced, barred = (marked if wanted else None for wanted in (goal.force_marked, goal.bar_marked))
        with self.accelerator.autocast():
            selection = Selection(goal.local_memory_size, goal.soft, forced, barred)
            memory = inputs["ehr_memory"] = self.model.base_model.encode_records(selection, **ehr_inputs)

        mask = ehr_inputs["ehr_attention_mask"]
        logits, is_marked = memory.selector_logits[mask], marked[mask]
        extra = goal.selector_weight * binary_cross_entropy_with_logits(logits, is_marked.float())
        if goal.budget_weight and not is_marked.all():
            extra = extra + goal.budget_weight * (logits[~is_marked].sigmoid().mean() - goal.budget) ** 2

        if "probabilities" in inputs:
            loss, answer_loss = self._losses_with_soft_answer(model, inputs, **kwargs)
            extra = extra + answer_loss
        else:
            loss = super().compute_loss(model, inputs, **kwargs)
        return loss + extra / (self.current_gradient_accumulation_steps if model.training else 1)

    def _losses_with_soft_answer(self, model: nn.Module, inputs: dict, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        """The response's loss, and the cross-entropy of the teacher's probability after the chain and without one.

        A hard Yes or No would teach the model to be sure, and the order of its probabilities would be lost.
        """
        targets, columns, prefixes = map(inputs.pop, ("probabilities", "answer_columns", "direct_prefixes"))
        rows = torch.arange(len(targets))
        words = torch.tensor([self.text.encode(word)[0] for word in (YES, NO)], device=targets.device)
        inputs["score_ids"] = words.expand(*inputs["input_ids"].shape, 2)
        outputs = []

        def forward(**model_inputs: Any) -> Any:
            outputs.append(model(**model_inputs))
            return outputs[-1]

        loss = super().compute_loss(forward, inputs, **kwargs)
        yes, no = outputs[0].score_log_probs[rows, columns].unbind(-1)
        # The response's loss has counted the hard answer. Taking it back leaves the soft one alone.
        counted = kwargs.get("num_items_in_batch") or outputs[0].label_mask.sum()
        loss = loss + outputs[0].log_probs[rows, columns].sum() / counted
        answer_loss = -self.objective.answer_weight * (targets * yes + (1 - targets) * no).mean()
        if self.objective.replay_weight:
            direct = answer_log_odds(model, self.text, prefixes, inputs["ehr_memory"])
            answer_loss = answer_loss + self.objective.replay_weight * binary_cross_entropy_with_logits(direct, targets)
        return loss, answer_loss


def train_on_text(
    workspace: Workspace,
    model: nn.Module,
    settings: ModelLoop,
    examples: Examples,
    objective: Objective,
    folder: Path,
    steps: int,
    description: str,
) -> None:
    """Train in place and, if `examples` has tuning ones, keep the checkpoint with their lowest loss."""
    data = examples.trainer_arguments()
    stop_on = "loss" if data["eval_dataset"] else None
    own = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
    arguments = make_arguments(SFTConfig, settings, folder, steps, workspace.recipe.seed, stop_on, **own)
    # Top-k passes no gradient to the scores, so under plain hard selection the selector is frozen.
    with training_only(model, settings, [] if objective.soft or objective.force_marked else ["selector"]) as can_learn:
        if can_learn:
            text = workspace.processor.format
            fit(TextTrainer(model, arguments, objective=objective, text=text, **data), description)
