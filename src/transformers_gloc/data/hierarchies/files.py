"""Hierarchies and titles that the user supplies."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import duckdb

from ...errors import InputError
from ..dataset import PreparedDataset
from ..io.files import find_tables
from .hierarchy import Hierarchy

_OMOP_TABLES = ("concept", "concept_ancestor")
# The titles and direct parents of the `wanted` codes and of all their ancestors.
_OMOP_ROWS = """
    WITH named AS (
        SELECT CAST(concept_id AS BIGINT) AS id, vocabulary_id || '/' || concept_code AS code, concept_name FROM concept
    ), links AS (
        SELECT CAST(descendant_concept_id AS BIGINT) AS id, CAST(ancestor_concept_id AS BIGINT) AS above,
               CAST(min_levels_of_separation AS INTEGER) AS levels
        FROM concept_ancestor
    ), own AS (
        SELECT id FROM named WHERE code IN (SELECT unnest($wanted))
    ), needed AS (
        SELECT id FROM own UNION SELECT above FROM links SEMI JOIN own USING (id)
    )
    SELECT child.code, child.concept_name AS description, list(parent.code) AS parent_codes
    FROM needed JOIN named child USING (id) LEFT JOIN (FROM links WHERE levels = 1) USING (id)
    LEFT JOIN named parent ON parent.id = above GROUP BY ALL ORDER BY 1
"""


def load_hierarchy(dataset: PreparedDataset, paths: Sequence[Path] = ()) -> Hierarchy:
    """The hierarchy of the dataset's codes, with what `paths` add: tables of codes, or folders of OMOP's vocabulary."""
    rows = dataset.codes().to_pylist()
    for path in paths:
        if not path.exists():
            raise InputError(f"The hierarchy {path} does not exist.")
        try:
            with duckdb.connect(config={"temp_directory": ""}) as db:
                rows += _read_omop(db, path, (row["code"] for row in rows)) if path.is_dir() else _read_table(db, path)
        except (duckdb.Error, UnicodeError) as error:
            raise InputError(f"The hierarchy {path} cannot be read: {str(error).splitlines()[0]}") from None
    return Hierarchy(rows)


def _open(db: duckdb.DuckDBPyConnection, files: Sequence[Path]) -> duckdb.DuckDBPyRelation:
    names: Any = list(map(str, files))
    return (
        db.read_parquet(names) if files[0].suffix == ".parquet" else db.read_csv(names, header=True, all_varchar=True)
    )


def _read_table(db: duckdb.DuckDBPyConnection, file: Path) -> list[dict[str, Any]]:
    table = _open(db, [file]).to_arrow_table()
    if "code" not in table.column_names or not {"description", "parent_codes"} & set(table.column_names):
        raise InputError(f"The hierarchy {file} needs the column `code`, and `description` or `parent_codes`.")
    rows = [row for row in table.to_pylist() if isinstance(row["code"], str)]
    for row in rows:
        if isinstance(row.get("parent_codes"), str):
            row["parent_codes"] = [parent.strip() for parent in row["parent_codes"].split("|")]
    return rows


def _read_omop(db: duckdb.DuckDBPyConnection, folder: Path, codes: Iterable[str]) -> list[dict[str, Any]]:
    tables = find_tables(folder, _OMOP_TABLES)
    for name in _OMOP_TABLES:
        if name not in tables:
            raise InputError(f"The vocabulary folder {folder} has no {name} table.")
        _open(db, tables[name]).create_view(name)
    return db.sql(_OMOP_ROWS, params={"wanted": list(codes)}).to_arrow_table().to_pylist()
