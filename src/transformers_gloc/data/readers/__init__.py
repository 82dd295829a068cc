"""One reader for each format. Each has `recognises(source)` and `read(source, extract)`, and applies no timing rule."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..extract import Extract
from ..io.columns import Kind
from ..settings import DataSettings
from ..spelling import COLUMN_NAMES
from . import ehrshot, eicu, fhir, mapping, meds, mimic, omop, physionet, physionet2019, table, wide
from .mapping.language import load_mapping, validate_mapping
from .mapping.patients import plain_split, refuse_unknown_splits
from .mapping.reuse import fit

# In the order in which they are tried: a plain table is whatever no other format claims.
READERS = {
    "physionet2012": physionet,
    "physionet2019": physionet2019,
    "ehrshot": ehrshot,
    "meds": meds,
    "omop": omop,
    "mimic-iv": mimic,
    "eicu": eicu,
    "fhir": fhir,
    "table": table,
    "wide": wide,
    "mapping": mapping,
}


def _described_format(settings: DataSettings) -> str | None:
    """`mapping` or `wide`, if the settings describe the source's tables. Then nothing needs to be recognised."""
    is_wide = any([settings.id_column, settings.target, settings.time_column, settings.split_column])
    described = "mapping" if settings.mapping else "wide" if is_wide else None
    if described and settings.format not in (None, described):
        raise InputError(f"The settings describe a source of format {described}, but format is {settings.format}.")
    return settings.format if settings.format in ("mapping", "wide") else described


def read_source(source: Path, extract: Extract) -> str:
    """Read `source` into `extract`, and return the name of its format."""
    settings = extract.db.settings
    chosen, stored = _described_format(settings), settings.trained_reading
    if stored and not (chosen or settings.format) and (fitted := fit(extract.db, stored["mapping"], source)):
        mapping.read_mapping(*fitted, extract, settled=True)
        chosen = stored["format"]
    else:
        chosen = _read_by_format(source, extract, chosen)
    if settings.splits:
        _read_splits(settings.splits, extract)
    return chosen


def _read_by_format(source: Path, extract: Extract, chosen: str | None) -> str:
    settings, hint = extract.db.settings, "If it has a column for each variable, give --id-column and --target."
    if settings.trained_reading:
        tables = ", ".join(settings.trained_reading["mapping"]["tables"])
        hint = f"Nor does it have the tables and columns that the model was trained on ({tables})."
    if chosen is None and (chosen := settings.format) and not READERS[chosen].recognises(source):
        raise InputError(f"{source} is not in format {chosen}, which has {READERS[chosen].LAYOUT}.")
    if chosen is None:
        chosen = next((name for name, reader in READERS.items() if reader.recognises(source)), None)
    if chosen is None:
        layouts = "".join(f"\n  {name}: {reader.LAYOUT}" for name, reader in READERS.items())
        raise InputError(f"{source} is in no format that can be read. The formats, and what each has:{layouts}\n{hint}")
    try:
        READERS[chosen].read(source, extract)
    except InputError as error:
        if chosen == "table" and " has no column " in str(error):
            raise InputError(f"{error}\n{hint}") from None
        raise
    return chosen


def _read_splits(file: Path, extract: Extract) -> None:
    """Put the user's splits in the place of the source's."""
    columns = {"|".join(COLUMN_NAMES["subject_id"]): Kind.ID, "split": Kind.TEXT}
    extract.load_lookup("split_file", [file], columns, ["subject_id", "split"])
    extract.db.run(f"""DELETE FROM source_splits;
        INSERT INTO source_splits SELECT subject_id, {plain_split("split")} FROM split_file""")
    refuse_unknown_splits(extract.db, str(file))


def _stored_tables(stored: dict[str, Any]) -> list[str]:
    return [name.lower() for name in validate_mapping(stored["mapping"], "The model's mapping is damaged:").files()]


def tables_to_read(tables: Collection[str], settings: DataSettings) -> list[str]:
    """Which of a database's `tables`, all named in lower case, are needed to prepare it."""
    if settings.mapping:
        wanted = load_mapping(settings.mapping).files()
    elif (stored := settings.trained_reading) and set(named := _stored_tables(stored)) & set(tables):
        wanted = named
    elif "person" in tables or "visit_occurrence" in tables:
        wanted = list(omop._TABLES)
    elif {"patient", "apacheapsvar"} <= set(tables):
        wanted = load_mapping(eicu.MAPPING).files()
    elif len(own := [name for name in tables if not name.startswith("concept")]) == 1:
        wanted = own
    else:
        raise InputError(
            f"The database has no OMOP tables, but these: {', '.join(sorted(tables))[:300] or 'none'}. "
            "Describe them with --mapping. `gloc map` drafts one."
        )
    return [name for name in dict.fromkeys(map(str.lower, wanted)) if name in tables]
