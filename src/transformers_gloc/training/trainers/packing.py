"""Sequence packing for the trainers: the sequences of one record in one row, with one backward pass for all.

A record's sequences form a tree, which is laid out in one row. A token attends to its ancestors alone and keeps the
position that it has in its own sequence, so it gets the numbers that it would get there.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from ...models import GlocEhrForCausalLM
from ...models.answer_scoring import yes_no_log_odds
from ...models.modeling_ehr_layers import MASKED
from ...models.modeling_ehr_memory import EhrMemory
from ...models.response_format import NO, YES, ResponseFormat

#: Above this many logits, they are made in pieces, and made again in the backward pass.
MAX_LOGITS = 1 << 26
#: A row, and for Yes and for No the nodes whose states predict its tokens.
Answer = tuple[int, dict[tuple[int, ...], list[int]]]


@dataclass
class Scores:
    """The log-probability of each scored token, and the entropy of the distribution that it came from."""

    log_probs: torch.Tensor
    entropies: torch.Tensor
    is_top: torch.Tensor

    def padded(self, places: Sequence[range], width: int | None = None) -> "Scores":
        """`(sequences, width)` from the `places` that `Packed.add` gave, with zeros on the right."""
        starts, lengths = np.array([(place.start, len(place)) for place in places]).T[..., None]
        columns = np.arange(width or lengths.max())
        is_token = torch.from_numpy(columns < lengths).to(self.log_probs.device)
        indices = torch.from_numpy(starts + columns).to(is_token.device) * is_token
        return Scores(
            *(values.expand(len(indices), -1).gather(1, indices) * is_token for values in vars(self).values())
        )


class Packed:
    """Sequences for one forward pass: `add` them, `run` it, and then read `scores` and `log_odds`."""

    def __init__(self, model: GlocEhrForCausalLM, text: ResponseFormat, rows: int):
        self.model, self.text = model, text
        self.nodes: list[dict[tuple[int, int], int]] = [{} for _ in range(rows)]
        self.paths: list[list[list[int]]] = [[] for _ in range(rows)]
        self.reads: dict[tuple[int, int, float], int] = {}
        self.read_of: list[int] = []
        self.targets: list[int] = []

    def add(self, row: int, prefix: Sequence[int], scored: Sequence[int], temperature: float = 1) -> range:
        """Ask for the scores of the tokens `scored` after `prefix`. Gives their places among the `Scores`."""
        nodes, reads = self._predicting(row, prefix, scored), self.reads
        self.read_of += [reads.setdefault((row, node, temperature), len(reads)) for node in nodes]
        self.targets += scored
        return range(len(self.targets) - len(scored), len(self.targets))

    def add_answer(self, row: int, prefix: Sequence[int]) -> Answer:
        """Ask for the log-odds after a `prefix` that ends in the answer tag."""
        return row, {word: self._predicting(row, prefix, word) for word in map(self.text.encode, (YES, NO))}

    def _predicting(self, row: int, prefix: Sequence[int], scored: Sequence[int]) -> list[int]:
        """Add a sequence to the row's tree, and give the nodes whose states predict the tokens `scored`."""
        nodes, node = self.nodes[row], -1
        path = [node := nodes.setdefault((node, token), len(nodes)) for token in [*prefix, *scored][:-1]]
        self.paths[row].append(path)
        return path[len(prefix) - 1 :]

    def emptiest_row(self) -> int:
        return min(range(len(self.nodes)), key=lambda row: len(self.nodes[row]))

    def run(self, memory: EhrMemory | None) -> "Packed":
        """Row `n` is read with record `n` of the memory, if there is one."""
        self.states = self.model.model(**self._inputs(), ehr_memory=memory, use_cache=False).last_hidden_state
        return self

    def log_odds(self, answers: Sequence[Answer]) -> torch.Tensor:
        """`(answers,)` from what `add_answer` gave."""

        def states_for(word: tuple[int, ...]) -> torch.Tensor:
            places = [[row * self.states.shape[1] + node for node in nodes[word]] for row, nodes in answers]
            return torch.nn.functional.embedding(
                torch.tensor(places, device=self.states.device), self.states.flatten(0, 1)
            )

        return yes_no_log_odds(self.model, self.text, states_for)

    def scores(self) -> Scores:
        """Those of all the tokens that `add` asked for."""
        model, states, device = self.model, self.states, self.states.device
        rows, nodes, temperatures = (torch.tensor(column, device=device) for column in zip(*self.reads, strict=True))
        states = states.flatten(0, 1).index_select(0, rows * states.shape[1] + nodes) / temperatures[:, None]
        read_of, targets = (torch.tensor(values, device=device) for values in (self.read_of, self.targets))

        def read(states: torch.Tensor, read_of: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, ...]:
            log_probs = model.lm_head(states).float().log_softmax(-1)
            chosen = log_probs.flatten().index_select(0, read_of * log_probs.shape[1] + targets)
            with torch.no_grad():
                entropies = -log_probs.softmax(-1).mul_(log_probs).sum(-1)  # On a CPU, `exp` is several times slower.
                return chosen, entropies[read_of], chosen == log_probs.amax(-1)[read_of]

        size = max(1, MAX_LOGITS // model.config.vocab_size)
        if len(states) <= size:
            return Scores(*read(states, read_of, targets))
        places = [torch.nonzero(read_of // size == piece)[:, 0] for piece in range(-(-len(states) // size))]
        pieces = [
            checkpoint(read, part, read_of[place] % size, targets[place], use_reentrant=False)
            for part, place in zip(states.split(size), places, strict=True)
        ]
        order = torch.cat(places).argsort()
        return Scores(*(torch.cat(parts)[order] for parts in zip(*pieces, strict=True)))

    def _inputs(self) -> dict[str, torch.Tensor]:
        placeholder, device = self.model.config.ehr_token_id, self.model.lm_head.weight.device
        rows, width = len(self.nodes), max(map(len, self.nodes))
        # The first token stands in for padding, which no other token attends to.
        ids, positions = np.zeros((2, rows, width), np.int64)
        members = np.zeros((rows, max(map(len, self.paths)), width), np.float32)
        for row, (nodes, paths) in enumerate(zip(self.nodes, self.paths, strict=True)):
            ids[row, : len(nodes)] = [token for _, token in nodes]
            for index, path in enumerate(map(np.array, paths)):
                positions[row, path], members[row, index, path] = np.arange(len(path)), 1
        input_ids, position_ids, on_path = (torch.from_numpy(array).to(device) for array in (ids, positions, members))
        is_memory = input_ids == placeholder
        sees = (on_path.mT @ on_path > 0).tril() | (is_memory[:, :, None] & is_memory[:, None])
        mask = torch.where(sees, 0, MASKED).to(self.model.dtype)[:, None]
        return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": mask}
