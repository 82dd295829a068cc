"""A token's description as the encoder sees it: embedded by the backbone, then centred, whitened and normalised."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_DESCRIPTION_TOKENS = 128
BATCH_SIZE = 128


@torch.no_grad()
def embed_texts(
    backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str], last_token: bool = False
) -> torch.Tensor:
    """`(texts, hidden_size)`: the mean of each text's final hidden states, or that of its `last_token`."""
    states = torch.empty(len(texts), backbone.config.hidden_size)
    by_length = torch.tensor([len(text) for text in texts]).argsort(stable=True)
    for batch in by_length.split(BATCH_SIZE):
        inputs = tokenizer(
            [texts[index] for index in batch],
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=MAX_DESCRIPTION_TOKENS,
            split_special_tokens=True,
            return_tensors="pt",
        ).to(backbone.device)
        mask = inputs["attention_mask"]
        hidden = backbone(inputs["input_ids"], mask, use_cache=False).last_hidden_state
        if last_token:
            mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
        states[batch] = ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()
    return states


def fit_whitening(states: torch.Tensor, size: int, shrinkage: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre and the `(hidden_size, size)` transform onto the leading components.

    With fewer descriptions than dimensions, full whitening makes every pair equally distant; shrinkage prevents it.
    """
    variances, directions = torch.linalg.eigh(states.double().T.cov())
    variances, directions = variances.flip(0)[:size].clamp(min=0), directions.flip(1)[:, :size]
    scales = (variances + max(shrinkage, 1e-6) * variances.mean()).rsqrt()
    return states.mean(0), (directions * scales).float().contiguous()


def whiten(states: torch.Tensor, centre: torch.Tensor, whitening: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize((states - centre) @ whitening, dim=-1)
