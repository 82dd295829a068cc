"""What every training loop shares: its arguments, the parts that it trains, its progress bar, and resuming."""

import json
import math
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import torch
import transformers
from safetensors.torch import load_model, save_model
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, TrainerState

from ...distributed import is_main, on_main, processes
from ...errors import InputError
from ...folders import writing
from ...progress import progress
from ..examples.sampling import split_batch
from ..loop_trainer import FSDP_CONFIG, LoopTrainer, wants_fsdp
from ..settings import Loop, ModelLoop, Part
from .precision import flushing_denormals, has_bf16, tune_attention

HISTORY_FILE, WEIGHTS_FILE = "history.json", "weights.safetensors"
MAX_STEPS_BETWEEN_CHECKPOINTS = 500
BACKBONE_PROJECTIONS = r"model\.layers\.({blocks})\.(self_attn|mlp)\.\w+_proj"
PARTS: dict[str, Part] = {
    "ehr_encoder": "encoder",
    "resampler": "resampler",
    "pointer": "resampler",
    "selector": "selector",
    "global_attn": "global_attention",
    "local_attn": "local_attention",
}


def part_of(parameter_name: str) -> Part:
    return next((PARTS[name] for name in parameter_name.split(".") if name in PARTS), "backbone")


def train_only(model: PreTrainedModel, parts: Collection[str]) -> None:
    """Freeze all but `parts` of the model, and any LoRA adapters."""
    if unknown := set(parts) - set(get_args(Part)):
        raise InputError(f"The model has no part {min(unknown)!r}. Its parts are {', '.join(get_args(Part))}.")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part_of(name) in parts or ".lora_" in name)


@contextmanager
def training_only(model: PreTrainedModel, settings: ModelLoop, but: Collection[Part] = ()) -> Iterator[bool]:
    """Freeze all except the parts of `settings.train` that are not in `but`, and tell whether any are left.

    With a `lora_rank`, the backbone learns through adapters alone, which are merged into it at the end.
    """
    parts, adapted = set(settings.train) - set(but), None
    if not model.config.local_layers:
        parts.discard("selector")
    blocks = range(settings.frozen_blocks, model.config.num_hidden_layers)
    if not blocks:
        raise InputError(f"frozen_blocks is {blocks.start}, and the backbone has only {blocks.stop} blocks.")
    if lora_rank := settings.lora_rank:
        parts.discard("backbone")
        from peft import LoraConfig, LoraModel

        targets = BACKBONE_PROJECTIONS.format(blocks="|".join(map(str, blocks)))
        config = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets)
        adapted = LoraModel(model, config, "default")
    train_only(model, parts)
    if settings.frozen_blocks:
        model.get_input_embeddings().requires_grad_(False)
        for name, parameter in model.base_model.layers[: settings.frozen_blocks].named_parameters():
            parameter.requires_grad &= part_of(name) != "backbone"
    yield any(parameter.requires_grad for parameter in model.parameters())
    if adapted is not None:
        adapted.merge_and_unload()
        vars(model).pop("peft_config", None)


def make_arguments(
    config: type, loop: Loop, folder: Path, steps: int, seed: int, stop_on: str | None, rows: int = 1, **own: Any
) -> Any:
    """A `TrainingArguments`, or the subclass `config`. With `stop_on`, the best checkpoint by that metric is kept.

    The loop's batch is that of all processes together, and each of its examples makes `rows` rows.
    """
    batch_size, accumulation = split_batch(loop, processes().num_processes, folder.name)
    interval = min(math.ceil(steps / loop.checkpoints), MAX_STEPS_BETWEEN_CHECKPOINTS)
    arguments = {
        "output_dir": str(folder),
        "max_steps": steps,
        "per_device_train_batch_size": batch_size * rows,
        "per_device_eval_batch_size": batch_size * rows,
        "learning_rate": loop.learning_rate,
        "weight_decay": loop.weight_decay,
        "lr_scheduler_type": "cosine",
        "warmup_steps": steps // 20,
        "bf16": loop.bf16 and has_bf16(),
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "activation_checkpointing": False,
        "ddp_find_unused_parameters": True,
        "ddp_broadcast_buffers": False,
        "remove_unused_columns": False,
        "seed": seed,
        "train_sampling_strategy": "sequential",
        "logging_steps": math.ceil(steps / 50),
        "save_steps": interval,
        "save_total_limit": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }
    if stop_on:
        arguments |= {"eval_strategy": "steps", "eval_steps": interval}
        arguments |= {"load_best_model_at_end": True, "metric_for_best_model": stop_on}
    if torch.cuda.is_available():  # The next batches are made while the GPU works. A collator cannot be pickled.
        arguments |= {"dataloader_num_workers": 2, "dataloader_multiprocessing_context": "fork"}
    if uploads := [key for key in loop.trainer if "hub" in key]:
        raise InputError(
            f"The `trainer` settings of {folder.name} hold {uploads[0]}. A run uploads nothing: use `gloc publish`."
        )
    if wants_fsdp():
        arguments |= {"fsdp": True, "fsdp_config": dict(FSDP_CONFIG)}
    try:
        return config(**(arguments | own | loop.trainer | {"gradient_accumulation_steps": accumulation}))
    except (TypeError, ValueError) as error:
        raise InputError(f"The `trainer` settings of {folder.name} are wrong: {error}") from None


