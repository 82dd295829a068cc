"""What a reader hands over: the common events and visits, before any rule is applied."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path

from .dataset import Task
from .io.columns import Kind
from .io.database import Database, identifier, listed
from .io.tables import load
from .provenance import Origin
from .spelling import canonical_code

_EVENT = {
    "subject": "VARCHAR",  # The patient's id as the source writes it.
    "time": "TIMESTAMP",  # As stamped in the source.
    "day_only": "BOOLEAN",  # The source gives a date and no time.
    "stored": "TIMESTAMP",  # When a result was stored or reported.
    "period_end": "TIMESTAMP",  # For a total or a length: the end of the period that it covers.
    "code": "VARCHAR",
    "type": "event_type",
    "family": "VARCHAR",  # In a source with one table of events: the table that this row would have come from.
    "numeric_value": "DOUBLE",
    "text_value": "VARCHAR",  # A result such as "<5" belongs here. Its bound becomes the number.
    "unit": "VARCHAR",
    "range_low": "DOUBLE",
    "range_high": "DOUBLE",
    "end": "TIMESTAMP",  # Of a drug.
    "end_day_only": "BOOLEAN",
    "visit": "VARCHAR",
    "billed": "BOOLEAN",  # Coded for the bill, or as a final diagnosis.
    "diagnosis": "BOOLEAN",  # A diagnosis that is not marked as an admitting one, a complaint or a listed problem.
    "static": "BOOLEAN",  # Holds at all times if it has no time.
    "died": "BOOLEAN",  # On a discharge.
    "survived": "BOOLEAN",  # On a discharge: the source says that the patient left alive.
    "dropped": "VARCHAR",  # Why the reader leaves the row out.
    "derived": "BOOLEAN",  # A further event from a row that is already counted.
    "row_id": "BIGINT",  # The row's own id. Rows that are equal in this and in all else are kept once.
    "source_row": "BIGINT",
}
_VISIT = {
    "subject": "VARCHAR",
    "visit": "VARCHAR",
    "start": "TIMESTAMP",
    "start_day_only": "BOOLEAN",
    "end": "TIMESTAMP",
    "end_day_only": "BOOLEAN",
    "inpatient": "BOOLEAN",
    "inpatient_if_long": "BOOLEAN",  # Emergency, observation and day-surgery visits.
    "died": "BOOLEAN",
    "survived": "BOOLEAN",  # The source says that the patient left alive, so a death on that day came afterwards.
    "outcome_unknown": "BOOLEAN",  # The source says that it does not know whether the patient left alive.
    "source_row": "BIGINT",
}


def is_listed(code: str, names: Iterable[str]) -> bool:
    """Whether a setting's list names `code` in any spelling. `LAB//1` also names `LAB//1//unit`."""
    return any(f"{canonical_code(code)}//".startswith(f"{canonical_code(name)}//") for name in names)


