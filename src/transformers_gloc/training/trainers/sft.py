"""Training on a response to a prompt and a record, for both alignments and rationale SFT."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import SFTConfig, SFTTrainer

from ...errors import InputError
from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.ehr_positions import Positions, pad_positions
from ...models.modeling_ehr_memory import EhrMemory, Selection
from ...models.modeling_gloc_ehr import pop_ehr_inputs
from ...models.response_format import NO, YES, ResponseFormat, pad_left
from .base import RecordConfig, RecordTrainer, load_parts, read_case, read_label
from .packing import Packed


@dataclass
class GlocEhrSFTConfig(RecordConfig, SFTConfig):
    """TRL's `SFTConfig`, with how the local memory is filled and the losses beside the response's.

    Args:
        trained_parts: Any of "backbone", "encoder", "resampler", "selector", "global_attention" and "local_attention".
            The rest is frozen. With None, `requires_grad` is left as it is.
        answer_weight: Weight of the loss on the label after the chain.
        replay_weight: Weight of the loss on the label with no chain, which keeps up the direct answer.
        local_memory_size: Slots of the local memory, in place of the model's own number.
        soft_selection: Keep every position, weighted by its score, so that the selector gets a gradient.
        force_marked, bar_marked: Put the marked positions in the local memory, or keep them out of it. A row's
            `evidence` marks positions.
        selector_weight: Weight of a loss that teaches the selector to find the marked positions.
        budget, budget_weight: The mean selection probability to which a squared loss draws, and that loss's weight.
    """

    answer_weight: float = 1
    replay_weight: float = 1
    local_memory_size: int | None = None
    soft_selection: bool = False
    force_marked: bool = False
    bar_marked: bool = False
    selector_weight: float = 0
    budget: float = 0.1
    budget_weight: float = 0
    max_length: int | None = None

    def __post_init__(self) -> None:
        if self.packing or self.padding_free or self.max_length is not None:
            raise InputError(
                "Each row has its own record, so `packing`, `padding_free` and `max_length` cannot be set."
            )
        self.dataset_kwargs = {"skip_prepare_dataset": True}
        super().__post_init__()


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
class GlocEhrSFTCollator:
    """Makes a batch of the rows that [`GlocEhrSFTTrainer`] describes, or of `TextExample`s.

    The batch holds the `ehr_*` tensors, and `input_ids`, `attention_mask` and `labels` of shape `(rows, tokens)`,
    padded on the left. The labels cover the response only.
    """

    processor: GlocEhrProcessor

    def __call__(self, rows: Sequence[Mapping[str, Any] | TextExample]) -> dict[str, Any]:
        text, examples = (
            self.processor.format,
            [row if isinstance(row, TextExample) else self.read(row) for row in rows],
        )
        batch: dict[str, Any] = pad_positions([example.positions for example in examples])
        marked, ids, labels = np.zeros(batch["ehr_attention_mask"].shape, bool), [], []
        for row, example in enumerate(examples):
            marked[row, example.marked] = True
            ids.append(example.prompt + (target := example.target(text)))
            labels.append([-100] * len(example.prompt) + target)
        batch |= {**text.pad(ids), "labels": pad_left(labels, -100)}
        return batch | {"marked": torch.from_numpy(marked), "examples": examples}

    def read(self, row: Mapping[str, Any]) -> TextExample:
        (prompt, positions), bullets = read_case(self.processor, row), row.get("evidence") or []
        if isinstance(bullets, str):
            raise InputError("A row's `evidence` is a list of findings, and not one text.")
        findings = positions.findings(self.processor.vocabulary)
        marked = [position for bullet in bullets for position in findings.get(bullet, [])]
        response = self.processor.format.chain(bullets, row.get("reasoning") or "")
        return TextExample(positions, prompt, response, marked, read_label(row))


class GlocEhrSFTTrainer(RecordTrainer, SFTTrainer):
    """TRL's `SFTTrainer` for GLoC-EHR. One pass, with the record encoded once, gives all of its losses.

    Args:
        model: A `GlocEhrForCausalLM`, or the name or folder of a checkpoint.
        args: A [`GlocEhrSFTConfig`].
        data_collator: By default a [`GlocEhrSFTCollator`].
        train_dataset, eval_dataset: A `datasets.Dataset` or a list of dicts. A row has the pipeline's `record`, `task`
            or `question`, and `prediction_time`, and a `label`: true, false or the probability of Yes. It may have
            `evidence`, a list of findings such as "Lactate, very high", and `reasoning`. Without them, it trains the
            direct answer.
        processing_class: The `GlocEhrProcessor`, by default that of the model's checkpoint.
        kwargs: As for `SFTTrainer`, such as `callbacks` and `optimizers`.

    Example:

    ```python
    rows = [{"record": record, "task": "mortality", "label": True, "evidence": ["Sepsis"], "reasoning": "It is grave."}]
    trainer = GlocEhrSFTTrainer("run/model", GlocEhrSFTConfig("tuned"), train_dataset=rows)
    trainer.train()
    trainer.save_model()
    ```
    """

    def __init__(
        self,
        model: GlocEhrForCausalLM | str,
        args: GlocEhrSFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: GlocEhrProcessor | None = None,
        **kwargs: Any,
    ):
        if not isinstance(args := args or GlocEhrSFTConfig(), GlocEhrSFTConfig):
            raise InputError("`args` must be a GlocEhrSFTConfig, which takes the settings of TRL's SFTConfig too.")
        model, processor = load_parts(model, processing_class)
        collator = data_collator or GlocEhrSFTCollator(processor)
        super().__init__(model, args, processor, train_dataset, eval_dataset, data_collator=collator, **kwargs)

    def get_batch_samples(self, *args: Any) -> tuple[list[dict], Any]:
        """Positions are counted over the whole step, as tokens are, so it does not matter how the step is divided."""
        batches, tokens = super().get_batch_samples(*args)
        positions = torch.stack([batch["ehr_attention_mask"].sum() for batch in batches]).float().mean()
        self.positions_a_batch = self.accelerator.reduce(positions.to(self.args.device), "mean")
        return batches, tokens

    def batch_loss(self, model: Any, inputs: dict, return_outputs: bool = False, **kwargs: Any) -> torch.Tensor:
        args, marked, ehr_inputs = self.args, inputs["marked"], pop_ehr_inputs(inputs)
        forced, barred = (marked if wanted else None for wanted in (args.force_marked, args.bar_marked))
        selection = Selection(args.local_memory_size, args.soft_selection, forced, barred)
        memory = model.base_model.encode_records(selection, **ehr_inputs)

        mask = ehr_inputs["ehr_attention_mask"]
        logits, is_marked = memory.selector_logits[mask], marked[mask]
        missed = binary_cross_entropy_with_logits(logits, is_marked.float(), reduction="sum")
        extra = args.selector_weight * missed / (self.positions_a_batch if model.training else len(logits))
        if args.budget_weight and not is_marked.all():
            extra = extra + args.budget_weight * (logits[~is_marked].sigmoid().mean() - args.budget) ** 2

        outputs, answer_loss = self._score(model, inputs, memory)
        # TRL calls the model for its fused head's outputs, which have been computed here already.
        loss = super().batch_loss(lambda **_: outputs, inputs, **kwargs)
        return loss + (extra + answer_loss) / (self.current_gradient_accumulation_steps if model.training else 1)

    def _score(self, model: GlocEhrForCausalLM, inputs: dict, memory: EhrMemory) -> tuple[SimpleNamespace, Any]:
        """What TRL reads of a forward pass, and the loss on the teacher's probability after the chain and without one.

        A hard Yes or No would teach the model to be sure, and the order of its probabilities would be lost.
        """
        args, text, examples = self.args, self.text, inputs["examples"]
        packed, is_soft = Packed(model, text, len(examples)), examples[0].probability is not None
        counted = [packed.add(row, example.prompt, example.target(text)) for row, example in enumerate(examples)]
        words, direct = [], []
        for row, example in enumerate(examples if is_soft else ()):
            words += [packed.add(row, example.prompt + example.response, text.encode(word)[:1]) for word in (YES, NO)]
            if args.replay_weight:
                direct.append(packed.add_answer(row, example.prompt + text.chain()))
        scores = packed.run(memory).scores()
        log_probs, entropy, is_top = (values[: counted[-1].stop] for values in vars(scores).values())
        outputs = SimpleNamespace(log_probs=log_probs, entropy=entropy, is_top1=is_top)
        outputs.label_mask = inputs["labels"] != -100
        if not is_soft:
            return outputs, 0
        hard_answers = [places[len(example.response)] for places, example in zip(counted, examples, strict=True)]
        outputs.log_probs = log_probs.index_fill(0, torch.tensor(hard_answers, device=log_probs.device), 0)
        targets = log_probs.new_tensor([example.probability for example in examples])
        yes, no = scores.padded(words).log_probs.view(-1, 2).T
        loss = -args.answer_weight * (targets * yes + (1 - targets) * no).mean()
        if direct:
            loss = loss + args.replay_weight * binary_cross_entropy_with_logits(packed.log_odds(direct), targets)
        return outputs, loss
