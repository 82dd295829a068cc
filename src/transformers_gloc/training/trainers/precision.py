"""Where bfloat16 is used, and where it is not."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

from ...distributed import processes

ON_CPU = "cpu_attention"
#: Up to this many keys, plain attention trains faster than a fused one.
FEW_KEYS = 128


def has_bf16() -> bool:
    """Whether the hardware itself computes in bfloat16. Emulating it is slower than float32."""
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def tune_attention(model: PreTrainedModel, bf16: bool) -> None:
    if bf16 and processes().device.type == "cpu":
        model.set_attn_implementation(ON_CPU)


@contextmanager
def flushing_denormals() -> Iterator[None]:
    """A large vocabulary's softmax is full of denormal numbers, on which a CPU spends a third of a step."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@contextmanager
def casting_once(model: torch.nn.Module) -> Iterator[None]:
    """For decoding with no gradient. Autocast keeps its copy of a weight only if that requires one.

    On a CPU, casting a frozen backbone anew for each token takes longer than using it.
    """
    is_sharded = isinstance(model, FSDPModule)
    frozen = [weight for weight in model.parameters() if weight.is_cpu and not (weight.requires_grad or is_sharded)]
    try:
        for weight in frozen:
            weight.requires_grad_()
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


def _attend_on_cpu(
    module: torch.nn.Module, queries: torch.Tensor, keys: torch.Tensor, *rest: Any, **kwargs: Any
) -> Any:
    """SDPA's backward pass in bfloat16 is so slow on a CPU that a step takes twice as long as with either of these."""
    if torch.is_grad_enabled() and keys.shape[2] <= FEW_KEYS:
        return eager_attention_forward(module, queries, keys, *rest, **kwargs)
    with torch.autocast("cpu", enabled=False):
        widened = (None if part is None else part.float() for part in (queries, keys, *rest))
        return sdpa_attention_forward(module, *widened, **kwargs)


AttentionInterface.register(ON_CPU, _attend_on_cpu)
AttentionMaskInterface.register(ON_CPU, eager_mask)