class Extract:
    """The parts of one source, as queries over its loaded tables.

    Besides events and visits, a reader may insert into the tables `dictionary`, `hospital_courses`, `source_splits`,
    `source_labels`, `observation_periods` and `source_patients`, which names the patient of each subject where one
    patient has several records. Every loaded row must be accounted for, by exactly one event that is not `derived`
    (it may be `dropped`) or through `count`.

    Attributes:
        columns: How each column of each table was read, for the audit.
        origin: The source's origin, if the reader knows it by its content.
        dated: False if times are offsets from an invented origin, so that the source as a whole has no end.
        merged_by_name: The first parts of codes, such as `MEDICATION`, under which codes with one name are one code.
    """

    def __init__(self, db: Database) -> None:
        self.db = db
        self.rows_read: dict[str, int] = {}
        self.kept: Counter[str] = Counter()
        self.moved: Counter[tuple[str, str]] = Counter()
        self.dropped: Counter[tuple[str, str]] = Counter()
        self.remarks: Counter[str] = Counter()
        self.files_read: set[Path] = set()
        self.tasks: dict[str, Task] = {}
        self.skipped_tasks: dict[str, str] = {}
        self.name: str | None = None
        self.end_of_source: datetime | None = None
        self.columns: dict[str, dict[str, str]] = {}
        self.origin: Origin | None = None
        self.dated = True
        self.named_rows: list[str] = []
        self.merged_by_name: set[str] = set()
        self._events: list[str] = []
        self._visits: list[str] = []
        db.run("""
            CREATE TABLE dictionary (code VARCHAR, description VARCHAR, parent_codes VARCHAR[]);
            CREATE TABLE hospital_courses (subject VARCHAR, visit VARCHAR, time TIMESTAMP, text VARCHAR);
            CREATE TABLE source_splits (subject VARCHAR, split VARCHAR);
            CREATE TABLE source_labels (task VARCHAR, subject VARCHAR, time TIMESTAMP, value BOOLEAN);
            CREATE TABLE source_patients (subject VARCHAR, patient VARCHAR);
            CREATE TABLE observation_periods (subject VARCHAR, start TIMESTAMP, "end" TIMESTAMP);
        """)

    @property
    def tables(self) -> list[str]:
        """The tables of patient rows. Queries refer to one by its position here."""
        return list(self.rows_read)

    def load(self, table: str, files: Sequence[Path], columns: Mapping[str, Kind], required: Collection[str]) -> None:
        """Load a table of patient rows, which the audit accounts for."""
        self.rows_read[table] = self.load_lookup(table, files, columns, required)
        for column in (key.split("|")[0] for key, kind in columns.items() if kind is Kind.NUMBER):
            self.remark(f"cells of {table}.{column} that are no numbers", f"SELECT count({column}_text) FROM {table}")

    def load_lookup(
        self,
        table: str,
        files: Sequence[Path],
        columns: Mapping[str, Kind],
        required: Collection[str],
        quoted_tabs: bool = True,
    ) -> int:
        """Load a dictionary or another table that makes no events. With no files it is empty."""
        self.files_read.update(files)
        return load(self.db, table, files, columns, required, quoted_tabs)

    def add_events(self, table: str, query: str) -> None:
        self._events.append(self._complete(table, query, _EVENT))

    def add_visits(self, table: str, query: str) -> None:
        self._visits.append(self._complete(table, query, _VISIT))

    def describe_from_rows(self, query: str) -> None:
        """Offer names that patients' rows give to codes. `query` selects a subject, a code and a description.

        A name in `dictionary` comes first. One from here is used only if `MIN_PATIENTS` patients share it.
        """
        self.named_rows.append(f"SELECT * FROM ({query}) AS named(subject, code, description)")

    def count(self, table: str, query: str) -> None:
        """Account for rows that make no event. `query` gives each row's reason to be dropped, or null if it is used."""
        for reason, rows in self.db.rows(f"SELECT reason, count(*) FROM ({query}) AS counted(reason) GROUP BY ALL"):
            if reason is None:
                self.kept[table] += rows
            else:
                self.dropped[table, reason] += rows

    def remark(self, what: str, count_query: str) -> None:
        """Count, for the audit, something that is neither a move nor a drop."""
        if count := self.db.value(count_query):
            self.remarks[what] += count

    def finish(self) -> None:
        """Create the views `source_events` and `source_visits`."""
        no_visits = self._complete(self.tables[0], "SELECT NULL AS subject WHERE false", _VISIT)
        events = f"({' UNION ALL '.join(self._events)})"
        self.db.run(f"""
            CREATE VIEW source_events AS SELECT * REPLACE (
                CASE WHEN subject IS NULL THEN 'no patient id' WHEN dropped IS NOT NULL THEN dropped
                     WHEN code IS NULL THEN 'no code' {self._ignored(events)} END AS dropped)
            FROM {events};
            CREATE VIEW source_visits AS FROM ({" UNION ALL ".join([no_visits, *self._visits])})
            WHERE subject IS NOT NULL AND start IS NOT NULL
        """)

    def _ignored(self, events: str) -> str:
        """The branch of the reasons to drop a row that the setting `ignore` adds."""
        if not (names := self.db.settings.ignore):
            return ""
        codes = [code for (code,) in self.db.rows(f"SELECT DISTINCT code FROM {events} WHERE code IS NOT NULL")]
        known = [*codes, *(column for columns in self.columns.values() for column in columns)]
        if unmatched := [name for name in names if not any(is_listed(code, [name]) for code in known)]:
            self.remarks[f"names in the setting ignore that match no code ({', '.join(unmatched)})"] = len(unmatched)
        ignored = [code for code in codes if is_listed(code, names)]
        return f"WHEN code IN {listed(ignored)} THEN 'left out by the setting ignore'" if ignored else ""

    def _complete(self, table: str, query: str, columns: Mapping[str, str]) -> str:
        """`query` with every one of `columns`: a flag that it lacks is false, anything else null."""
        given = self.db.columns(query)
        if unknown := given.keys() - columns.keys():
            raise ValueError(f"The reader of {table} gives unknown columns: {sorted(unknown)}")
        selected = [f"CAST({self.tables.index(table)} AS UTINYINT) AS source_table"]
        for name, kind in columns.items():
            value = f"CAST({identifier(name) if name in given else 'NULL'} AS {kind})"
            selected.append(f"{f'coalesce({value}, false)' if kind == 'BOOLEAN' else value} AS {identifier(name)}")
        return f"SELECT {', '.join(selected)} FROM ({query})"
