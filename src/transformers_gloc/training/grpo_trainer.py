"""TRL's GRPO, with each completion's own record, and the answer, sufficiency and replay losses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import GRPOTrainer

from ..models.answer_scoring import answer_log_odds
from ..models.ehr_positions import Positions, pad_positions
from ..models.response_format import ResponseFormat, parse_response
from .loop import NoTelemetry
from .rewards import total_reward
from .settings import Grpo


@dataclass(eq=False)
class GrpoExample:
    """A prompt. `positions` makes its record when it is needed, and `credits` values each finding of that record."""

    question: str
    label: bool
    positions: Callable[[], Positions]
    credits: Callable[[], dict[str, float]]


class GlocGrpoTrainer(NoTelemetry, GRPOTrainer):
    """The stock trainer drops inputs that it does not know, and would train without the record.

    The one thing that it carries beside each row, through sampling, shuffling, policy and reference, is a list of
    images. So the dataset's prompts are keys into `examples`, and an example travels as its row's only image.
    """

    def __init__(
        self, model: nn.Module, args: Any, examples: Sequence[GrpoExample], text: ResponseFormat, settings: Grpo
    ):
        self.examples, self.text, self.settings = examples, text, settings
        keys = Dataset.from_dict({"prompt": [str(index) for index in range(len(examples))]})
        super().__init__(model, self.composed_reward, args, keys, processing_class=text.tokenizer)

    def composed_reward(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        examples = [self.examples[int(key)] for key in prompts]
        return [
            total_reward(completion, example.label, example.credits(), self.settings)
            for completion, example in zip(completions, examples, strict=True)
        ]

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[list[list[int]], list[list[GrpoExample]]]:
        examples = [self.examples[int(key)] for key in prompts]
        return [self.text.prompt(example.question) for example in examples], [[example] for example in examples]

    def _get_image_inputs(self, images: list[list[GrpoExample]], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        distinct = list(dict.fromkeys(example for (example,) in images))
        record_ids = torch.tensor([distinct.index(example) for (example,) in images], device=input_ids.device)
        return pad_positions([example.positions() for example in distinct], input_ids.device) | {
            "ehr_record_ids": record_ids
        }

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        text, examples = self.text, [example for (example,) in inputs["images"]]
        labels = torch.tensor([example.label for example in examples], dtype=torch.float32, device=loss.device)
        rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
        chains = [text.closed_chain(ids[mask].tolist()) for ids, mask in rows]
        with self.accelerator.autocast():
            ehr_inputs = self._get_image_inputs(inputs["images"], inputs["completion_ids"])
            memory = self.model.base_model.encode_records(**ehr_inputs)

        def bullets_alone(chain: list[int]) -> list[int]:
            return text.chain(parse_response(text.tokenizer.decode(chain)).bullets)

        for name, weight, respond, has_record in (
            ("answer_loss", self.settings.answer_weight, lambda chain: chain, True),
            ("sufficiency_loss", self.settings.sufficiency_weight, bullets_alone, False),
            ("replay_loss", self.settings.replay_weight, lambda _: text.chain(), True),
        ):
            if weight:
                pairs = zip(examples, chains, strict=True)
                prefixes = [text.prompt(example.question, has_record) + respond(chain) for example, chain in pairs]
                log_odds = answer_log_odds(model, text, prefixes, memory if has_record else None)
                part = binary_cross_entropy_with_logits(log_odds, labels)
                self._metrics["train"][name].append(part.item())
                loss = loss + weight * part / self.current_gradient_accumulation_steps
        return loss
