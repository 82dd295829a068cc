"""Streams the hospital to a folder, a block of patients at a time."""

import gzip
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as csv
import pyarrow.parquet as pq

from ...errors import InputError
from ...folders import replacing_whole
from ..etl.recognition import SIMULATION_MARKER
from .catalog import load_catalog
from .events import draw_exposures, draw_measurements, write_notes
from .omop import COLUMNS, Block, vocabulary_tables
from .stays import draw_stays
from .truth import truth_tables

BLOCK_PATIENTS = 1_000
_OWN_FILE = re.compile(rf"({'|'.join(COLUMNS)})\.csv(\.gz)?|truth/(risks|causes)\.parquet|{SIMULATION_MARKER}")


def simulate(out: Path, patients: int, seed: int = 0, compress: bool = False) -> None:
    """Write a synthetic hospital to `out` as OMOP 5.4 CSV, with the true risks and causes under `out/truth`.

    The same arguments give the same bytes. `out` appears whole or not at all, and replaces an earlier simulation.
    """
    if patients < 1:
        raise InputError(f"The number of patients must be at least 1, not {patients}.")
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    with replacing_whole(Path(out), SIMULATION_MARKER, lambda name: bool(_OWN_FILE.fullmatch(name))) as folder:
        (folder / "truth").mkdir()
        facts = {"patients": patients, "seed": seed, "rows": _write_tables(folder, patients, seed, compress)}
        (folder / SIMULATION_MARKER).write_text(json.dumps(facts, indent=2) + "\n")


def _blocks(patients: int, seed: int, written: dict[str, int]) -> Iterator[dict[str, pa.Table]]:
    catalog = load_catalog()
    yield vocabulary_tables(catalog)
    for first in range(0, patients, BLOCK_PATIENTS):
        rng = np.random.default_rng([seed, first])
        people, stays = draw_stays(rng, catalog, np.arange(first, min(first + BLOCK_PATIENTS, patients)) + 1)
        exposures = draw_exposures(rng, catalog, stays)
        block = Block(catalog, people, stays, written)
        notes = write_notes(catalog, people, stays, exposures)
        clinical = block.tables(draw_measurements(rng, catalog, stays), exposures, notes)
        yield clinical | truth_tables(catalog, stays, block.person_ids, block.visit_ids)


def _write_tables(folder: Path, patients: int, seed: int, compress: bool) -> dict[str, int]:
    written: dict[str, int] = {}
    writers: dict[str, Any] = {}
    with ExitStack() as stack:

        def open_writer(name: str, schema: pa.Schema) -> Any:
            if name not in COLUMNS:
                return pq.ParquetWriter(folder / "truth" / f"{name}.parquet", schema)
            file: Any = stack.enter_context((folder / f"{name}.csv{'.gz' * compress}").open("wb"))
            if compress:
                file = stack.enter_context(gzip.GzipFile(fileobj=file, mode="wb", compresslevel=1, mtime=0))
            return csv.CSVWriter(file, schema, write_options=csv.WriteOptions(batch_size=16_384, quoting_header="none"))

        for tables in _blocks(patients, seed, written):
            for name, table in tables.items():
                if name not in writers:
                    writers[name] = stack.enter_context(open_writer(name, table.schema))
                writers[name].write_table(table)
                written[name] = written.get(name, 0) + table.num_rows
    return written
