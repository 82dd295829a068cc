"""The memory and disk that a recipe needs, computed from its sizes before any stage runs."""

import shutil
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pyarrow.compute as pc
import torch
from huggingface_hub.errors import StrictDataclassError

from ..data import PreparedDataset
from ..distributed import processes
from ..errors import InputError
from ..inference.batching import BATCH_BUDGET
from ..models import GlocEhrConfig, GlocEhrForCausalLM
from ..models.ehr_vocabulary import QUALIFIERS, STATISTICS
from ..progress import say
from .examples.sampling import split_batch
from .loop_trainer import wants_fsdp
from .settings import Alignment, Grpo, Loop, ModelLoop, Recipe, Sft
from .stages.backbone import backbone_config
from .trainers.loop import part_of
from .trainers.packing import MAX_LOGITS
from .trainers.precision import has_bf16

GB = 1e9
#: Python with its libraries or, on a GPU, CUDA's context and what the allocator wastes.
OVERHEAD = 1.5 * GB
#: Bytes that a token leaves for the backward pass, with bfloat16 and without. They were measured on one block of each
#: kind, and are for each unit of the backbone's width, of its MLP's, and of the encoder's.
SAVED = {True: (41, 8, 42), False: (48, 16, 72)}
QUESTION_TOKENS, RATIONALE_TOKENS = 40, 256
ENCODER_STAGES = ("encoder", "warmup", "distillation")
MODEL_STAGES = ("global_alignment", "local_alignment", "direct", "sft", "grpo")


@dataclass
class Need:
    """A stage's bytes. No batch is so small that it takes less memory than `states`: weights and their optimizer's."""

    states: float
    memory: float
    kept: float = 0
    scratch: float = 0


def check_resources(recipe: Recipe, dataset: PreparedDataset, out: Path, stages: Collection[str]) -> None:
    """Say what `stages` need. Refuse what cannot fit, and warn of what may not. Raises `InputError`."""
    if not set(stages) & {*ENCODER_STAGES, *MODEL_STAGES, "calibration", "evaluation"}:
        return
    types = dataset.codes()["type"].to_pylist()
    tokens = len(types) + len(QUALIFIERS["range"]) * types.count("measurement") + 2 * types.count("drug")
    stays = pc.value_counts(dataset.stays()["subject_id"]).field("counts").to_numpy().max(initial=1)
    positions = min(recipe.vocabulary.max_positions, len(types) * stays if recipe.vocabulary.pool_events else 1 << 30)
    try:
        most = estimate(recipe, len(types), tokens, positions, has_bf16())
        least = estimate(recipe, 2, 2, 1, has_bf16())  # Rare codes are dropped, so the tables' size is no certainty.
    except (OSError, ValueError, StrictDataclassError):
        return  # The stage that builds the model says what is wrong with it.
    stages, (where, memory) = [name for name in most if name in stages], _memory()
    free, largest = shutil.disk_usage(out).free, max(stages, key=lambda name: most[name].memory)
    disk = sum(most[name].kept for name in stages) + max(most[name].scratch for name in stages)
    needs = (
        f"This run needs up to {most[largest].memory / GB:.1f} GB of {where}, in stage {largest}, and "
        f"{disk / GB:.1f} GB of disk for its weights. There are {memory / GB:.1f} GB and {free / GB:.1f} GB."
    )
    if too_large := [name for name in stages if least[name].states > memory]:
        raise InputError(
            f"{needs} The weights and optimizer of {' and '.join(too_large)} do not fit, whatever the batch. Set "
            "lora_rank or frozen_blocks there, shard with FSDP, or take a smaller backbone or recipe."
        )
    if sum(least[name].kept for name in stages) > free:
        raise InputError(f"{needs} Free some space, or give an output folder on another disk.")
    say(needs, "dim")
    if most[largest].memory > memory:
        say(
            f"The longest records may not fit. If {largest} runs out of memory, lower its batch_size and raise its "
            "trainer.gradient_accumulation_steps. The run will go on from that stage.",
            "yellow",
        )
    if disk > free:
        say("The disk may fill up. The run would then stop, and could go on once there is room.", "yellow")


