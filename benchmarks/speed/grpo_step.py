"""A GRPO step of recipe `cpu`, against the least that makes TRL's trainer take the same step.

Both start from one briefly fine-tuned checkpoint, so that completions have a real form and end at real lengths, and
have the same prompts, rewards, precision and attention. A step is sampling, rewards, the reference and the update.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer

from transformers_gloc.models.answer_scoring import answer_log_odds
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.response_format import ResponseFormat, parse_response
from transformers_gloc.training.grpo import make_trainer
from transformers_gloc.training.grpo_trainer import GlocGrpoTrainer, GrpoExample
from transformers_gloc.training.loop import training_only, tune_attention
from transformers_gloc.training.settings import Grpo
from transformers_gloc.training.workspace import Workspace

from .inputs import clock, workspaces

STEPS, ROUNDS = 4, 2
BRIEF = [
    *(f"{stage}.max_steps=0" for stage in ("encoder", "warmup", "global_alignment", "local_alignment", "direct")),
    "backbone.max_steps=60",
    "rationales={examples: 384, tuning_examples: 8, shortlist: 5}",
    "sft={epochs: 20, max_steps: 200, batch_size: 16, soft_share: 0, checkpoints: 1}",
    "grpo={attribution_share: 0, trainer: {save_strategy: 'no'}}",
]


class PlainGrpoTrainer(GRPOTrainer):
    """Each row carries its record through TRL's own passes, and each further loss takes a pass of its own."""

    composed_reward = GlocGrpoTrainer.composed_reward
    _tokenize_prompts = GlocGrpoTrainer._tokenize_prompts
    _send_telemetry = GlocGrpoTrainer._send_telemetry

    def __init__(
        self, model: nn.Module, args: Any, examples: Sequence[GrpoExample], text: ResponseFormat, settings: Grpo
    ):
        self.examples, self.text, self.settings = examples, text, settings
        args.generation_kwargs = {"suppress_tokens": [model.config.ehr_token_id], "use_cache": True}
        keys = Dataset.from_dict({"prompt": [str(index) for index in range(len(examples))]})
        super().__init__(model, self.composed_reward, args, keys, processing_class=text.tokenizer)

    def _get_image_inputs(self, images: list[list[GrpoExample]], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return pad_positions([example.positions() for (example,) in images], input_ids.device)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        text, examples = self.text, [example for (example,) in inputs["images"]]
        labels = loss.new_tensor([example.label for example in examples])
        rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
        chains = [text.closed_chain(ids[mask].tolist()) for ids, mask in rows]
        bullets = [text.chain(parse_response(text.tokenizer.decode(chain)).bullets) for chain in chains]
        with self.accelerator.autocast():
            memory = model.model.encode_records(**self._get_image_inputs(inputs["images"], labels))
        for weight, responses, record in (
            (self.settings.answer_weight, chains, memory),
            (self.settings.sufficiency_weight, bullets, None),
            (self.settings.replay_weight, [text.chain()] * len(chains), memory),
        ):
            pairs = zip(examples, responses, strict=True)
            prefixes = [text.prompt(example.question, record is not None) + response for example, response in pairs]
            part = binary_cross_entropy_with_logits(answer_log_odds(model, text, prefixes, record), labels)
            loss = loss + weight * part / self.current_gradient_accumulation_steps
        return loss


class StepEnds(TrainerCallback):
    def __init__(self, device: str):
        self.device, self.times = device, []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(clock(self.device))


def time_steps(workspace: Workspace, kind: type, device: str) -> tuple[float, float]:
    """The mean seconds of the steps after the first, and the mean tokens of a completion."""
    model, ends = workspace.load_model("sft"), StepEnds(device)
    with training_only(model, workspace.recipe.grpo, but=["selector"]):
        trainer = make_trainer(workspace, model, workspace.out / "timed", 1 + STEPS, kind)
        for part in (trainer.model, trainer.ref_model):
            tune_attention(part, trainer.args.bf16)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(ends)
        trainer.train()
    lengths = [row["completions/mean_length"] for row in trainer.state.log_history[1 : 1 + STEPS]]
    return (ends.times[-1] - ends.times[0]) / STEPS, sum(lengths) / STEPS


def compare(scratch: Path, device: str) -> list[dict]:
    rows = []
    for records, workspace in workspaces(scratch, "cpu", BRIEF, "sft", "grpo").items():
        kinds = (GlocGrpoTrainer, PlainGrpoTrainer)
        rounds = [[time_steps(workspace, kind, device) for kind in kinds] for _ in range(ROUNDS)]
        (ours, our_tokens), (peer, peer_tokens) = map(min, zip(*rounds, strict=True))
        what = f"GRPO step, against a minimal TRL subclass ({our_tokens:.0f} and {peer_tokens:.0f} tokens a completion)"
        rows.append({"what": what, "records": records, "ours": ours, "peer": peer, "unit": "s", "ratio": peer / ours})
    return rows
