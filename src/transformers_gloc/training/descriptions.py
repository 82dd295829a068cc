"""Stage `descriptions`: each token's description, embedded by the backbone, then centred, whitened and normalised."""

from pathlib import Path

import torch
from accelerate import PartialState
from safetensors.torch import save_file
from transformers import AutoModel, PreTrainedModel, PreTrainedTokenizerBase

from ..progress import progress
from .workspace import Workspace

DESCRIPTIONS_FILE = "descriptions.safetensors"
MAX_DESCRIPTION_TOKENS = 128
BATCH_SIZE = 128


def build_descriptions(workspace: Workspace, folder: Path) -> None:
    size = workspace.config().ehr_description_size
    backbone = AutoModel.from_pretrained(workspace.backbone, dtype=torch.float32).to(PartialState().device)
    states = embed_texts(backbone, workspace.processor.tokenizer, workspace.vocabulary.typed_descriptions())
    centre, whitening = fit_whitening(states, size, workspace.recipe.descriptions.shrinkage)
    table = torch.nn.functional.normalize((states - centre) @ whitening, dim=-1)
    save_file({"descriptions": table, "description_centre": centre, "whitening": whitening}, folder / DESCRIPTIONS_FILE)


@torch.no_grad()
def embed_texts(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> torch.Tensor:
    """`(texts, hidden_size)`: the mean of each text's final hidden states."""
    states = torch.empty(len(texts), backbone.config.hidden_size)
    by_length = torch.tensor([len(text) for text in texts]).argsort(stable=True)
    for batch in progress(by_length.split(BATCH_SIZE), "Embedding descriptions"):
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


def fit_whitening(states: torch.Tensor, size: int, shrinkage: float) -> tuple[torch.Tensor, torch.Tensor]:
    """The centre and the `(hidden_size, size)` transform onto the leading components.

    With fewer descriptions than dimensions, full whitening makes every pair equally distant; shrinkage prevents it.
    """
    variances, directions = torch.linalg.eigh(states.double().T.cov())
    variances, directions = variances.flip(0)[:size].clamp(min=0), directions.flip(1)[:, :size]
    scales = (variances + max(shrinkage, 1e-6) * variances.mean()).rsqrt()
    return states.mean(0), (directions * scales).float().contiguous()
