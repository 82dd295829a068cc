"""From resources to one view for each kind. The rows wait on disk, so that their number costs no memory."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from datetime import UTC
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ....errors import InputError
from ...extract import Extract
from ...io.database import identifier, parquet
from .datatypes import TimeError, moment, target
from .files import Resource, resources, type_of
from .resources import KINDS, Links, Row, void_status

_IDS = ("subject_id", "id", "encounter", "part_of", "medication")
_TEXTS = (*_IDS, "code", "name", "text", "comment", "unit", "outcome", "dropped")
_NUMBERS = ("number", "range_low", "range_high")
_TIMES = ("time", "stored", "period_end", "end")
#: Each time also has `<name>_day` and `<name>_offset`, as a table's times have.
COLUMNS = pa.schema(
    {
        **dict.fromkeys(_TEXTS, pa.string()),
        **dict.fromkeys([*_NUMBERS, "updated"], pa.float64()),
        **dict.fromkeys(["billed", "diagnosis", "derived", "inpatient", "inpatient_if_long"], pa.bool_()),
        **dict.fromkeys(_TIMES, pa.timestamp("us")),
        **{f"{name}_day": pa.bool_() for name in _TIMES},
        **{f"{name}_offset": pa.int64() for name in _TIMES},
        "source_row": pa.int64(),
    }
)
_KIND_OF = {kind.lower(): kind for kind in KINDS}
_BATCH_ROWS = 1 << 14


def stage(files: list[Path], extract: Extract) -> Counter[str]:
    """Create the view `staged_<kind>` for each of `KINDS`, and return the number of resources of every kind met."""
    db, counts = extract.db, Counter[str]()
    waiting: dict[str, list[Row]] = defaultdict(list)
    with ExitStack() as stack:
        writers = {kind: stack.enter_context(pq.ParquetWriter(db.scratch / f"{kind}.fhir", COLUMNS)) for kind in KINDS}
        for file in files:
            for line, resource, links in resources(file):
                written = type_of(resource)
                counts[kind := _KIND_OF.get(written.lower(), written)] += 1
                if kind not in KINDS:
                    continue
                try:
                    waiting[kind] += _rows(kind, resource, links, counts[kind])
                except TimeError as error:
                    raise InputError(f"{file}, line {line}, {kind}: {error}.") from error
                except InputError:
                    raise
                except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
                    raise InputError(
                        f"{file}, line {line}: a field of this {kind} has another type than in FHIR R4. "
                        "Other releases of FHIR are not read."
                    ) from error
                if len(waiting[kind]) >= _BATCH_ROWS:
                    writers[kind].write_table(pa.Table.from_pylist(waiting.pop(kind), COLUMNS))
        for kind, rows in waiting.items():
            writers[kind].write_table(pa.Table.from_pylist(rows, COLUMNS))
    for kind in KINDS:
        staged, place = parquet(db.scratch / f"{kind}.fhir"), f"the {kind} resources"
        local = [
            f"{db.clock.local(staged, identifier(name), f'{name}_offset', place)} AS {identifier(name)}"
            for name in (_TIMES if counts[kind] else _TIMES[:1])
        ]
        db.run(f"CREATE VIEW staged_{kind} AS SELECT * REPLACE ({', '.join(local)}) FROM {staged}")
    return counts


def _rows(kind: str, resource: Resource, links: Links, number: int) -> list[Row]:
    own_id = resource.get("id")
    patient = resource.get("subject") or resource.get("patient")
    updated = (resource.get("meta") or {}).get("lastUpdated")
    shared = {
        "subject_id": own_id if kind == "Patient" else target(patient, "Patient", links),
        "id": own_id,
        "encounter": target(resource.get("encounter") or resource.get("context"), "Encounter", links),
        "updated": _seconds(updated) if updated else None,
        "source_row": number,
    }
    rows: list[Row] = [shared | row for row in KINDS[kind][0](resource, links)]
    # The audit counts a resource as kept if any of its parts is.
    rows.sort(key=lambda row: bool(row.get("dropped")))
    for index, row in enumerate(rows):
        row.update(derived=index > 0, dropped=void_status(resource) or row.get("dropped"))
        for name in row.keys() & _TEXTS:
            row[name] = None if row[name] in (None, "") else str(row[name]).encode(errors="replace").decode()
        for name in row.keys() & _NUMBERS:
            row[name] = None if row[name] in (None, "") else float(row[name])
        for name in row.keys() & _TIMES:
            row[name], row[f"{name}_day"], row[f"{name}_offset"] = moment(row[name]) if row[name] else (None,) * 3
    return rows


def _seconds(text: str) -> float:
    time, _, offset = moment(text)
    return time.replace(tzinfo=UTC).timestamp() - 60 * (offset or 0)
