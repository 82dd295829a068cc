"""A GRPO step, against the least that makes TRL's trainer take the same step.

Both start from one briefly fine-tuned checkpoint, so that completions have a real form and end at real lengths, and
have the same prompts, rewards, precision and attention. A step is sampling, rewards, the reference and the update.

The networks have the sizes of recipe `cpu`. The record reaches them as in that recipe, where a group has little to
share, and as in the paper: one position an event, 64 tokens of memory in the prompt, and 64 local slots.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import PrinterCallback, TrainerCallback
from trl import GRPOTrainer

from transformers_gloc.models.answer_scoring import answer_log_odds
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.response_format import parse_response
from transformers_gloc.training.examples.sampling import draw
from transformers_gloc.training.runner.workspace import Workspace
from transformers_gloc.training.stages.grpo import make_trainer
from transformers_gloc.training.stages.rationales import save_rationales
from transformers_gloc.training.stages.sft import train_sft
from transformers_gloc.training.teachers.attribution import word_reasoning
from transformers_gloc.training.trainers.base import Rows
from transformers_gloc.training.trainers.grpo import GlocEhrGRPOCollator, GlocEhrGRPOTrainer, GrpoExample
from transformers_gloc.training.trainers.loop import training_only
from transformers_gloc.training.trainers.precision import tune_attention

from .inputs import EVENTS, clock, workspaces

STEPS, ROUNDS = 3, 2
RATIONALES, BULLETS = 800, 5
SKIPPED = ("encoder", "warmup", "distillation", "global_alignment", "local_alignment", "direct")
BRIEF = [
    *(f"{stage}.max_steps=0" for stage in SKIPPED),
    "backbone.max_steps=60",
    "sft={epochs: 4, max_steps: 200, batch_size: 16, soft_share: 0, checkpoints: 1}",
    "grpo={attribution_share: 0, soft_targets: 0, trainer: {save_strategy: 'no'}}",
]
INPUTS = {
    "cpu": [],
    "paper": [
        f"vocabulary={{pool_events: false, max_positions: {EVENTS}}}",
        "interface={global_memory_size: 64, local_memory_size: 64}",
        "sft.batch_size=4",
        "grpo.batch_size=4",
    ],
}


class PlainGrpoTrainer(GRPOTrainer):
    """Each row carries its record through TRL's own passes, and each further loss takes a pass of its own."""

    _tokenize_prompts = GlocEhrGRPOTrainer._tokenize_prompts
    _send_telemetry = GlocEhrGRPOTrainer._send_telemetry

    def __init__(self, model: nn.Module, reward: Any, args: Any, rows: Sequence[dict], processing_class: Any):
        self.text, self.read_rows = processing_class.format, GlocEhrGRPOCollator(processing_class)
        args.generation_kwargs = {"suppress_tokens": [model.config.ehr_token_id], "use_cache": True}
        super().__init__(model, reward, args, Rows(rows), processing_class=self.text.tokenizer)

    def _generate_and_score_completions(self, inputs: list[dict]) -> dict[str, Any]:
        self.examples = self.read_rows(inputs)
        pairs = zip(inputs, self.examples, strict=True)
        rows = [row | {"prompt": row["question"], "findings": example.findings} for row, example in pairs]
        return super()._generate_and_score_completions(rows)

    def _get_image_inputs(self, images: list[list[GrpoExample]], input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        return pad_positions([example.positions for (example,) in images], input_ids.device)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        text, examples = self.text, [example for (example,) in inputs["images"]]
        labels = loss.new_tensor([example.label for example in examples])
        kept = loss.new_tensor([example.probability or example.label for example in examples])
        rows = zip(inputs["completion_ids"], inputs["completion_mask"].bool(), strict=True)
        chains = [text.closed_chain(ids[mask].tolist()) for ids, mask in rows]
        bullets = [text.chain(parse_response(text.tokenizer.decode(chain)).bullets) for chain in chains]
        with self.accelerator.autocast():
            memory = model.model.encode_records(**self._get_image_inputs(inputs["images"], labels))
        for weight, responses, record in (
            (self.args.answer_weight, chains, memory),
            (self.args.sufficiency_weight, bullets, None),
            (self.args.replay_weight, [text.chain()] * len(chains), memory),
        ):
            prompts = [[t for t in example.prompt if record or t != model.config.ehr_token_id] for example in examples]
            prefixes = [prompt + response for prompt, response in zip(prompts, responses, strict=True)]
            targets = labels if record is None else labels.lerp(kept, self.args.soft_targets)
            with self.accelerator.autocast():
                part = binary_cross_entropy_with_logits(answer_log_odds(model, text, prefixes, record), targets)
            loss = loss + weight * part / self.current_gradient_accumulation_steps
        return loss


class StepEnds(TrainerCallback):
    def __init__(self, device: str):
        self.device, self.times = device, []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(clock(self.device))


def fine_tune(workspace: Workspace) -> None:
    """SFT on rationales that cite findings at random, so that no two completions have more in common than by chance."""
    if (workspace.folder("sft") / "model.safetensors").exists():
        return
    random, cases, responses = np.random.default_rng(0), workspace.asked("train"), []
    for case, _ in draw(cases, RATIONALES, seed=0):
        cited = random.permutation(list(workspace.positions(case).findings(workspace.vocabulary)))[:BULLETS].tolist()
        responses.append((case, 0, cited, word_reasoning({name: random.normal() for name in cited}), random.random()))
    workspace.folder("rationales").mkdir(exist_ok=True)
    save_rationales(workspace.store.cases, responses, workspace.folder("rationales"))
    train_sft(workspace, workspace.folder("sft"))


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
    for name, overrides in INPUTS.items():
        for records, workspace in workspaces(scratch, "cpu", BRIEF + overrides, "direct", f"grpo_{name}").items():
            fine_tune(workspace)
            kinds = (GlocEhrGRPOTrainer, PlainGrpoTrainer)
            rounds = [[time_steps(workspace, kind, device) for kind in kinds] for _ in range(ROUNDS)]
            (ours, our_tokens), (peer, peer_tokens) = map(min, zip(*rounds, strict=True))
            what = f"GRPO step, against minimal TRL (input of `{name}`; {our_tokens:.0f} and {peer_tokens:.0f} tokens)"
            figures = {"ours": ours, "peer": peer, "unit": "s", "ratio": peer / ours}
            rows.append({"what": what, "records": records, **figures})
    return rows