def estimate(recipe: Recipe, concepts: int, tokens: int, positions: int, bf16: bool) -> dict[str, Need]:
    """What each process needs in each stage that holds the model, for a vocabulary and records of these sizes."""
    config = _config(recipe, concepts, tokens)
    with torch.device("meta"):
        model = GlocEhrForCausalLM(config)
    parts = Counter[str]()
    for name, parameter in model.named_parameters():
        parts[part_of(name)] += parameter.numel()
    encoder = 4 * (parts["encoder"] + tokens * config.ehr_description_size)
    weights = 4 * (parts.total() - parts["encoder"]) + encoder
    needs = {}
    for name in (*ENCODER_STAGES, *MODEL_STAGES):
        loop: Loop = getattr(recipe, name)
        rows, is_half = split_batch(loop, processes().num_processes, name)[0] if loop.runs else 0, bf16 and loop.bf16
        if isinstance(loop, ModelLoop):
            own, trained = weights, _trained(model, parts, loop) * loop.runs
            activations = _activations(model, loop, rows, positions, is_half)
        else:
            own, trained = encoder, parts["encoder"] * loop.runs
            # A summary network is distilled without the transformer's layers.
            layers = 1 if getattr(loop, "common_concepts", 0) else config.ehr_num_hidden_layers
            activations = rows * positions * layers * config.ehr_hidden_size * SAVED[is_half][2]
        # A gradient and Adam's two moments, and in GRPO the reference's copy.
        states = own + 12 * trained / (processes().num_processes if wants_fsdp() else 1)
        states += 4 * trained * bool(isinstance(loop, Grpo) and loop.beta)
        # Two checkpoints are kept while a third is written, and a loop's phases each leave their weights.
        scratch = (min(loop.checkpoints, 3) * (own + 8 * trained) + 2 * own) * loop.runs
        needs[name] = Need(states, OVERHEAD + states + 2 * trained * is_half + activations, own, scratch)
    chains = BATCH_BUDGET // (64 * config.hidden_size) * (config.global_memory_size + RATIONALE_TOKENS)
    answering = OVERHEAD + weights * 1.5 + chains * _cache_bytes(config)
    return needs | {"calibration": Need(weights, answering, weights), "evaluation": Need(weights, answering)}


def _config(recipe: Recipe, concepts: int, tokens: int) -> GlocEhrConfig:
    backbone, encoder = backbone_config(recipe.backbone), recipe.encoder
    return GlocEhrConfig.from_backbone(
        backbone,
        **recipe.interface.model_dump(),
        ehr_vocab_size=tokens,
        ehr_num_concepts=concepts,
        ehr_num_statistics=len(STATISTICS) * recipe.vocabulary.pool_events,
        ehr_description_size=min(recipe.descriptions.size, backbone.hidden_size),
        ehr_hidden_size=encoder.hidden_size,
        ehr_num_hidden_layers=encoder.num_layers,
        ehr_num_attention_heads=encoder.num_heads,
        ehr_value_size=encoder.value_size,
        ehr_summary_concepts=min(concepts, recipe.distillation.common_concepts) * recipe.vocabulary.pool_events,
    )


def _projections(model: GlocEhrForCausalLM) -> list[torch.Size]:
    """The shapes of the matrices in one block of the backbone."""
    block = model.model.layers[0]
    parts = map(block.get_submodule, ("self_attn", "mlp"))
    return [weight.shape for part in parts for weight in part.parameters() if weight.ndim == 2]


def _trained(model: GlocEhrForCausalLM, parts: Counter[str], loop: ModelLoop) -> int:
    blocks = max(0, model.config.num_hidden_layers - loop.frozen_blocks)
    if loop.lora_rank:
        backbone = blocks * loop.lora_rank * sum(map(sum, _projections(model)))
    else:
        backbone = blocks * sum(s.numel() for s in _projections(model)) if loop.frozen_blocks else parts["backbone"]
        backbone *= "backbone" in loop.train
    return backbone + sum(parts[part] for part in loop.train if part != "backbone")


def _cache_bytes(config: GlocEhrConfig) -> int:
    """A token's keys and values in float32."""
    return 8 * config.num_hidden_layers * (config.num_key_value_heads or 1) * config.head_dim


def _activations(model: GlocEhrForCausalLM, loop: ModelLoop, rows: int, positions: int, bf16: bool) -> float:
    """At the longest records and responses, and with a backward pass through every block."""
    config, (by_width, by_mlp, by_encoder) = model.config, SAVED[bf16]
    width, blocks, tokens = config.hidden_size, config.num_hidden_layers, config.global_memory_size + QUESTION_TOKENS
    if isinstance(loop, Grpo):
        tokens += loop.completions * loop.max_completion_tokens * (1 + bool(loop.sufficiency_weight))
    elif isinstance(loop, Alignment | Sft):
        tokens += loop.max_response_tokens if isinstance(loop, Alignment) else RATIONALE_TOKENS
    block = rows * tokens * (by_width * width + by_mlp * config.intermediate_size)
    block += 2 * bf16 * sum(shape.numel() for shape in _projections(model))
    is_recomputed = loop.trainer.get("activation_checkpointing")
    text = blocks * rows * tokens * 4 * width + 2 * block if is_recomputed else blocks * block
    head = 4 * 4 * min(MAX_LOGITS, rows * tokens * config.vocab_size) + 2 * bf16 * config.vocab_size * width
    encoder = config.ehr_hidden_size * by_encoder * (config.ehr_num_hidden_layers if "encoder" in loop.train else 1)
    # The resampler's keys and values and, in soft selection, every position as a local slot.
    read = 8 * width * (config.resampler_num_layers + ("selector" in loop.train) * (3 + len(config.local_layers or ())))
    return text + head + rows * positions * (encoder + read)


def _memory() -> tuple[str, float]:
    """The name and the bytes of the memory that holds the model. A container may have less than its machine."""
    if (device := processes().device).type == "cuda":
        return "GPU memory", torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return "memory", total
