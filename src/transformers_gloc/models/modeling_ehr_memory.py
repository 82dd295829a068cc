"""The global and local memories of a record, and the gated cross-attention that reads them."""

from dataclasses import dataclass, field

import torch
from torch import nn

from .configuration_gloc_ehr import GlocEhrConfig
from .modeling_ehr_encoder import mean_state
from .modeling_ehr_layers import RANK_PIECES, EhrAttention, EhrBlock, KeyValues, rank_pieces

#: The pointer leans on a test's ranks, and less on its encoded state, which tells one test from another.
STATE_WEIGHT = 0.25


@dataclass(eq=False)
class EhrMemory:
    """Encoded records. `generate` hands it on untouched, so a record is encoded once for all its tokens and beams.

    Attributes:
        global_states: `(records, global_memory_size, hidden_size)`.
        local_states: `(records, slots, hidden_size)`.
        local_mask: `(records, slots)`, false at an empty slot.
        local_positions: `(records, slots)`, the position that fills each slot.
        selector_logits: `(records, positions)`.
        record_ids: `(records,)`, equal for copies of one record.
        asked_states: `(records, hidden_size)`, the test that the question names, and zero where it names none.
        key_values: Each cross-attention's keys and values, kept while no gradient is needed.
    """

    global_states: torch.Tensor
    local_states: torch.Tensor
    local_mask: torch.Tensor
    local_positions: torch.Tensor
    selector_logits: torch.Tensor
    record_ids: torch.Tensor
    asked_states: torch.Tensor
    key_values: dict[nn.Module, KeyValues] = field(default_factory=dict)

    def __getitem__(self, records: torch.Tensor | list[int] | slice) -> "EhrMemory":
        tensors = {name: value[records] for name, value in vars(self).items() if name != "key_values"}
        kept = {module: (keys[records], values[records]) for module, (keys, values) in self.key_values.items()}
        return EhrMemory(**tensors, key_values=kept)


@dataclass
class Selection:
    """How the local memory is filled. The default is the top `local_memory_size`; training needs the others.

    Attributes:
        size: Slots, in place of `local_memory_size`.
        soft: Keep every candidate, weighted by its score, so that the selector gets a gradient.
        forced: `(records, positions)`, put in whatever their score.
        barred: `(records, positions)`, no candidates.
    """

    size: int | None = None
    soft: bool = False
    forced: torch.Tensor | None = None
    barred: torch.Tensor | None = None


class EhrResampler(nn.Module):
    """Learned queries read the encoded record into a fixed number of vectors of the backbone's width."""

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        self.queries = nn.Embedding(config.global_memory_size, config.hidden_size)
        self.mean_state = nn.Linear(config.ehr_hidden_size, config.hidden_size) if config.use_mean_state else None
        self.layers = nn.ModuleList(
            EhrBlock(config, config.hidden_size, config.ehr_hidden_size, config.resampler_num_heads)
            for _ in range(config.resampler_num_layers)
        )
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(self, ehr_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        latents = self.queries.weight.expand(len(ehr_states), -1, -1)
        if self.mean_state is not None:
            latents = latents + self.mean_state(mean_state(ehr_states, mask))[:, None]
        for layer in self.layers:
            latents = layer(latents, mask, source=ehr_states)
        return self.norm(latents)


class EhrPointer(nn.Module):
    """Hands the backbone the position of a test that the question names, which the selector may not have kept.

    It reads the ranks in the same way for every test, so what is learned from some tests holds for the others.
    They come twice, once mirrored for "low", since a small backbone does not learn to do that from the word alone.
    """

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        width = config.hidden_size
        self.state = nn.Linear(config.ehr_hidden_size, width)
        statistics = 2 * RANK_PIECES * config.ehr_num_statistics
        self.values = nn.Linear(statistics, width, bias=False) if statistics else None
        self.output = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, states: torch.Tensor, ranks: torch.Tensor | None, directions: torch.Tensor) -> torch.Tensor:
        """From `(rows, ehr_hidden_size)`, `(rows, statistics)` and `(rows, 1)`."""
        hidden_states = self.state(states) * STATE_WEIGHT
        if self.values is not None and ranks is not None:
            pieces = rank_pieces(torch.cat([ranks, ranks * directions], dim=-1))
            hidden_states = hidden_states + self.values(pieces.flatten(-2).to(self.values.weight.dtype))
        return self.output(hidden_states)


