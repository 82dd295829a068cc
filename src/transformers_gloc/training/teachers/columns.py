"""The encoder's inputs as the rows of a sparse matrix, for the teachers that read a table."""

import numpy as np
from scipy import sparse

from ..examples.bank import ROWS_AT_ONCE, Batch, PositionBank

#: The records from which the columns are chosen.
SURVEYED = 20_000
#: Added to each rank, since a sparse matrix's zeros are missing values.
SHIFT = 2


class Columns:
    """Each concept's latest position in the latest stay, and before it: its token and ranks, none of them 0.

    A statistic that repeats another of its concept, or never changes, has no column. So a test that is measured once
    counts as much as a column of a table does.

    Attributes:
        places: `(2 * concepts, 1 + statistics)`, the column of each token and statistic, or -1.
    """

    def __init__(self, bank: PositionBank, size: int):
        self.bank = bank
        self._last: tuple[Batch, sparse.csr_matrix] | None = None
        _, blocks, values = self._blocks(bank.take(np.arange(0, size, size // SURVEYED + 1)))
        self.places = np.full((2 * bank.inputs["ehr_concept_ids"].max() + 2, values.shape[1]), -1, np.int32)
        self.width, order = 0, blocks.argsort(kind="stable")
        found, starts = np.unique(blocks[order], return_index=True)
        for block, own in zip(found, np.split(values[order], starts[1:]), strict=True):
            distinct = np.sort(list({column.tobytes(): n for n, column in list(enumerate(own.T))[::-1]}.values()))
            kept = distinct[(np.ptp(own[:, distinct], axis=0) > 0) | (distinct == 0)]
            self.places[block, kept] = self.width + np.arange(len(kept))
            self.width += len(kept)

    def __call__(self, batch: Batch) -> sparse.csr_matrix:
        """The teachers of a blend ask for one batch in turn, and share its matrix."""
        if self._last is None or self._last[0] is not batch:
            self._last = batch, self._matrix(batch)
        return self._last[1]

    def _matrix(self, batch: Batch) -> sparse.csr_matrix:
        rows, blocks, values = self._blocks(batch)
        columns = self.places[blocks]
        is_kept = columns >= 0
        offsets = np.append(0, np.bincount(rows, is_kept.sum(1), batch.count).cumsum()).astype(np.int32)
        return sparse.csr_matrix((values[is_kept], columns[is_kept], offsets), (batch.count, self.width))

    def of_records(self, records: np.ndarray) -> sparse.csr_matrix:
        parts = np.split(records, range(ROWS_AT_ONCE, len(records), ROWS_AT_ONCE))
        return sparse.vstack([self._matrix(self.bank.take(part)) for part in parts], format="csr")

    def _blocks(self, batch: Batch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        inputs = self.bank.inputs
        blocks = 2 * inputs["ehr_concept_ids"][batch.positions] + (self.bank.stays[batch.positions] > 0)
        first = np.unique(batch.rows << 32 | blocks, return_index=True)[1]
        positions = batch.positions[first]
        ranks = [inputs["ehr_values"][positions].astype(np.float32) + SHIFT] if "ehr_values" in inputs else []
        tokens = inputs["ehr_input_ids"][positions].astype(np.float32)
        return batch.rows[first], blocks[first], np.column_stack([tokens, *ranks])
