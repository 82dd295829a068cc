"""Stage `descriptions`: each token's description, embedded by the backbone, then centred, whitened and normalised."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModel

from ...distributed import on_main, processes
from ...models.description_embedding import embed_texts, fit_whitening, whiten
from ..runner.workspace import Workspace

DESCRIPTIONS_FILE = "descriptions.safetensors"


@on_main
def build_descriptions(workspace: Workspace, folder: Path) -> None:
    size = workspace.config().ehr_description_size
    backbone = AutoModel.from_pretrained(workspace.backbone, dtype=torch.float32).to(processes().device)
    states = embed_texts(backbone, workspace.processor.tokenizer, workspace.vocabulary.typed_descriptions())
    if workspace.parent:
        encoder = workspace.parent.model.model.ehr_encoder
        centre, whitening = (encoder.get_buffer(name).cpu() for name in ("description_centre", "whitening"))
    else:
        centre, whitening = fit_whitening(states, size, workspace.recipe.descriptions.shrinkage)
    table = whiten(states, centre, whitening)
    save_file({"descriptions": table, "description_centre": centre, "whitening": whitening}, folder / DESCRIPTIONS_FILE)
