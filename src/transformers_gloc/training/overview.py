"""The plan that a run prints before it starts: how long each loop will be, what cuts it short, and a rough time."""

import math
import time
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from huggingface_hub.errors import StrictDataclassError

from ..distributed import processes
from ..progress import say
from .examples.sampling import examples_a_step, steps_for_epochs
from .runner.workspace import Workspace
from .settings import Loop, ModelLoop
from .sizing import DataSize
from .stages.backbone import backbone_config
from .trainers.precision import has_bf16

#: Seconds that an example costs outside the network, and the share of the device's peak that a small network reaches.
OVERHEAD, EFFICIENCY = 1e-4, 0.4
#: What a stage takes outside its loop: seconds on one core, for each case of a split.
OTHER_COSTS = {
    "vocabulary": ("train", 0.001),
    "distillation": ("train", 0.004),
    "baselines": ("train", 0.003),
    "evaluation": ("held_out", 0.001),
}
TYPICAL_POSITIONS = 40


class PlannedLoop(NamedTuple):
    """`wanted` steps would make all its epochs. An example takes `operations`, as multiply-adds in training."""

    name: str
    loop: Loop
    wanted: int
    operations: float

    @property
    def steps(self) -> int:
        return min(self.wanted, self.loop.max_steps)


def print_plan(workspace: Workspace, stages: list[str]) -> None:
    recipe, size = workspace.recipe, DataSize.of(workspace.dataset)
    loops = [each for each in planned_loops(workspace, size.patients) if each.name in stages and each.loop.runs]
    if not loops:
        return
    seconds = sum(_seconds(each, bool(recipe.backbone.name)) for each in loops)
    seconds += sum(cost * _cases(workspace, split) for name, (split, cost) in OTHER_COSTS.items() if name in stages)
    say(f"Plan for {size.patients:,} patients outside the held-out split, and {size.codes:,} codes", "bold")
    say(f"  Encoder width {recipe.encoder.hidden_size}, with up to {recipe.vocabulary.max_positions:,} positions")
    for each in loops:
        passes = each.loop.epochs * each.steps / max(each.wanted, 1)
        cut = f", cut by max_steps to {passes:.2g} of {each.loop.epochs:g} epochs" if each.steps < each.wanted else ""
        say(f"  {each.name}: about {each.steps:,} steps of {examples_a_step(each.loop)}{cut}")
    minutes = math.ceil(seconds / 60)
    expected = f"{minutes} min" if minutes < 120 else f"{minutes / 60:.0f} hours"
    say(f"  Expected time: roughly {expected}")


def planned_loops(workspace: Workspace, patients: int) -> Iterator[PlannedLoop]:
    """Examples are counted from the dataset, before any record has been cut."""
    recipe, cases = workspace.recipe, _cases(workspace)
    stays, backbone = len(workspace.dataset.stays("train")) or cases, _backbone_weights(workspace)
    moments = min(recipe.forecasting.moments, recipe.forecasting.moments_a_patient * patients)
    encoder = TYPICAL_POSITIONS * 12 * recipe.encoder.num_layers * recipe.encoder.hidden_size**2
    sizes = {  # The examples of an epoch, and the weights that an example passes through.
        "forecasting": (moments, 100 * recipe.forecasting.hidden_size**2),
        "encoder": (stays, encoder),
        "warmup": (cases, encoder),
        "distillation": (cases, encoder),
        "global_alignment": (stays, 60 * backbone),
        "local_alignment": (stays, 60 * backbone),
        "direct": (cases, encoder + 20 * backbone),
        "sft": (min(recipe.rationales.examples, recipe.rationales.epochs * cases), 120 * backbone),
        "grpo": (cases, 200 * recipe.grpo.completions * backbone),
    }
    for name, (examples, weights) in sizes.items():
        loop = getattr(recipe, name)
        is_frozen = isinstance(loop, ModelLoop) and (loop.lora_rank or "backbone" not in loop.train)
        yield PlannedLoop(name, loop, steps_for_epochs(loop, examples), (1.5 if is_frozen else 3) * weights)


def _seconds(planned: PlannedLoop, is_wide: bool) -> float:
    """Only a wide backbone gains much from bfloat16."""
    is_half = is_wide and isinstance(planned.loop, ModelLoop) and planned.loop.bf16 and has_bf16()
    speed = _operations_a_second(torch.bfloat16 if is_half else torch.float32)
    return planned.steps * examples_a_step(planned.loop) * (OVERHEAD + planned.operations / speed)


def _cases(workspace: Workspace, split: str = "train") -> int:
    most = workspace.recipe.vocabulary.max_cases if split == "train" else math.inf
    return int(sum(min(len(workspace.dataset.labels(task, split)), most) for task in workspace.dataset.tasks))


def _backbone_weights(workspace: Workspace) -> int:
    try:
        config = backbone_config(workspace.recipe.backbone)
    except (OSError, ValueError, StrictDataclassError):
        return 0  # Stage `backbone` says what is wrong with it.
    return 16 * config.num_hidden_layers * config.hidden_size**2


@cache
def _operations_a_second(dtype: torch.dtype) -> float:
    """Multiply-adds, from the quickest of a few products of matrices on this process's device."""
    device, times = processes().device, []
    matrix = torch.ones((width := 4096 if device.type == "cuda" else 384), width, dtype=dtype, device=device)
    for _ in range(5):
        start = time.perf_counter()
        (matrix @ matrix).sum().item()
        times.append(time.perf_counter() - start)
    return EFFICIENCY * processes().num_processes * width**3 / min(times)
