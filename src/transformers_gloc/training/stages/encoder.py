"""Stage `encoder`: pre-training by masked prediction and description contrast."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from transformers import TrainingArguments

from ...distributed import on_main
from ...models import GlocEhrConfig
from ...models.ehr_events import Events
from ...models.ehr_positions import Positions, pad_positions
from ...models.ehr_vocabulary import MASK_ID, EhrVocabulary
from ...models.modeling_ehr_encoder import EhrEncoder
from ...models.modeling_ehr_layers import normal_scores
from ...models.modeling_gloc_ehr import GlocEhrPreTrainedModel
from ..examples.augmentation import augment
from ..examples.sampling import Examples, count_steps
from ..examples.store import Case
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..trainers.loop import fit, make_arguments
from .descriptions import DESCRIPTIONS_FILE

ENCODER_FILE = "encoder.safetensors"
ONE_VISIT, LATEST_TRAJECTORY = 0.6, 0.3
CONTRAST_TEMPERATURE = 0.07
#: With more than twice as many tokens, the softmax is over the batch's targets and this many drawn at random.
SAMPLED_TOKENS = 1024


class EncoderForPretraining(GlocEhrPreTrainedModel):
    def __init__(self, config: GlocEhrConfig, contrast_weight: float, value_weight: float = 0):
        super().__init__(config)
        self.contrast_weight, self.value_weight = contrast_weight, value_weight
        self.ehr_encoder = EhrEncoder(config)
        self.token_head = nn.Linear(config.ehr_hidden_size, config.ehr_vocab_size)
        self.description_head = nn.Linear(config.ehr_hidden_size, config.ehr_description_size)
        self.value_head = nn.Linear(config.ehr_hidden_size, max(1, config.ehr_num_statistics))
        self.post_init()

    accepts_loss_kwargs = False

    def forward(
        self, labels: torch.Tensor, ranks: torch.Tensor | None = None, **ehr_inputs: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """`labels` is `(records, positions)`: the hidden token at a masked position, else -100.

        `ranks` holds the values from before the masking.
        """
        is_masked = labels != -100
        wanted = is_masked.byte().argsort(dim=1, descending=True, stable=True)[:, : int(is_masked.sum(1).max())]
        states, targets = self.ehr_encoder(wanted=wanted, **ehr_inputs)[is_masked.gather(1, wanted)], labels[is_masked]
        distinct, target_of = targets.unique(return_inverse=True)
        predicted = functional.normalize(self.description_head(states), dim=-1)
        similarities = predicted @ self.ehr_encoder.descriptions[distinct].T / CONTRAST_TEMPERATURE
        contrast = functional.cross_entropy(similarities, target_of)
        loss = self._token_loss(states, targets, distinct, target_of) + self.contrast_weight * contrast
        if ranks is not None:
            predicted = self.value_head(states).float()
            loss = loss + self.value_weight * functional.mse_loss(predicted, normal_scores(ranks[is_masked]))
        return {"loss": loss}

    def _token_loss(
        self, states: torch.Tensor, targets: torch.Tensor, distinct: torch.Tensor, target_of: torch.Tensor
    ) -> torch.Tensor:
        """The cross-entropy over all tokens or, for a large vocabulary, a sampled softmax that estimates it."""
        if (size := self.token_head.out_features) <= 2 * SAMPLED_TOKENS:
            return functional.cross_entropy(self.token_head(states), targets)
        drawn = torch.randint(size, (SAMPLED_TOKENS,), device=states.device)
        tokens = torch.cat([distinct, drawn[~torch.isin(drawn, distinct)]])
        weight, bias = (tensor.index_select(0, tokens) for tensor in (self.token_head.weight, self.token_head.bias))
        # A drawn token stands for all those that were not.
        is_drawn = torch.arange(len(tokens), device=states.device) >= len(distinct)
        logits = functional.linear(states, weight, bias + is_drawn * math.log(size / SAMPLED_TOKENS))
        return functional.cross_entropy(logits, target_of)


def pretrain_encoder(workspace: Workspace, folder: Path) -> None:
    settings, seed = workspace.recipe.encoder, workspace.recipe.seed
    model = EncoderForPretraining(workspace.config(summary=False), settings.contrast_weight, settings.value_weight)
    model.ehr_encoder.load_state_dict(load_file(workspace.folder("descriptions") / DESCRIPTIONS_FILE), strict=False)
    if workspace.ancestry is not None:
        model.ehr_encoder.load_state_dict(workspace.ancestry.buffers(), strict=False)

    stays = workspace.store.stays("train")
    if workspace.parent:  # Masked prediction would undo what it has learned from its labels.
        workspace.parent.copy_into(model.ehr_encoder, workspace.vocabulary, "model.ehr_encoder.")
    elif steps := count_steps(settings, len(stays)):
        examples = Examples(workspace.schedule(stays, settings, steps), [], partial(collate_masked, workspace))
        arguments = make_arguments(TrainingArguments, settings, folder / "loop", steps, seed, None)
        fit(LoopTrainer(model, arguments, **examples.trainer_arguments()), "Masked prediction")
    on_main(save_file)(model.ehr_encoder.state_dict(), folder / ENCODER_FILE)


def collate_masked(workspace: Workspace, pairs: list[tuple[Case, int]]) -> dict[str, torch.Tensor]:
    settings, vocabulary = workspace.recipe.encoder, workspace.vocabulary
    cases, randoms = [case for case, _ in pairs], [np.random.default_rng(seed) for _, seed in pairs]
    records = [
        augment(sample_visits(workspace.events(case), random), settings, random)
        for case, random in zip(cases, randoms, strict=True)
    ]
    batch = workspace.many_positions(cases, records)
    for positions, random in zip(batch, randoms, strict=True):
        if settings.value_weight and "ehr_values" in positions.inputs:
            positions.inputs["ranks"] = positions.inputs["ehr_values"].copy()
        masked = choose_masked(positions, vocabulary, settings.mask_share, random)
        positions.inputs["labels"] = np.full(len(positions), -100)
        positions.inputs["labels"][masked] = positions.token_ids[masked]
        hide(positions, masked, vocabulary, random.random(len(masked)) < settings.keep_concept)
    inputs = pad_positions(batch)
    return inputs | {"labels": inputs["labels"].masked_fill(~inputs["ehr_attention_mask"], -100)}


def sample_visits(events: Events, random: np.random.Generator) -> Events:
    """One visit, the latest trajectory or a run of visits, each with the static facts."""
    kind = random.random()
    if ONE_VISIT <= kind < ONE_VISIT + LATEST_TRAJECTORY or not events.stay.any():
        return events
    first, last = np.sort(random.choice(np.unique(events.stay), 1 if kind < ONE_VISIT else 2))[[0, -1]]
    return events[((first <= events.stay) & (events.stay <= last)) | np.isnan(events.hours)]


def choose_masked(
    positions: Positions, vocabulary: EhrVocabulary, share: float, random: np.random.Generator, most: int | None = None
) -> np.ndarray:
    """That share of the positions that are findings, and at least one position."""
    eligible = np.flatnonzero(vocabulary.is_citable[positions.token_ids])
    eligible = eligible if len(eligible) else np.arange(len(positions))
    return random.permutation(eligible)[: max(1, round(share * len(eligible)))][:most]


def hide(positions: Positions, masked: np.ndarray, vocabulary: EhrVocabulary, keep_concept: np.ndarray | bool) -> None:
    """Take the id, the description and the values from `masked` positions. One with levels may keep its concept."""
    inputs = positions.inputs
    concepts = inputs["ehr_concept_ids"][masked]
    shown = np.where(keep_concept & vocabulary.is_numeric[concepts], concepts, MASK_ID)
    inputs["ehr_input_ids"][masked] = inputs["ehr_concept_ids"][masked] = shown
    if "ehr_values" in inputs:
        inputs["ehr_values"][masked] = 0
