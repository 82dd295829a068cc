"""Writing the events: sorted once, streamed into Parquet files, and counted on the way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .dataset import EVENT_SCHEMA, SPLITS
from .extract import Extract
from .pipelining import one_ahead
from .timing import RULES, known_events

_GROUP_ROWS = 1 << 17
_SHARD_ROWS = 1 << 21
_DROPS = [number for number, rule in enumerate(RULES, 1) if rule.known is None]


@dataclass
class Written:
    """What went into the files."""

    code_counts: np.ndarray
    files: list[Path] = field(default_factory=list)


def write_events(extract: Extract, codes: pa.Table, folder: Path) -> Written:
    """Write `data/<split>/<n>.parquet`. A file, and each of its row groups, holds whole records."""
    db = extract.db
    db.run("CREATE TABLE placed_subjects AS FROM spelled_subjects JOIN subjects USING (subject_id)")
    subjects = db.arrow("SELECT subject_id, split FROM subjects ORDER BY position")
    subject_ids, splits = subjects["subject_id"].to_numpy(), subjects["split"].to_pylist()
    split_ends = np.cumsum([splits.count(split) for split in SPLITS])
    names = {"code": codes["code"].combine_chunks(), "source_table": pa.array(extract.tables)}
    written = Written(np.zeros(len(codes), np.int64))
    query = f"FROM ({known_events(db)}) ORDER BY position, time NULLS FIRST, code_number, source_table, source_row"
    batches = (_count(batch, extract, written) for batch in db.connection.sql(query).to_arrow_reader(_GROUP_ROWS))

    writer, rows = None, 0
    groups = one_ahead(_whole_records(batches, split_ends))
    try:
        for group in groups:
            positions = group["position"].to_numpy()
            split = splits[positions[0]]
            if writer is None or rows >= _SHARD_ROWS or written.files[-1].parent.name != split:
                if writer is not None:
                    writer.close()
                number = sum(file.parent.name == split for file in written.files)
                written.files.append(folder / "data" / split / f"{number}.parquet")
                writer, rows = _open(written.files[-1]), 0
            columns = {
                "subject_id": subject_ids[positions],
                "code": names["code"].take(group["code_number"]),
                "source_table": names["source_table"].take(group["source_table"]),
            }
            arrays = [columns[name] if name in columns else group[name] for name in EVENT_SCHEMA.names]
            writer.write_table(pa.table(arrays, names=EVENT_SCHEMA.names).cast(EVENT_SCHEMA), len(group))
            rows += len(group)
    finally:
        groups.close()
        if writer is not None:
            writer.close()
    return written


def _open(path: Path) -> pq.ParquetWriter:
    path.parent.mkdir(parents=True, exist_ok=True)
    repeated = ["code", "text_value", "unit", "source_table"]
    return pq.ParquetWriter(path, EVENT_SCHEMA, use_dictionary=repeated, write_statistics=["subject_id"])


def _count(batch: pa.RecordBatch, extract: Extract, written: Written) -> pa.RecordBatch:
    """Enter `batch` in the audit, and return the rows that no rule drops."""
    rules = batch["rule"].to_numpy()
    counted = batch["counted"].to_numpy(zero_copy_only=False)
    width = len(RULES) + 1
    outcomes = np.bincount((batch["source_table"].to_numpy().astype(np.int64) * width + rules)[counted])
    for outcome in np.flatnonzero(outcomes).tolist():
        table, rule, rows = extract.tables[outcome // width], outcome % width, int(outcomes[outcome])
        if rule in _DROPS:
            extract.dropped[table, RULES[rule - 1].name] += rows
            continue
        extract.kept[table] += rows
        if rule:
            extract.moved[table, RULES[rule - 1].name] += rows
    dropped = np.isin(rules, _DROPS)
    batch = batch.filter(pa.array(~dropped)) if dropped.any() else batch
    written.code_counts += np.bincount(batch["code_number"].to_numpy(), minlength=len(written.code_counts))
    return batch


def _whole_records(batches: Iterator[pa.RecordBatch], split_ends: np.ndarray) -> Iterator[pa.Table]:
    """The same rows, cut only between patients, and always between splits."""
    held = None
    for batch in batches:
        rows = pa.Table.from_batches([batch])
        held = rows if held is None else pa.concat_tables([held, rows])
        if len(held):
            positions = held["position"].to_numpy()
            complete = positions.searchsorted(positions[-1])
            cuts = np.unique(np.minimum([0, *positions.searchsorted(split_ends)], complete))
            yield from (held.slice(start, stop - start) for start, stop in zip(cuts, cuts[1:], strict=False))
            held = held.slice(complete)
    if held is not None and len(held):
        yield held
