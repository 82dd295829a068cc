"""Writing the events. They are dealt into shards on disk, then sorted shard by shard, so memory stays bounded."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..dataset import EVENT_SCHEMA
from ..extract import Extract
from ..io.pipelining import one_ahead
from .timing import RULES, known_events

_GROUP_ROWS = 1 << 17
_DEAL_ROWS = 1 << 19
_SHARD_ROWS = 1 << 20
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
    subjects = db.arrow(f"""
        WITH sizes AS (
            SELECT position, sum(row_count) AS size FROM activity JOIN placed_subjects USING (subject) GROUP BY ALL
        ), parts AS (
            SELECT *, sum(coalesce(size, 0)) OVER (PARTITION BY split ORDER BY position) // {_SHARD_ROWS} AS part
            FROM subjects LEFT JOIN sizes USING (position)
        )
        SELECT subject_id, split,
               CAST(dense_rank() OVER (ORDER BY split <> 'train', split <> 'tuning', part) - 1 AS USMALLINT) AS shard
        FROM parts ORDER BY position
    """)
    subject_ids = subjects["subject_id"].to_numpy()
    names = {"code": codes["code"].combine_chunks(), "source_table": pa.array(extract.tables)}
    written, dealt = Written(np.zeros(len(codes), np.int64)), db.scratch / "dealt.arrow"
    pieces = _deal(extract, subjects["shard"].to_numpy(), dealt, written)
    recorded = np.zeros(len(subjects), bool)
    with closing(one_ahead(_sorted_shards(dealt, pieces))) as shards:
        for shard in shards:
            positions = shard["position"].to_numpy()
            recorded[positions] = True
            split = subjects["split"][positions[0]].as_py()
            number = sum(file.parent.name == split for file in written.files)
            written.files.append(folder / "data" / split / f"{number}.parquet")
            columns = {
                "subject_id": subject_ids[positions],
                "code": names["code"].take(shard["code_number"]),
                "source_table": names["source_table"].take(shard["source_table"]),
            }
            arrays = [columns[name] if name in columns else shard[name] for name in EVENT_SCHEMA.names]
            _write(pa.table(arrays, names=EVENT_SCHEMA.names).cast(EVENT_SCHEMA), positions, written.files[-1])
    db.store("unrecorded", pa.table({"subject_id": subject_ids[~recorded]}))
    db.run("DELETE FROM subjects WHERE subject_id IN (FROM unrecorded)")
    extract.remark("patients with no event left", "SELECT count(*) FROM unrecorded")
    return written


def _deal(extract: Extract, shard_of: np.ndarray, file: Path, written: Written) -> list[list[int]]:
    """Write the known events to `file` in batches that each belong to one shard, and return each shard's batches."""
    db, query = extract.db, known_events(extract.db)
    # The events must stream past the small tables. Left to itself, DuckDB may guess them to be the smaller side.
    db.run("SET disabled_optimizers = 'join_order,build_side_probe_side'; SET preserve_insertion_order = false")
    reader = db.connection.sql(query).to_arrow_reader(_DEAL_ROWS)
    pieces: list[list[int]] = [[] for _ in range(shard_of.max(initial=0) + 1)]
    with closing(one_ahead(iter(reader))) as batches, pa.ipc.new_file(file, reader.schema) as writer:
        for batch in batches:
            batch = _count(batch, extract, written)
            shards = shard_of[batch["position"].to_numpy()]
            batch, sizes = batch.take(np.argsort(shards, kind="stable")), np.bincount(shards)
            for shard, stop in zip(np.flatnonzero(sizes), np.cumsum(sizes[sizes > 0]), strict=True):
                pieces[shard].append(writer.stats.num_record_batches)
                writer.write_batch(batch.slice(stop - sizes[shard], sizes[shard]))
    db.run("RESET disabled_optimizers; RESET preserve_insertion_order")
    return pieces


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


def _sorted_shards(file: Path, pieces: list[list[int]]) -> Iterator[pa.Table]:
    with pa.OSFile(str(file)) as stream:
        reader = pa.ipc.open_file(stream)
        for numbers in filter(None, pieces):
            shard = pa.Table.from_batches([reader.get_batch(number) for number in numbers])
            yield shard.drop_columns(["rule", "counted"]).take(_order(shard))


def _order(shard: pa.Table) -> np.ndarray:
    """The rows by patient, time (static rows first), code and place in the source."""
    position, code, table, row = (
        shard[name].to_numpy().astype(np.int64) for name in ("position", "code_number", "source_table", "source_row")
    )
    time = shard["time"].to_numpy().view(np.int64)  # NaT is the least integer.
    # Sorting by one integer is several times faster than by many keys, so the keys are ranked and packed.
    _, moment = np.unique(time, return_inverse=True)
    order = np.argsort(table << 48 | row, kind="stable")
    key = ((position - position.min()) * (moment.max() + 1) + moment) * (code.max() + 1) + code
    return order[np.argsort(key[order], kind="stable")]


def _write(events: pa.Table, positions: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cuts = np.unique([*positions.searchsorted(positions[::_GROUP_ROWS]), len(events)])
    repeated = ["code", "text_value", "unit", "source_table"]
    with pq.ParquetWriter(path, EVENT_SCHEMA, use_dictionary=repeated, write_statistics=["subject_id"]) as writer:
        for start, stop in zip(cuts, cuts[1:], strict=False):
            writer.write_table(events.slice(start, stop - start), stop - start)
