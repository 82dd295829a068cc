"""Many records as model input in flat arrays, from which batches of made-up records are drawn at little cost."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from ...models.ehr_positions import Positions, group_by_length
from ...models.forecast_inputs import ranges

#: The positions that a network reads at a time, and the records that are made at a time.
POSITIONS_A_PASS, ROWS_AT_ONCE = 4096, 8192


@dataclass
class Batch:
    """`count` records: the bank's `positions`, and in `rows`, sorted, the record that each belongs to."""

    positions: np.ndarray
    rows: np.ndarray
    count: int

    def by_length(self) -> Iterator[tuple[np.ndarray, "Batch"]]:
        """Parts whose records are of like length, each with the rows that it holds."""
        bounds = self.rows.searchsorted(np.arange(self.count + 1))
        lengths = np.diff(bounds)
        for rows in group_by_length(lengths, POSITIONS_A_PASS):
            positions = self.positions[ranges(bounds[rows], bounds[rows + 1])]
            yield rows, Batch(positions, np.arange(len(rows)).repeat(lengths[rows]), len(rows))


@dataclass
class Mixtures:
    """Patients who do not exist, each of which is the same whenever it is made.

    Attributes:
        pairs: `(count, 2)`, a record of the bank and another.
        swapped: The share of its concepts that are as they are in the other record, or absent.
        keys: What decides which concepts those are.
        dropout: The share of all concepts that go.
    """

    pairs: np.ndarray
    swapped: np.ndarray
    keys: np.ndarray
    dropout: float = 0

    def __getitem__(self, rows: np.ndarray | list[int]) -> "Mixtures":
        return Mixtures(self.pairs[rows], self.swapped[rows], self.keys[rows], self.dropout)


@dataclass
class PositionBank:
    """Record `r` has the positions from `offsets[r]` to `offsets[r + 1]` of `inputs` and `stays`."""

    inputs: dict[str, np.ndarray]
    stays: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, parts: Iterable[list[Positions]]) -> "PositionBank":
        """Ranks are multiples of a 64th, so half precision holds them exactly."""
        inputs, stays, lengths = [], [], [0]
        for part in parts:
            joined = {name: np.concatenate([record.inputs[name] for record in part]) for name in part[0].inputs}
            inputs.append({n: a.astype(np.int32 if a.dtype.kind == "i" else np.float16) for n, a in joined.items()})
            stays.append(np.concatenate([record.stays for record in part]))
            lengths += map(len, part)
        joined = {name: np.concatenate([part.pop(name) for part in inputs]) for name in list(inputs[0])}
        return cls(joined, np.concatenate(stays), np.cumsum(lengths))

    def take(self, records: np.ndarray) -> Batch:
        starts, stops = self.offsets[records], self.offsets[records + 1]
        return Batch(ranges(starts, stops), np.arange(len(records)).repeat(stops - starts), len(records))

    def mix(self, mixtures: Mixtures) -> Batch:
        """A mixture that would be empty is its first record."""
        both, count = self.take(mixtures.pairs.ravel()), len(mixtures.keys)
        rows, is_other = both.rows >> 1, both.rows & 1 > 0
        swaps, drops = _uniform(mixtures.keys[rows], self.inputs["ehr_concept_ids"][both.positions])
        is_kept = ((swaps < mixtures.swapped[rows]) == is_other) & (drops >= mixtures.dropout)
        is_kept |= (np.bincount(rows[is_kept], minlength=count) == 0)[rows] & ~is_other
        return Batch(both.positions[is_kept], rows[is_kept], count)

    @torch.no_grad()
    def read(
        self, reader: Callable[..., torch.Tensor], batch: Batch, device: torch.device | str = "cpu"
    ) -> torch.Tensor:
        """What `reader` gives for the `ehr_*` tensors of each record, on the CPU."""
        rows, parts = zip(*batch.by_length(), strict=True)
        return torch.cat([reader(**self.tensors(part, device)) for part in parts]).cpu()[np.concatenate(rows).argsort()]

    def tensors(self, batch: Batch, device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
        """The batch as `pad_positions` gives it, except that padding repeats a real position."""
        lengths = np.bincount(batch.rows, minlength=batch.count)
        mask = np.arange(lengths.max()) < lengths[:, None]
        positions = np.zeros(mask.shape, np.int64)
        positions[mask] = batch.positions
        taken = {name: torch.from_numpy(array.take(positions, 0)).to(device) for name, array in self.inputs.items()}
        widened = {name: each.float() if each.is_floating_point() else each.long() for name, each in taken.items()}
        return widened | {"ehr_attention_mask": torch.from_numpy(mask).to(device)}


def _uniform(keys: np.ndarray, concepts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two numbers from 0 to 1 for each pair, by a multiplicative hash. A generator for each record would be slow."""
    bits = (keys + concepts.astype(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits >> np.uint64(48)) / 2**16, (bits >> np.uint64(32) & np.uint64(0xFFFF)) / 2**16
