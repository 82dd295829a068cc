"""Hierarchies and titles that the user supplies."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from ...errors import InputError
from ..dataset import PreparedDataset
from ..io.columns import Kind
from ..io.database import Database
from ..io.files import find_tables
from ..io.table_files import open_table, reading
from ..io.tables import load
from ..names import storable_names
from ..settings import DataSettings
from .hierarchy import Hierarchy

_CODE_COLUMNS = ("code", "description", "parent_codes")
_OMOP_COLUMNS = {
    "concept": {
        "concept_id": Kind.INTEGER,
        **dict.fromkeys(["concept_name", "vocabulary_id", "concept_code"], Kind.CODE),
    },
    "concept_ancestor": dict.fromkeys(
        ["ancestor_concept_id", "descendant_concept_id", "min_levels_of_separation"], Kind.INTEGER
    ),
}
# The titles and direct parents of the `wanted` codes and of all their ancestors.
_OMOP_ROWS = """
    WITH named AS (
        SELECT concept_id AS id, vocabulary_id || '/' || concept_code AS code, concept_name FROM concept
    ), links AS (
        SELECT descendant_concept_id AS id, ancestor_concept_id AS above, min_levels_of_separation AS levels
        FROM concept_ancestor
    ), own AS (
        SELECT id FROM named SEMI JOIN wanted USING (code)
    ), needed AS (
        SELECT id FROM own UNION SELECT above FROM links SEMI JOIN own USING (id)
    )
    SELECT child.code, child.concept_name AS description, list(parent.code) AS parent_codes
    FROM needed JOIN named child USING (id) LEFT JOIN (FROM links WHERE levels = 1) USING (id)
    LEFT JOIN named parent ON parent.id = above GROUP BY ALL ORDER BY 1
"""


def load_hierarchy(dataset: PreparedDataset, paths: Sequence[Path] = ()) -> Hierarchy:
    """The hierarchy of the dataset's codes, with what `paths` add: tables of codes, or folders of OMOP's vocabulary."""
    names = storable_names(dataset)
    rows = [row | {"description": names[row["code"]]} for row in dataset.codes().to_pylist()]
    for path in paths:
        if not path.exists():
            raise InputError(f"The hierarchy {path} does not exist.")
        codes = [row["code"] for row in rows]
        if path.is_dir():
            tables = find_tables(path, _OMOP_COLUMNS)
            if absent := [name for name in _OMOP_COLUMNS if name not in tables]:
                raise InputError(f"The vocabulary folder {path} has no {absent[0]} table.")
            rows += _read_omop(tables, codes)
        else:
            rows += _read_file(path, codes)
    return Hierarchy(rows)


def _read_file(file: Path, codes: list[str]) -> list[dict[str, Any]]:
    """A table of codes, or OMOP's table of concepts, which alone gives titles and no parents."""
    with reading(file):
        table = open_table(file, [*_CODE_COLUMNS, *_OMOP_COLUMNS["concept"]])
        names = [name for name in _CODE_COLUMNS if table and name in table.names]
        if table and "concept_id" in table.names and "code" not in names:
            return _read_omop({"concept": [file]}, codes)
        if table is None or "code" not in names or len(names) < 2:
            raise InputError(f"The hierarchy {file} needs the column `code`, and `description` or `parent_codes`.")
        batches = table.batches(dict.fromkeys(names, pa.string()))
        rows = [row for batch in batches for row in pa.table(batch).to_pylist() if isinstance(row["code"], str)]
    for row in rows:
        if isinstance(row.get("parent_codes"), str):
            row["parent_codes"] = [parent.strip() for parent in row["parent_codes"].split("|")]
    return rows


def _read_omop(tables: dict[str, list[Path]], codes: list[str]) -> list[dict[str, Any]]:
    with TemporaryDirectory() as scratch, closing(Database(Path(scratch), DataSettings())) as db:
        for name, columns in _OMOP_COLUMNS.items():
            load(db, name, tables.get(name, []), columns, list(columns), quoted_tabs=False)
        db.store("wanted", pa.table({"code": pa.array(codes, pa.string())}))
        return db.arrow(_OMOP_ROWS).to_pylist()