def fit(trainer: LoopTrainer, description: str, patience: int = 0) -> None:
    """Train the model that `trainer` was given, and leave it whole and on its device in every process.

    A loop that was killed goes on from its last whole checkpoint, and a finished one is loaded. One that keeps its
    best checkpoint stops after `patience` worse ones in a row.
    """
    folder, model = Path(trainer.args.output_dir), trainer.given_model
    is_finished = on_main((folder / WEIGHTS_FILE).exists)()
    if not is_finished:
        if patience and trainer.args.load_best_model_at_end:
            trainer.add_callback(StopEarly(patience))
        _train(trainer, folder, description)
    if is_finished or trainer.is_fsdp_enabled:
        load_model(model, folder / WEIGHTS_FILE)
    model.to(trainer.args.device)
    trainer.release_model()
    # What follows draws the same numbers whether this loop was trained or loaded.
    transformers.set_seed(trainer.args.seed + 1)


def _train(trainer: LoopTrainer, folder: Path, description: str) -> None:
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        if isinstance(model, PreTrainedModel):
            tune_attention(model, trainer.args.bf16)
    trainer.remove_callback(PrinterCallback)
    if is_main():
        trainer.add_callback(ProgressBar(description))
    checkpoint = _last_whole_checkpoint(folder)
    if checkpoint and Path(checkpoint, "optimizer.bin").exists() != trainer.is_fsdp_enabled:
        began = "without" if trainer.is_fsdp_enabled else "with"
        raise InputError(f"The loop in {folder} began {began} FSDP. Launch it that way, or delete that folder.")
    with flushing_denormals():
        trainer.train(resume_from_checkpoint=checkpoint)
    _finish(trainer, folder, trainer.accelerator.get_state_dict(trainer.model) if trainer.is_fsdp_enabled else None)


@on_main
def _finish(trainer: LoopTrainer, folder: Path, gathered: dict[str, torch.Tensor] | None) -> None:
    if gathered is not None:
        trainer.given_model.load_state_dict(gathered)
    (folder / HISTORY_FILE).write_text(json.dumps(trainer.state.log_history))
    with writing(folder / WEIGHTS_FILE) as draft:
        save_model(trainer.given_model, str(draft))
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


@on_main
def _last_whole_checkpoint(folder: Path) -> str | None:
    """The trainer writes its state last, so a checkpoint whose state cannot be read was cut short."""
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(re.sub(r"\D", "", path.name))):
        try:
            json.loads((checkpoint / "trainer_state.json").read_text())
        except (OSError, ValueError):
            shutil.rmtree(checkpoint)
        else:
            return str(checkpoint)
    return None


class StopEarly(TrainerCallback):
    """Counts from the best checkpoint in the trainer's state, so that a resumed loop stops where it would have."""

    def __init__(self, patience: int):
        self.patience = patience

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.best_global_step and state.global_step - state.best_global_step >= self.patience * args.eval_steps:
            control.should_training_stop = True


class ProgressBar(TrainerCallback):
    """One bar for the loop, with its latest loss and tuning figure."""

    def __init__(self, description: str):
        self.description = description
        self.figures: dict[str, float] = {}

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        resumed = f", from step {state.global_step}" if state.global_step else ""
        self.bar = progress(None, self.description + resumed, state.max_steps - state.global_step)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self.figures |= {name: logs[name] for name in ("loss", "reward", "eval_loss", "eval_auroc") if name in logs}
        self.bar.set_postfix(self.figures, refresh=False)

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.bar.close()
