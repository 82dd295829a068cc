"""The recurrent baselines. Both take one position an event, the latest first and padded on the right."""

from typing import Any

import torch
from torch import nn

MAX_DATE_RANK = 512


class EventSequenceModel(nn.Module):
    """An event is its token's embedding plus that of its date's rank."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float):
        super().__init__()
        self.tokens, self.dates = nn.Embedding(vocab_size, hidden_size), nn.Embedding(MAX_DATE_RANK, hidden_size)
        nn.init.normal_(self.tokens.weight, std=hidden_size**-0.5)
        nn.init.zeros_(self.dates.weight)
        self.dropout = nn.Dropout(dropout)
        self.register_state_dict_post_hook(_copy_weights)

    def read(self, events: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """`(records,)` log-odds from `(records, positions, hidden_size)` events and a mask that is false at padding."""
        raise NotImplementedError

    def forward(
        self, ehr_input_ids: torch.Tensor, ehr_date_ranks: torch.Tensor, ehr_attention_mask: torch.Tensor, **_: Any
    ) -> torch.Tensor:
        events = self.tokens(ehr_input_ids) + self.dates(ehr_date_ranks.clamp(max=MAX_DATE_RANK - 1))
        return self.read(events, ehr_attention_mask)


def _copy_weights(module: nn.Module, state: dict[str, torch.Tensor], *_: Any) -> None:
    """cuDNN keeps a GRU's weights as views of one buffer, and safetensors refuses to save views."""
    state.update({name: weight.clone() for name, weight in state.items()})


class Gru(EventSequenceModel):
    """A GRU (Cho et al., 2014) in the order of time, with a linear head on its last state and its mean state."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float):
        super().__init__(vocab_size, hidden_size, dropout)
        self.gru = nn.GRU(hidden_size, hidden_size, batch_first=True)
        self.head = nn.Linear(2 * hidden_size, 1)

    def read(self, events: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        # Padding stays on the right, where it cannot reach a state. Packing is far slower to train on a CPU.
        lengths, records = mask.sum(1, keepdim=True), torch.arange(len(mask), device=mask.device)
        earliest_first = (lengths - 1 - torch.arange(mask.shape[1], device=mask.device)).clamp(min=0)
        states = self.gru(events[records[:, None], earliest_first])[0]
        last, mean = states[records, lengths[:, 0] - 1], (states * mask[..., None]).sum(1) / lengths
        return self.head(self.dropout(torch.cat([last, mean], dim=-1)))[:, 0]


class Retain(EventSequenceModel):
    """RETAIN (Choi et al., 2016): two GRUs read back in time, one to weigh events and one to weigh their features."""

    def __init__(self, vocab_size: int, hidden_size: int, dropout: float):
        super().__init__(vocab_size, hidden_size, dropout)
        self.alpha_gru, self.beta_gru = (nn.GRU(hidden_size, hidden_size, batch_first=True) for _ in range(2))
        self.alpha, self.beta = nn.Linear(hidden_size, 1), nn.Linear(hidden_size, hidden_size)
        self.head = nn.Linear(hidden_size, 1)
        # With the feature weights near 0, a mean over hundreds of events would start with almost no gradient.
        nn.init.ones_(self.beta.bias)

    def read(self, events: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        alpha = self.alpha(self.alpha_gru(events)[0]).masked_fill(~mask[..., None], -torch.inf).softmax(1)
        beta = self.beta(self.beta_gru(events)[0]).tanh()
        return self.head(self.dropout((alpha * beta * events).sum(1)))[:, 0]
