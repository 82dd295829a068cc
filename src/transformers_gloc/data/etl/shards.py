"""Writing the events. They are dealt into shards on disk, then sorted shard by shard, so memory stays bounded.

Reads the query `timing.known_events`, `activity`, `spelled_subjects` and `subjects`. Makes `placed_subjects`, and takes
patients with no event left out of `subjects`.
"""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ..dataset import EVENT_SCHEMA
from ..extract import Extract
from ..io.pipelining import one_ahead
from ..spelling import parse_result
from .timing import RULES, known_events

_GROUP_ROWS = 1 << 17
_DEAL_ROWS = 1 << 19
_SHARD_ROWS = 1 << 20
# What becomes of a row: nothing, one of the timing rules, or being dropped as a repeat.
_OUTCOMES = ["", *(rule.name for rule in RULES), "exact repeat of another row"]
_REPEAT = len(_OUTCOMES) - 1
_DROPS = [*(number for number, rule in enumerate(RULES, 1) if rule.known is None), _REPEAT]


@dataclass
class Written:
    """What went into the files."""

    code_counts: np.ndarray
    untimed_counts: np.ndarray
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
    written, dealt = Written(*np.zeros((2, len(codes)), np.int64)), db.scratch / "dealt.arrow"
    pieces = _deal(extract, subjects["shard"].to_numpy(), dealt)
    recorded = np.zeros(len(subjects), bool)
    with closing(one_ahead(_sorted_shards(dealt, pieces))) as shards:
        for shard, outcomes in shards:
            _enter_in_audit(outcomes, extract)
            if not len(shard):
                continue
            numbers = shard["code_number"]
            written.code_counts += np.bincount(numbers.to_numpy(), minlength=len(codes))
            written.untimed_counts += np.bincount(numbers.filter(shard["time"].is_null()), minlength=len(codes))
            positions = shard["position"].to_numpy()
            recorded[positions] = True
            split = subjects["split"][positions[0]].as_py()
            number = sum(file.parent.name == split for file in written.files)
            written.files.append(folder / "data" / split / f"{number}.parquet")
            columns = {
                "subject_id": subject_ids[positions],
                "code": names["code"].take(numbers),
                "source_table": names["source_table"].take(shard["source_table"]),
                **_with_bounds(shard),
            }
            arrays = [columns[name] if name in columns else shard[name] for name in EVENT_SCHEMA.names]
            write_records(pa.table(arrays, names=EVENT_SCHEMA.names).cast(EVENT_SCHEMA), positions, written.files[-1])
    db.store("unrecorded", pa.table({"subject_id": subject_ids[~recorded]}))
    db.run("DELETE FROM subjects WHERE subject_id IN (FROM unrecorded)")
    extract.remark("patients with no event left", "SELECT count(*) FROM unrecorded")
    return written


def _deal(extract: Extract, shard_of: np.ndarray, file: Path) -> list[list[int]]:
    """Write the known events to `file` in batches that each belong to one shard, and return each shard's batches."""
    db, query = extract.db, known_events(extract.db)
    # The events must stream past the small tables. Left to itself, DuckDB may guess them to be the smaller side.
    db.run("SET disabled_optimizers = 'join_order,build_side_probe_side'; SET preserve_insertion_order = false")
    reader = db.connection.sql(query).to_arrow_reader(_DEAL_ROWS)
    pieces: list[list[int]] = [[] for _ in range(shard_of.max(initial=0) + 1)]
    with closing(one_ahead(iter(reader))) as batches, pa.ipc.new_file(file, reader.schema) as writer:
        for batch in batches:
            shards = shard_of[batch["position"].to_numpy()]
            batch, sizes = batch.take(np.argsort(shards, kind="stable")), np.bincount(shards)
            for shard, stop in zip(np.flatnonzero(sizes), np.cumsum(sizes[sizes > 0]), strict=True):
                pieces[shard].append(writer.stats.num_record_batches)
                writer.write_batch(batch.slice(stop - sizes[shard], sizes[shard]))
    db.run("RESET disabled_optimizers; RESET preserve_insertion_order")
    return pieces


