"""A token's description as the encoder sees it: embedded by the backbone, then centred, whitened and normalised."""

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

MAX_DESCRIPTION_TOKENS = 128
BATCH_SIZE = 128


@torch.no_grad()
def embed_texts(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> torch.Tensor:
    """`(texts, hidden_size)`: the mean of each text's final hidden states."""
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
        states[batch] = ((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)).cpu()
    return states


def whiten(states: torch.Tensor, centre: torch.Tensor, whitening: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.normalize((states - centre) @ whitening, dim=-1)
