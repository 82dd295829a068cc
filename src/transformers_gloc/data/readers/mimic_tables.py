"""What all of MIMIC-IV's tables share: a `subject_id`, and mostly a `hadm_id`."""

from collections.abc import Mapping
from pathlib import Path

from ..extract import Extract
from ..io.columns import Kind

# What tells a table's rows apart, where the columns that are read may not.
_ROW_IDS = "row_id|labevent_id|microevent_id|transfer_id|emar_seq|pharmacy_id|orderid|seq_num"


class Module:
    """Loads one table at a time, and makes events and descriptions from the table last loaded."""

    def __init__(self, extract: Extract, files: Mapping[str, list[Path]]) -> None:
        self.extract, self.files, self.table = extract, files, ""

    def load(self, table: str, times: str = "", text: str = "", integers: str = "", numbers: str = "") -> bool:
        """Load the columns named, of which those marked `?` may be absent. False if the source lacks the table."""
        if table not in self.files:
            return False
        kinds = {Kind.ID: "subject_id hadm_id?", Kind.KEY: f"{_ROW_IDS}?", Kind.TIME: times, Kind.CODE: text}
        kinds |= {Kind.INTEGER: integers, Kind.NUMBER: numbers}
        columns = {name: kind for kind, names in kinds.items() for name in names.split()}
        required = [name for name in columns if not name.endswith("?")]
        self.extract.load(
            table, self.files[table], {name.rstrip("?"): kind for name, kind in columns.items()}, required
        )
        self.table = table
        return True

    def lookup(self, table: str, **columns: Kind) -> None:
        self.extract.load_lookup(table, self.files.get(table, []), columns, list(columns)[:2])

    def events(self, columns: str, where: str = "true", join: str = "") -> None:
        selected = f"subject_id AS subject, hadm_id AS visit, source_row, row_id, {columns}"
        self.extract.add_events(self.table, f"SELECT {selected} FROM {self.table} {join} WHERE {where}")

    def derived(self, columns: str, where: str = "true") -> None:
        """A further event from each row that meets `where`."""
        self.events(f"true AS derived, {columns}", where)

    def describe(self, code: str, description: str, table: str | None = None) -> None:
        self.extract.db.run(
            f"INSERT INTO dictionary SELECT DISTINCT {code}, {description}, NULL FROM {table or self.table}"
        )
