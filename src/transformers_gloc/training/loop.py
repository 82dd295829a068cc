"""What every training loop shares: its arguments, the parts that it trains, its progress bar, and resuming."""

import ctypes
import json
import math
import platform
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
from safetensors.torch import load_model, save_model
from transformers import PreTrainedModel, PrinterCallback, Trainer, TrainerCallback, TrainerState

from ..errors import InputError
from ..models.upload_guard import GuardedUpload
from ..progress import progress
from .settings import Loop, ModelLoop, Part

HISTORY_FILE, WEIGHTS_FILE = "history.json", "weights.safetensors"
MAX_STEPS_BETWEEN_CHECKPOINTS = 500
BACKBONE_PROJECTIONS = r"model\.layers\.\d+\.(self_attn|mlp)\.\w+_proj"
PARTS: dict[str, Part] = {
    "ehr_encoder": "encoder",
    "resampler": "resampler",
    "selector": "selector",
    "global_attn": "global_attention",
    "local_attn": "local_attention",
}


def part_of(parameter_name: str) -> Part:
    return next((PARTS[name] for name in parameter_name.split(".") if name in PARTS), "backbone")


@contextmanager
def training_only(model: PreTrainedModel, settings: ModelLoop, but: Collection[Part] = ()) -> Iterator[bool]:
    """Freeze all except the parts of `settings.train` that are not in `but`, and tell whether any are left.

    With a `lora_rank`, the backbone learns through adapters alone, which are merged into it at the end.
    """
    parts, adapted = set(settings.train) - set(but), None
    if not model.config.local_layers:
        parts.discard("selector")
    if lora_rank := settings.lora_rank:
        parts.discard("backbone")
        from peft import LoraConfig, LoraModel

        config = LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=BACKBONE_PROJECTIONS)
        adapted = LoraModel(model, config, "default")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(part_of(name) in parts or ".lora_" in name)
    yield any(parameter.requires_grad for parameter in model.parameters())
    if adapted is not None:
        adapted.merge_and_unload()
        vars(model).pop("peft_config", None)


def quiet_libraries() -> None:
    """Leave the terminal to the stages' own progress bars."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel and faults it in again, a fifth of a small model's CPU time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 28)


def has_bf16() -> bool:
    return torch.cuda.is_bf16_supported() if torch.cuda.is_available() else torch.cpu._is_avx512_bf16_supported()


def tune_attention(model: PreTrainedModel, bf16: bool) -> None:
    """On a CPU, SDPA's backward pass in bfloat16 is so slow that a step takes twice as long as with plain attention."""
    if bf16 and model.device.type == "cpu":
        model.set_attn_implementation("eager")


def make_arguments(
    config: type, loop: Loop, folder: Path, steps: int, seed: int, stop_on: str | None, **own: Any
) -> Any:
    """A `TrainingArguments`, or the subclass `config`. With `stop_on`, the best checkpoint by that metric is kept."""
    interval = min(math.ceil(steps / loop.checkpoints), MAX_STEPS_BETWEEN_CHECKPOINTS)
    arguments = {
        "output_dir": str(folder),
        "max_steps": steps,
        "per_device_train_batch_size": loop.batch_size,
        "per_device_eval_batch_size": loop.batch_size,
        "learning_rate": loop.learning_rate,
        "weight_decay": loop.weight_decay,
        "lr_scheduler_type": "cosine",
        "warmup_steps": steps // 20,
        "bf16": loop.bf16 and has_bf16(),
        "use_cpu": not torch.cuda.is_available(),
        "dataloader_pin_memory": False,
        "activation_checkpointing": False,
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
    try:
        made = config(**(arguments | own | loop.trainer))
    except (TypeError, ValueError) as error:
        raise InputError(f"The `trainer` settings of {folder.name} are wrong: {error}") from None
    made._n_gpu = min(made.n_gpu, 1)  # With more, Trainer uses DataParallel, which cannot split an encoded record.
    return made


def fit(trainer: Trainer, description: str) -> None:
    """Train in place. A loop that was killed goes on from its last whole checkpoint, and a finished one is loaded."""
    folder = Path(trainer.args.output_dir)
    if (folder / WEIGHTS_FILE).exists():
        load_model(trainer.model, folder / WEIGHTS_FILE)
    else:
        _train(trainer, folder, description)
    # TRL and accelerate have wrapped the instance's `forward`. The next loop's trainer starts from the class's.
    for patched in ("forward", "_original_forward", "_is_accelerate_prepared"):
        vars(trainer.model).pop(patched, None)


def _train(trainer: Trainer, folder: Path, description: str) -> None:
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        if isinstance(model, PreTrainedModel):
            tune_attention(model, trainer.args.bf16)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(ProgressBar(description))
    trainer.train(resume_from_checkpoint=_last_whole_checkpoint(folder))
    (folder / HISTORY_FILE).write_text(json.dumps(trainer.state.log_history))
    save_model(trainer.model, str(folder / "weights.part"))
    (folder / "weights.part").rename(folder / WEIGHTS_FILE)
    for checkpoint in folder.glob("checkpoint-*"):
        shutil.rmtree(checkpoint)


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


class NoTelemetry(GuardedUpload):
    """For TRL's trainers, which otherwise report each use to the Hub. Nothing leaves a machine that holds records."""

    def _send_telemetry(self) -> None:
        return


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
