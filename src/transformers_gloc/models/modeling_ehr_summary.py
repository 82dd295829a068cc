"""The summary network: a record as a sum of one term for each position, followed by a small MLP."""

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization as init

from .configuration_gloc_ehr import GlocEhrConfig
from .modeling_ehr_layers import RANK_PIECES, rank_pieces

#: What a common concept's own layer makes of its statistics is this wide.
CONCEPT_WIDTH = 16


class EhrSummary(nn.Module):
    """Reads pooled positions with no attention, so that it trains several times faster than a transformer.

    Each of the common `concepts`, in the latest stay, has two layers of its own. Any other position goes through a
    shared layer, which also reads its description, and is then scaled and shifted by a row of `rare`.
    """

    concepts: torch.Tensor

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        width, count = config.ehr_hidden_size, config.ehr_summary_concepts
        pieces = RANK_PIECES * config.ehr_num_statistics
        self.register_buffer("concepts", torch.empty(count, dtype=torch.long))
        self.own = nn.Parameter(torch.empty(count, pieces, CONCEPT_WIDTH))
        self.shared = nn.Parameter(torch.empty(pieces, CONCEPT_WIDTH))
        self.own_bias = nn.Parameter(torch.empty(count, 1, CONCEPT_WIDTH))
        self.common = nn.Linear(count * (CONCEPT_WIDTH + 1), width)
        self.rare_input = nn.Linear(pieces + config.ehr_description_size, width)
        self.rare = nn.Embedding(2 * config.ehr_num_concepts, 2 * width)
        self.rare_scale = nn.Parameter(torch.empty(width))
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Dropout(2 * config.ehr_dropout), nn.Linear(2 * width, width)
        )

    def init_weights(self) -> None:
        """As for a small network trained from scratch. The backbone's own initialisation is too narrow for it."""
        init.copy_(self.concepts, torch.arange(len(self.concepts)))
        init.zeros_(self.rare_scale)
        init.normal_(self.own_bias, std=0.3)
        init.normal_(self.rare.weight, std=0.01)
        init.normal_(self.own, std=0.3 / len(self.shared) ** 0.5)
        init.normal_(self.shared, std=0.6 / len(self.shared) ** 0.5)
        layers = (module for module in self.modules() if isinstance(module, nn.Linear))
        for layer, gain in zip(layers, (0.6, 1, 1, 0.3), strict=True):
            init.normal_(layer.weight, std=gain / layer.in_features**0.5)

    def add_concepts(self, count: int) -> None:
        """Further concepts, which are known by their descriptions alone."""
        self.rare.weight = nn.Parameter(functional.pad(self.rare.weight, (0, 0, 0, 2 * count)))
        self.rare.num_embeddings += 2 * count

    def forward(
        self,
        descriptions: torch.Tensor,
        ehr_attention_mask: torch.Tensor,
        ehr_input_ids: torch.Tensor,
        ehr_concept_ids: torch.Tensor,
        ehr_date_ranks: torch.Tensor,
        ehr_values: torch.Tensor,
        **_: torch.Tensor,
    ) -> torch.Tensor:
        """`(records, ehr_hidden_size)`, from the encoder's table of descriptions and its inputs."""
        dtype, count = self.own.dtype, len(self.concepts)
        weights, is_earlier = ehr_attention_mask.to(dtype), ehr_date_ranks > 0
        slots = torch.searchsorted(self.concepts, ehr_concept_ids.contiguous()).clamp(max=count - 1)
        is_common = (self.concepts[slots] == ehr_concept_ids) & ~is_earlier & (weights > 0)

        # Each common concept gets a column. All other positions land in one more, which is cut off.
        given = torch.cat([ehr_values, ehr_attention_mask[..., None].to(ehr_values.dtype)], dim=-1)
        columns = given.new_zeros(len(given), count + 1, given.shape[-1])
        columns = columns.scatter(1, slots.where(is_common, count)[..., None].expand_as(given), given)
        columns = columns[:, :count].transpose(0, 1)
        pieces, present = rank_pieces(columns[..., :-1]).flatten(-2).to(dtype), columns[..., -1:].to(dtype)
        read = functional.gelu(torch.baddbmm(self.own_bias, pieces, self.own + self.shared))
        states = self.common(torch.cat([read * present, present], dim=-1).transpose(0, 1).flatten(1))

        at = (~is_common & (weights > 0)).nonzero(as_tuple=True)
        inputs = torch.cat([rank_pieces(ehr_values[at]).flatten(-2).to(dtype), descriptions[ehr_input_ids[at]]], dim=-1)
        scale, shift = self.rare(2 * ehr_concept_ids[at] + is_earlier[at]).chunk(2, dim=-1)
        terms = (functional.gelu(self.rare_input(inputs)) * (scale + self.rare_scale) + shift) * weights[at][:, None]
        states = states.to(terms.dtype).index_add(0, at[0], terms)
        return states + self.mlp(states)