def _sorted_shards(file: Path, pieces: list[list[int]]) -> Iterator[tuple[pa.Table, np.ndarray]]:
    """Each shard's kept rows in order, with the number of source rows by table and outcome."""
    with pa.OSFile(str(file)) as stream:
        reader = pa.ipc.open_file(stream)
        for numbers in filter(None, pieces):
            shard = pa.Table.from_batches([reader.get_batch(number) for number in numbers])
            order, keys = _order(shard)
            outcome = shard["rule"].to_numpy().copy()
            repeats = order[_repeats(keys, shard["fingerprint"].to_numpy()[order])]
            outcome[repeats[~np.isin(outcome[repeats], _DROPS)]] = _REPEAT
            by_table = shard["source_table"].to_numpy().astype(np.int64) * len(_OUTCOMES) + outcome
            kept = order[~np.isin(np.arange(len(_OUTCOMES)), _DROPS)[outcome[order]]]
            rows = shard.drop_columns(["rule", "counted", "fingerprint"]).take(kept)
            yield rows, np.bincount(by_table[shard["counted"].to_numpy()])


def _order(shard: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """The rows by patient, time (static rows first), code and place in the source, and a key of the first three."""
    position, code, table, row = (
        shard[name].to_numpy().astype(np.int64) for name in ("position", "code_number", "source_table", "source_row")
    )
    time = shard["time"].to_numpy().view(np.int64)  # NaT is the least integer.
    # Sorting by one integer is several times faster than by many keys, so the keys are ranked and packed.
    _, moment = np.unique(time, return_inverse=True)
    order = np.argsort(table << 48 | row, kind="stable")
    key = ((position - position.min()) * (moment.max() + 1) + moment) * (code.max() + 1) + code
    order = order[np.argsort(key[order], kind="stable")]
    return order, key[order]


def _repeats(keys: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """The places of rows that equal an earlier one in both. `keys` is sorted, so only neighbours need be compared."""
    same = keys[1:] == keys[:-1]
    rows = np.flatnonzero(np.append(same, False) | np.append(False, same))
    rows = rows[np.lexsort((fingerprints[rows], keys[rows]))]
    return rows[1:][(keys[rows[1:]] == keys[rows[:-1]]) & (fingerprints[rows[1:]] == fingerprints[rows[:-1]])]


def _enter_in_audit(counts: np.ndarray, extract: Extract) -> None:
    for index in np.flatnonzero(counts).tolist():
        position, outcome = divmod(index, len(_OUTCOMES))
        table, rows = extract.tables[position], int(counts[index])
        if outcome in _DROPS:
            extract.dropped[table, _OUTCOMES[outcome]] += rows
            continue
        extract.kept[table] += rows
        if outcome:
            extract.moved[table, _OUTCOMES[outcome]] += rows


def _with_bounds(shard: pa.Table) -> dict[str, pa.ChunkedArray]:
    """The results, where one such as `less than 10` has its bound as its number and `<10` as its text."""
    parsed = ((text, parse_result(text)) for text in pc.unique(shard["text_value"]).drop_null().to_pylist())
    if not (censored := {text: found for text, found in parsed if found and found[1]}):
        return {}
    index = pc.index_in(shard["text_value"], pa.array(list(censored), shard["text_value"].type))
    bounds = pa.array([bound if abs(bound) < 3e38 else None for bound, _ in censored.values()], pa.float32())
    texts = pa.array([f"{sign}{bound:.12g}" for bound, sign in censored.values()], shard["text_value"].type)
    return {
        "numeric_value": pc.coalesce(shard["numeric_value"], bounds.take(index)),
        "text_value": pc.coalesce(texts.take(index), shard["text_value"]),
    }


def event_writer(path: Path) -> pq.ParquetWriter:
    repeated = ["code", "text_value", "unit", "source_table"]
    return pq.ParquetWriter(path, EVENT_SCHEMA, use_dictionary=repeated, write_statistics=["subject_id"])


def write_records(events: pa.Table, positions: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    cuts = np.unique([*positions.searchsorted(positions[::_GROUP_ROWS]), len(events)])
    with event_writer(path) as writer:
        for start, stop in zip(cuts, cuts[1:], strict=False):
            writer.write_table(events.slice(start, stop - start), stop - start)
