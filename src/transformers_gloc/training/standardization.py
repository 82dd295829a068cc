"""Fitting new cross-attention to the scale of a pretrained backbone.

The late hidden states of such a backbone are tens of times larger than what a new layer adds to them, and a few
dimensions hold most of their variance. Its word embeddings share one direction. Left so, the text barely learns to read
the record. The statistics here are measured once and stay fixed, so they change how the model learns, and not what it
can express.
"""

from typing import Any

import torch
from torch import nn

from ..models import GlocEhrForCausalLM
from ..models.modeling_ehr_memory import GatedCrossAttention

#: A local slot starts as its words, with this much of its encoded state, whose projection is still random.
STATE_WEIGHT = 0.2
#: No dimension is stretched to more than this many times the median one.
MAX_STRETCH = 4


@torch.no_grad()
def standardize(model: GlocEhrForCausalLM, batch: dict[str, Any]) -> None:
    """Fill the buffers that `config.standardized` adds, from the responses of a `GlocEhrSFTCollator`'s batch."""
    inputs = {name: value.to(model.device) for name, value in batch.items() if name.startswith("ehr_")}
    is_response = (batch["labels"] != -100).to(model.device)

    def measure(module: Any, arguments: tuple) -> None:
        states = arguments[0][is_response].float()
        normed = nn.functional.rms_norm(states, states.shape[-1:])
        spreads = normed.std(0, correction=0)
        module.centre.copy_(normed.mean(0))
        module.spread.copy_(spreads.clamp(min=max(spreads.median().item() / MAX_STRETCH, 1e-3)))
        module.scale.copy_(states.square().mean(-1).sqrt().median())

    modules = [module for module in model.modules() if isinstance(module, GatedCrossAttention)]
    hooks = [module.register_forward_pre_hook(measure) for module in modules]
    with model.model.without_routes("global", "local"):
        model.model(
            *(batch[name].to(model.device) for name in ("input_ids", "attention_mask")), use_cache=False, **inputs
        )
    for hook in hooks:
        hook.remove()
    if model.config.local_text_tokens:
        _whiten_words(model)


def _whiten_words(model: GlocEhrForCausalLM) -> None:
    """Shrink what many findings' words have in common, and rotate nothing, so that a word can still be copied."""
    selector, embeddings = model.model.selector, model.model.embed_tokens
    selector.token_centre.copy_(embeddings.weight.mean(0))
    sums = torch.cat([selector.sum_words(text, embeddings) for text in selector.finding_text.split(1024)])
    variances, directions = torch.linalg.eigh(sums.double().T.cov())
    stretches = (variances.clamp(min=0) / variances.mean() + 1).rsqrt()
    selector.word_centre.copy_(sums.mean(0))
    selector.word_whitening.copy_(directions * stretches @ directions.T)
    selector.projection[-1].get_parameter("weight").fill_(STATE_WEIGHT)
