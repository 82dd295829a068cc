"""What the SFT and GRPO trainers share: their defaults, their rows of records, and the checkpoint that they save."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import torch
from datasets import Dataset, IterableDataset

from ...errors import InputError
from ...models import GlocEhrForCausalLM, GlocEhrProcessor
from ...models.ehr_positions import Positions
from ...models.response_format import NO, YES
from ..loop_trainer import LoopTrainer
from .loop import train_only
from .precision import has_bf16


@dataclass
class RecordConfig:
    """The field that both trainers' configs have, and their defaults where TRL's would not work with records."""

    trained_parts: list[str] | None = field(default_factory=lambda: ["backbone", "global_attention", "local_attention"])
    remove_unused_columns: bool = False
    ddp_find_unused_parameters: bool | None = True
    ddp_broadcast_buffers: bool | None = False
    activation_checkpointing: bool | None = False
    dataloader_pin_memory: bool = False

    def __post_init__(self: Any) -> None:
        self.use_cpu = self.use_cpu or not torch.cuda.is_available()
        if self.bf16 is None:
            self.bf16 = not self.fp16 and has_bf16()
        super().__post_init__()  # type: ignore[misc]


class RecordTrainer(LoopTrainer):
    """Trains a checkpoint in place, and saves it with its processor, so that the pipeline can load the result."""

    def __init__(
        self,
        model: GlocEhrForCausalLM,
        args: Any,
        processor: GlocEhrProcessor,
        train_dataset: Any,
        eval_dataset: Any,
        **kwargs: Any,
    ):
        if kwargs.get("peft_config") is not None:
            raise InputError("These trainers take no `peft_config`. Choose what learns with `trained_parts`.")
        if args.trained_parts is not None:
            train_only(model, args.trained_parts)
        self.processor, self.text = processor, processor.format
        datasets = {"train_dataset": as_dataset(train_dataset), "eval_dataset": as_dataset(eval_dataset)}
        super().__init__(model, args=args, processing_class=processor.tokenizer, **datasets, **kwargs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`. Calibration was fitted to the old weights, so the tasks are marked as uncalibrated."""
        for task in self.processor.tasks.values():
            task.is_calibrated = False
        output = super().train(*args, **kwargs)
        self.release_model()
        self.given_model.eval()
        self.model.config.use_cache = True  # `Trainer` turns it off.
        return output

    def save_model(self, output_dir: str | None = None, **kwargs: Any) -> None:
        super().save_model(output_dir, **kwargs)
        if self.args.should_save and not self.is_fsdp_enabled:
            self.processor.save_pretrained(os.fspath(output_dir or self.args.output_dir))


def load_parts(model: Any, processor: GlocEhrProcessor | None) -> tuple[GlocEhrForCausalLM, GlocEhrProcessor]:
    """The model, loaded if it is a name or a folder, and the processor, by default that of its checkpoint."""
    if isinstance(model, str | os.PathLike):
        model = GlocEhrForCausalLM.from_pretrained(model, dtype=torch.float32)
    if processor is None and model.name_or_path:
        processor = GlocEhrProcessor.from_pretrained(model.name_or_path)
    if processor is None or not hasattr(processor, "vocabulary"):
        raise InputError("Pass the checkpoint's `GlocEhrProcessor` as `processing_class`.")
    return model, processor


class Rows(Dataset):
    """A sequence of dicts as the `Dataset` that TRL demands. They may hold what Arrow cannot, such as data frames."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]):
        super().__init__(pa.table({"index": range(len(rows))}))
        self.rows = rows

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        return self.rows[index]

    def __getitems__(self, indices: list[int]) -> list[Mapping[str, Any]]:
        return [self.rows[index] for index in indices]

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return map(self.rows.__getitem__, range(len(self)))


def as_dataset(rows: Any) -> Any:
    if rows is None or isinstance(rows, Dataset | IterableDataset | dict):
        return rows
    if not isinstance(rows, Sequence) or not len(rows) or not isinstance(rows[0], Mapping):
        raise InputError("A dataset is a `datasets.Dataset` or a list of dicts, with at least one row.")
    return Rows(rows)


def read_case(processor: GlocEhrProcessor, row: Mapping[str, Any]) -> tuple[list[int], Positions]:
    """A row's prompt and record, as the pipeline reads them. `positions` is a record that has been read already."""
    if row.get("positions") is not None:
        return processor.format.prompt(row["question"]), row["positions"]
    if row.get("record") is None:
        raise InputError(f"Each row needs a `record`, and this one has only {', '.join(row)}.")
    task = processor.find_task(row.get("task"), row.get("question"))
    positions = processor.positions(processor.cut(row["record"], row.get("prediction_time")).events)
    return processor.format.prompt(task.question), positions.asking_about(
        task.test, task.direction, processor.vocabulary
    )


def read_label(row: Mapping[str, Any]) -> float:
    """The probability of Yes."""
    label: Any = row.get("label")
    try:
        share = float({YES: 1, NO: 0}[label.strip().title()] if isinstance(label, str) else label)
    except (KeyError, TypeError):
        share = -1
    if not 0 <= share <= 1:
        raise InputError(f"A row's `label` is true, false, Yes, No or the probability of Yes, and not {label!r}.")
    return share
