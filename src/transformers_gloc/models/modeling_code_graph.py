"""Graph attention over a fixed code hierarchy, in plain torch so that it travels in a checkpoint."""

import torch
from torch import nn
from torch.nn import functional
from transformers import initialization as init

NEGATIVE_SLOPE = 0.2


class GraphAttention(nn.Module):
    """One layer of a graph attention network (arXiv 1710.10903), with its heads concatenated."""

    def __init__(self, hidden_size: int, num_heads: int):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, hidden_size))
        self.source_attention = nn.Parameter(torch.empty(num_heads, hidden_size // num_heads))
        self.target_attention = nn.Parameter(torch.empty(num_heads, hidden_size // num_heads))
        self.bias = nn.Parameter(torch.empty(hidden_size))

    def init_weights(self) -> None:
        for weight in (self.weight, self.source_attention, self.target_attention):
            init.xavier_uniform_(weight)
        init.zeros_(self.bias)

    def forward(
        self, states: torch.Tensor, sources: torch.Tensor, targets: torch.Tensor, updated: torch.Tensor
    ) -> torch.Tensor:
        """What the rows `updated` of `states (nodes, hidden_size)` hear from their neighbours and from themselves.

        An edge leads from row `sources[i]` of `states` to row `targets[i]` of the result.
        """
        sources = torch.cat([sources, updated])
        targets = torch.cat([targets, torch.arange(len(updated), device=targets.device)])
        # The number of nodes differs at each step, and a CPU compiles a bfloat16 kernel for each new shape.
        with torch.autocast(states.device.type, enabled=False):
            heads = functional.linear(states, self.weight).float().unflatten(-1, self.source_attention.shape)
        as_source = (heads * self.source_attention).sum(-1)
        as_target = (heads.index_select(0, updated) * self.target_attention).sum(-1)
        scores = as_source.index_select(0, sources) + as_target.index_select(0, targets)
        scores = functional.leaky_relu(scores, NEGATIVE_SLOPE)

        # A softmax over the edges that reach each node.
        zeros = torch.zeros_like(as_target)
        highest = zeros.scatter_reduce(
            0, targets[:, None].expand_as(scores), scores.detach(), "amax", include_self=False
        )
        weights = (scores - highest[targets]).exp()
        weights = weights / zeros.index_add(0, targets, weights).index_select(0, targets)
        messages = (heads.index_select(0, sources) * weights[..., None]).flatten(1)
        heard = messages.new_zeros(len(updated), messages.shape[1]).index_add(0, targets, messages)
        return heard.to(states.dtype) + self.bias


class CodeGraph(nn.Module):
    """A vector for each node of a hierarchy, refined by residual layers of attention to its parents and children.

    `edges` is `(2, edges)`, a child above its parent. It is saved with the weights and never trained.
    """

    edges: torch.Tensor

    def __init__(self, num_nodes: int, num_edges: int, hidden_size: int, num_layers: int, num_heads: int):
        super().__init__()
        self.register_buffer("edges", torch.zeros(2, num_edges, dtype=torch.long))
        self.embedding = nn.Embedding(num_nodes, hidden_size)
        self.layers = nn.ModuleList(GraphAttention(hidden_size, num_heads) for _ in range(num_layers))

    def forward(self, node_ids: torch.Tensor) -> torch.Tensor:
        """`(*node_ids.shape, hidden_size)`. Only the nodes within reach of `node_ids` are computed."""
        nodes, places = node_ids.unique(return_inverse=True)
        hops = []
        for _ in self.layers:
            sources, targets = self._edges_into(nodes)
            inputs, rows = torch.cat([sources, nodes]).unique(return_inverse=True)
            hops.append((rows[: len(sources)], targets, rows[len(sources) :]))
            nodes = inputs
        states = self.embedding(nodes)
        for layer, (sources, targets, updated) in zip(self.layers, reversed(hops), strict=True):
            states = states.index_select(0, updated) + functional.elu(layer(states, sources, targets, updated))
        return functional.embedding(places, states)

    def _edges_into(self, nodes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The neighbours of `nodes`, and for each the place in `nodes` of the node that it speaks to."""
        places = nodes.new_full((self.embedding.num_embeddings,), -1)
        places[nodes] = torch.arange(len(nodes), device=nodes.device)
        targets = places[self.edges.flip(0).flatten()]
        return self.edges.flatten()[targets >= 0], targets[targets >= 0]
