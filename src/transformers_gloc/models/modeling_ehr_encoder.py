"""The description-informed EHR encoder."""

import torch
from torch import nn

from .configuration_gloc_ehr import GlocEhrConfig
from .modeling_code_graph import CodeGraph
from .modeling_ehr_layers import RANK_PIECES, EhrBlock, rank_pieces
from .modeling_ehr_summary import EhrSummary

GRAPH_LAYERS = 2


def mean_state(states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`(records, ehr_hidden_size)`, the mean over the positions that are no padding."""
    return ((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)).to(states.dtype)


class EhrValueEmbedding(nn.Module):
    """Embeds a pooled position's ranks: a table a concept, shared by its statistics, times a gate a statistic."""

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        self.tables = nn.Embedding(config.ehr_num_concepts, RANK_PIECES * config.ehr_value_size)
        self.gates = nn.Parameter(torch.empty(config.ehr_num_statistics, config.ehr_value_size))
        self.projection = nn.Linear(config.ehr_value_size, config.ehr_hidden_size, bias=False)
        self.shared = nn.Linear(RANK_PIECES * config.ehr_num_statistics, config.ehr_hidden_size, bias=False)

    def forward(self, concept_ids: torch.Tensor, ranks: torch.Tensor) -> torch.Tensor:
        pieces = rank_pieces(ranks).to(self.gates.dtype)
        tables = self.tables(concept_ids).unflatten(-1, (RANK_PIECES, -1))
        return self.projection((tables * (pieces @ self.gates)).sum(-2)) + self.shared(pieces.flatten(-2))


class EhrAncestry(nn.Module):
    """Embeds a concept's path in a code hierarchy with H-BERT's graph attention.

    `paths` is `(concepts, nodes)`: the concept's code and its ancestors, padded with -1.
    """

    paths: torch.Tensor

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        self.register_buffer("paths", torch.full(config.ehr_path_shape or (), -1))
        sizes = config.ehr_num_nodes, config.ehr_num_edges, config.ehr_hidden_size
        self.graph = CodeGraph(*sizes, GRAPH_LAYERS, config.ehr_num_attention_heads)

    def forward(self, concept_ids: torch.Tensor) -> torch.Tensor:
        # A concept that was added after training has no path, like padding, which is concept 0.
        concepts, places = concept_ids.where(concept_ids < len(self.paths), 0).unique(return_inverse=True)
        paths = self.paths[concepts]
        is_node = (paths >= 0)[..., None]
        sums = (self.graph(paths.clamp(min=0)) * is_node).sum(1)
        return nn.functional.embedding(places, sums * is_node.sum(1).clamp(min=1).to(sums.dtype).rsqrt())


class EhrEncoder(nn.Module):
    """A bidirectional transformer over a record's positions.

    With a `summary` network, the mean of a record's states is that network's output, and the transformer gives how each
    position differs from it.

    The buffers hold the frozen description table, and the centre and whitening that made it from the backbone's
    hidden states.
    """

    descriptions: torch.Tensor

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        width = config.ehr_hidden_size
        self.id_dropout = config.ehr_id_dropout
        self.register_buffer("descriptions", torch.empty(config.ehr_vocab_size, config.ehr_description_size))
        self.register_buffer("description_centre", torch.empty(config.hidden_size))
        self.register_buffer("whitening", torch.empty(config.hidden_size, config.ehr_description_size))
        self.description_projection = nn.Linear(config.ehr_description_size, width, bias=False)
        self.id_embedding = nn.Embedding(config.ehr_vocab_size, width)
        self.type_embedding = nn.Embedding(config.ehr_num_types, width)
        self.date_embedding = nn.Embedding(config.ehr_max_date_rank, width)
        self.age_embedding = nn.Linear(1, width, bias=False)
        self.value_embedding = EhrValueEmbedding(config) if config.ehr_num_statistics else None
        self.ancestry = EhrAncestry(config) if config.ehr_num_nodes else None
        self.dropout = nn.Dropout(config.ehr_dropout)
        self.layers = nn.ModuleList(
            EhrBlock(config, width, width, config.ehr_num_attention_heads, config.ehr_dropout)
            for _ in range(config.ehr_num_hidden_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.summary = EhrSummary(config) if config.ehr_summary_concepts else None

    def train(self, mode: bool = True) -> "EhrEncoder":
        """A frozen encoder has no dropout, so later stages train on the states that they will be given."""
        return super().train(mode and any(parameter.requires_grad for parameter in self.parameters()))

    def embed(
        self,
        ehr_input_ids: torch.Tensor,
        ehr_concept_ids: torch.Tensor,
        ehr_type_ids: torch.Tensor,
        ehr_date_ranks: torch.Tensor,
        ehr_ages: torch.Tensor,
        ehr_values: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each position on its own, as `(records, positions, ehr_hidden_size)`.

        Args:
            ehr_input_ids: `(records, positions)`, the finding: a concept with its qualifier.
            ehr_concept_ids: `(records, positions)`, the bare concept.
            ehr_type_ids: `(records, positions)`, the event type.
            ehr_date_ranks: `(records, positions)`, the rank of the date or, if pooled, the stay. The latest is 0.
            ehr_ages: `(records, positions)`, in centuries from the age of 50, and 0 where unknown.
            ehr_values: `(records, positions, statistics)`, ranks from -1 to 1, and 0 where absent.
        """
        ids = self.id_embedding(ehr_input_ids)
        if self.training:
            ids = ids * (torch.rand_like(ids[..., :1]) >= self.id_dropout)
        tokens, token_of = ehr_input_ids.unique(return_inverse=True)
        embeddings = (
            ids
            + nn.functional.embedding(token_of, self.description_projection(self.descriptions[tokens]))
            + self.type_embedding(ehr_type_ids)
            + self.date_embedding(ehr_date_ranks.clamp(max=self.date_embedding.num_embeddings - 1))
            + self.age_embedding(ehr_ages[..., None].to(ids.dtype))
        )
        if self.ancestry is not None:
            embeddings = embeddings + self.ancestry(ehr_concept_ids)
        if self.value_embedding is None:
            return embeddings
        return embeddings + self.id_embedding(ehr_concept_ids) + self.value_embedding(ehr_concept_ids, ehr_values)

    def forward(
        self, ehr_attention_mask: torch.Tensor, wanted: torch.Tensor | None = None, **ehr_inputs: torch.Tensor
    ) -> torch.Tensor:
        """`(records, positions, ehr_hidden_size)`, from the inputs of `embed` and a mask that is false at padding.

        With `wanted (records, count)`, it gives those positions alone, and the last layer computes no others.
        """
        is_full = ehr_attention_mask.dtype == torch.bool and ehr_attention_mask.all()
        hidden_states, mask = self.dropout(self.embed(**ehr_inputs)), None if is_full else ehr_attention_mask
        for layer in self.layers:
            hidden_states = layer(hidden_states, mask, wanted=wanted if layer is self.layers[-1] else None)
        states = self.norm(hidden_states)
        if self.summary is None:
            return states
        shift = self.mean_state(ehr_attention_mask, **ehr_inputs) - mean_state(states, ehr_attention_mask)
        return states + shift[:, None].to(states.dtype)

    def mean_state(self, ehr_attention_mask: torch.Tensor, **ehr_inputs: torch.Tensor) -> torch.Tensor:
        """`(records, ehr_hidden_size)`, the mean of what `forward` gives. A summary network needs no transformer."""
        if self.summary is None:
            return mean_state(self(ehr_attention_mask, **ehr_inputs), ehr_attention_mask)
        return self.summary(self.descriptions, ehr_attention_mask, **ehr_inputs)
