"""What the encoder, the resampler and both routes share: how ranks are read, and attention over a set of vectors."""

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.qwen3.modeling_qwen3 import eager_attention_forward

KeyValues = tuple[torch.Tensor, torch.Tensor]
#: Added to the score of a key that must not be attended to. It fits in float16.
MASKED = -3e4
RANK_PIECES = 4


def normal_scores(ranks: torch.Tensor) -> torch.Tensor:
    """Ranks from -1 to 1 on a normal scale, which spreads out the extremes. The outer fifths pass ±1."""
    return (0.984 * ranks.float()).erfinv() * 1.77


def rank_pieces(ranks: torch.Tensor) -> torch.Tensor:
    """`(..., RANK_PIECES, statistics)`: linear pieces for far below the median, below, above and far above."""
    scores = normal_scores(ranks)
    inner = scores.clamp(-1, 1)
    return torch.stack([inner - scores, -inner, inner, scores - inner], dim=-2).clamp(min=0)


class EhrAttention(nn.Module):
    """Multi-head attention with no order among the keys. Keys are projected separately, so they can be cached."""

    is_causal = False
    num_key_value_groups = 1

    def __init__(self, config: PreTrainedConfig, hidden_size: int, source_size: int, num_heads: int):
        super().__init__()
        self.config = config
        self.num_heads = num_heads
        self.q_proj = nn.Linear(hidden_size, hidden_size, bias=False)
        self.kv_proj = nn.Linear(source_size, 2 * hidden_size, bias=False)
        self.o_proj = nn.Linear(hidden_size, hidden_size, bias=False)

    def key_values(self, source: torch.Tensor) -> KeyValues:
        """`(records, positions, source_size)` to keys and values of `(records, heads, positions, head_dim)`."""
        keys, values = self.kv_proj(source).unflatten(-1, (2, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, hidden_states: torch.Tensor, key_values: KeyValues, mask: torch.Tensor | None) -> torch.Tensor:
        """Attend from `(rows, length, hidden_size)` to positions, weighted by `mask (records, positions)` from 0 to 1.

        A record may have several consecutive rows, such as beams. They are folded into its query axis, so its keys
        are never copied.
        """
        keys, values = key_values
        queries = self.q_proj(hidden_states).view(len(keys), -1, self.num_heads, keys.shape[-1]).transpose(1, 2)
        bias = None if mask is None else mask[:, None, None].to(queries.dtype).log().clamp(min=MASKED)
        if bias is not None and bias.requires_grad and not queries.requires_grad:
            # On a GPU, SDPA's backward pass faults when only the mask needs a gradient (pytorch issue 148476).
            queries.requires_grad_()
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        output, _ = attend(self, queries, keys, values, bias, scaling=keys.shape[-1] ** -0.5)
        return self.o_proj(output.reshape(hidden_states.shape))


class EhrBlock(nn.Module):
    """A pre-norm transformer block that attends to its own input or, in the resampler, to another sequence."""

    def __init__(
        self, config: PreTrainedConfig, hidden_size: int, source_size: int, num_heads: int, dropout: float = 0
    ):
        super().__init__()
        self.attention_norm = nn.LayerNorm(hidden_size)
        self.attention = EhrAttention(config, hidden_size, source_size, num_heads)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.GELU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        hidden_states: torch.Tensor,
        mask: torch.Tensor | None,
        source: torch.Tensor | None = None,
        wanted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """With `wanted (records, count)`, only those positions are computed. They still attend to all."""
        normed = self.attention_norm(hidden_states)
        key_values = self.attention.key_values(normed if source is None else source)
        if wanted is not None:
            hidden_states, normed = (states.take_along_dim(wanted[..., None], 1) for states in (hidden_states, normed))
        hidden_states = hidden_states + self.dropout(self.attention(normed, key_values, mask))
        return hidden_states + self.dropout(self.mlp(hidden_states))