class EhrSelector(nn.Module):
    """Scores positions without seeing the question, and projects the best into the local memory.

    `finding_text` holds each event token's words as the backbone's token ids, padded with -1. In a `standardized`
    model, the other buffers centre and whiten their embeddings.
    """

    finding_text: torch.Tensor
    token_centre: torch.Tensor
    word_centre: torch.Tensor
    word_whitening: torch.Tensor

    def __init__(self, config: GlocEhrConfig):
        super().__init__()
        self.config = config
        width = config.ehr_hidden_size
        self.register_buffer(
            "finding_text", torch.empty(config.ehr_vocab_size, config.local_text_tokens, dtype=torch.long)
        )
        if config.standardized and config.local_text_tokens:
            self.register_buffer("token_centre", torch.empty(config.hidden_size))
            self.register_buffer("word_centre", torch.empty(config.hidden_size))
            self.register_buffer("word_whitening", torch.empty(config.hidden_size, config.hidden_size))
        self.scorer = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))
        self.projection = nn.Sequential(
            nn.Linear(width, config.hidden_size),
            nn.GELU(),
            nn.Linear(config.hidden_size, config.hidden_size),
            nn.LayerNorm(config.hidden_size),
        )

    def forward(
        self,
        ehr_states: torch.Tensor,
        mask: torch.Tensor,
        ehr_input_ids: torch.Tensor,
        embed_tokens: nn.Embedding,
        selection: Selection,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The local states, their mask and positions, and every position's logit."""
        logits = self.scorer(ehr_states).squeeze(-1).float()
        candidates = mask.bool() if selection.barred is None else mask.bool() & ~selection.barred
        scores = logits.masked_fill(~candidates, -1e9)
        if selection.forced is not None:
            scores = scores.masked_fill(selection.forced, 1e9)
        size = mask.shape[1] if selection.soft else selection.size or self.config.local_memory_size
        scores, positions = scores.sort(dim=1, descending=True, stable=True)
        scores, positions = scores[:, :size], positions[:, :size]
        states = self.projection(torch.take_along_dim(ehr_states, positions[..., None], dim=1))
        if self.config.local_text_tokens:
            tokens, token_of = ehr_input_ids.gather(1, positions).unique(return_inverse=True)
            words = self.sum_words(self.finding_text[tokens], embed_tokens)
            if self.config.standardized:
                words = (words - self.word_centre) @ self.word_whitening
            words = nn.functional.rms_norm(words, words.shape[-1:], eps=1e-6)
            # With plain indexing, threads add up the gradient in whatever order they come, and no seed would repeat.
            states = states + nn.functional.embedding(token_of, words)
        if selection.soft:
            # The weights come after the norm, which would cancel them, and average 1, as hard selection's do.
            weights = (scores / self.config.selector_temperature).softmax(dim=1) * candidates.sum(1, keepdim=True)
            states = states * weights[..., None].to(states.dtype)
        return states, (mask * candidates).gather(1, positions), positions, logits

    def sum_words(self, text: torch.Tensor, embed_tokens: nn.Embedding) -> torch.Tensor:
        """`(findings, hidden_size)` from rows of `finding_text`."""
        words = embed_tokens(text.clamp(min=0))
        return ((words - self.token_centre if self.config.standardized else words) * (text >= 0)[..., None]).sum(1)


class GatedCrossAttention(nn.Module):
    """Adds what the text reads from one memory, times sigmoid(gate).

    In a `standardized` model, queries are made from states with a fixed `centre` and `spread` taken out, and what is
    read is multiplied by the usual `scale` of the states that it joins.
    """

    is_open = True
    centre: torch.Tensor
    spread: torch.Tensor
    scale: torch.Tensor

    def __init__(self, config: GlocEhrConfig, starts_as_copier: bool = False):
        super().__init__()
        self.starts_as_copier = starts_as_copier
        self.norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.attention = EhrAttention(config, config.hidden_size, config.hidden_size, config.num_attention_heads)
        self.gate = nn.Parameter(torch.empty(1))  # FSDP2 cannot shard a scalar.
        self.is_standardized = config.standardized
        if config.standardized:
            for name, size in (("centre", config.hidden_size), ("spread", config.hidden_size), ("scale", 1)):
                self.register_buffer(name, torch.empty(size))

    def forward(
        self, hidden_states: torch.Tensor, memory: EhrMemory, states: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        if not self.is_open:
            return hidden_states
        if torch.is_grad_enabled():
            key_values = self.attention.key_values(states)
        else:
            if self not in memory.key_values:
                memory.key_values[self] = self.attention.key_values(states)
            key_values = memory.key_values[self]
        normed, weight = self.norm(hidden_states), self.gate.sigmoid()
        if self.is_standardized:
            normed, weight = (normed - self.centre) / self.spread, weight * self.scale
        return hidden_states + weight * self.attention(normed, key_values, mask)
