"""Whose each row of a mapped table is, when it was known, and whether it is read."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from ....errors import InputError
from ...io.columns import Kind
from ...io.database import Database, quote
from .cells import Cells
from .language import Mapping, Span, is_date

#: Offsets count from here in a source with no dates, and a source with no times at all is known here.
ORIGIN = datetime(2000, 1, 1, 8)
#: As the `id` of a single table that has no such column, this makes each row a patient.
ROW_NUMBER = "row"
_MAX_OFFSET_HOURS = 2e6


class Rows:
    """Table `name` of a mapping. `load` creates `view`, which has the table's cells and these columns:

    `subject`, `patient`, `visit`, `time`, `day_only`, `stored`, `known_at`, `origin` (what offsets count from) and
    `dropped`, the reason for a row not to be read.
    """

    def __init__(self, db: Database, mapping: Mapping, name: str, paths: Sequence[Path]) -> None:
        self.db, self.mapping, self.name, self.table = db, mapping, name, mapping.tables[name]
        table = self.table
        named = [table.id or mapping.id, table.visit, *table.code, *table.columns, *table.times()]
        self.cells = Cells(db, name, paths, named + [label.target for label in table.labels.values()], table.missing)
        self.view = db.new_name()
        #: The mapping's `id` is a default, which a table that names a visit may lack.
        can_look_up = table.visit and not table.stay and any(t.stay and t.visit for t in mapping.tables.values())
        self.id = table.id or (None if can_look_up and not self.cells.has(mapping.id or "") else mapping.id)
        is_numbered = self.id == ROW_NUMBER and not self.cells.has(ROW_NUMBER) and len(mapping.tables) == 1
        self.id_column = None if is_numbered else self.id

    def time(self, written: str | None) -> tuple[str, str]:
        """SQL for a time that the mapping names, and for whether that is only a date."""
        if written is None:
            return "CAST(NULL AS TIMESTAMP)", "false"
        if span := Span.parse(written):
            hours = self.cells.hours(span)
            return f"(origin + span_of(CASE WHEN abs({hours}) < {_MAX_OFFSET_HOURS} THEN {hours} END))", "false"
        time = self.cells.raw(written, Kind.TIME)
        dates = f"(SELECT holds_dates(count(*) FILTER (is_midnight({time})), count({time})) FROM {self.cells.view})"
        return time, f"(({time}_day OR is_midnight({time}) AND {dates}) IS true)"

    def known_time(self, written: str | None) -> str:
        """The same time, with a date standing for the end of its day."""
        time, day_only = self.time(written)
        return f"if({day_only}, day_end({time}), {time})"

    def load(self) -> int:
        """Read the columns that have been asked of `cells`, and return the number of rows."""
        table, cells = self.table, self.cells
        subject = "CAST(source_row AS VARCHAR)" if self.id else "stay_subject"
        if self.id_column:
            subject = f"plain_id({cells.raw(self.id_column, Kind.ID)})"
        patient = cells.raw(table.patient, Kind.ID) if table.patient else "CAST(NULL AS VARCHAR)"
        visit = f"plain_id({cells.raw(table.visit, Kind.ID)})" if table.visit else "CAST(NULL AS VARCHAR)"
        if table.stay and not table.visit:
            visit = f"{quote(self.name + ' ')} || source_row"
        origin = self._origin()
        time, day_only = ("origin", "false") if self.mapping.is_timeless else self.time(table.time)
        stored = self.known_time(table.known)
        reasons = {"no patient id" if self.id else "visit not among the stays": "subject IS NULL"}
        for text in table.where:
            condition = cells.parse(text)
            reasons[f"not {text}"] = f"NOT coalesce({cells.holds(condition)}, {condition.operator == '!='})"
        if table.time:
            reasons["no time"] = "time IS NULL"
        codes = [cells.raw(column, Kind.CODE) for column in table.code]
        try:
            count = cells.load()
        except InputError as error:
            hint = " Write an offset with its unit, as in COLUMN:days." * (Kind.TIME.value[1] in str(error))
            raise InputError(f"{error}{hint}") from error

        joined = ""
        if not self.id or origin == "stay_start":
            joined = f"LEFT JOIN mapped_stays ON stay_visit = {visit}"
            joined += f" AND stay_subject = {subject}" if self.id else ""
            self._refuse_shared_visits()
        dropped = " ".join(f"WHEN {test} THEN {quote(reason)}" for reason, test in reasons.items())
        query = f"""
            SELECT *, greatest(if(day_only, day_end(time), time), stored) AS known_at, CASE {dropped} END AS dropped
            FROM (SELECT * EXCLUDE (own_time), coalesce(own_time, stored) AS time FROM (
                SELECT *, {time} AS own_time, {day_only} AS day_only, {stored} AS stored FROM (
                    SELECT *, {subject} AS subject, {patient} AS patient, {visit} AS visit, {origin} AS origin
                    FROM {cells.view} {joined})))"""
        if table.thin and (span := Span.parse(table.thin)):
            period = f"epoch_us(known_at) // {max(1, round((span.fixed_hours or 0) * 3600e6))}"
            same = ", ".join(["subject", "dropped", period, *codes])
            query = f"""SELECT * REPLACE (coalesce(dropped, CASE WHEN row_number() OVER (PARTITION BY {same}
                ORDER BY known_at, source_row) > 1 THEN 'thinned' END) AS dropped) FROM ({query})"""
        self.db.run(f"CREATE VIEW {self.view} AS {self._with_separate_rows(query)}")
        return count

    def _origin(self) -> str:
        table = self.table
        if not self.mapping.is_dated:
            return f"TIMESTAMP '{ORIGIN}'"
        for written in (table.time, table.stay.start if table.stay else None):
            if is_date(written):
                return self.known_time(written)
        return "stay_start" if table.visit else "CAST(NULL AS TIMESTAMP)"

    def _refuse_shared_visits(self) -> None:
        shared = "SELECT stay_visit FROM mapped_stays GROUP BY ALL HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
        if not self.id and (visit := self.db.value(shared)):
            raise InputError(f"Table {self.name} needs `id`, since {self.table.visit} {visit} has several patients.")

    def _with_separate_rows(self, query: str) -> str:
        """With no times, a patient's rows have no order. So each is a record of its own: `17`, `17#2`, `17#3`."""
        table = self.table
        if not self.mapping.is_timeless or table.code or not table.has_events:
            return query
        if len(self.mapping.tables) > 1 and not table.labels:
            return query
        if not self.db.value(f"SELECT count(*) > count(DISTINCT subject) FROM ({query}) WHERE dropped IS NULL"):
            return query
        if len(self.mapping.tables) > 1:
            raise InputError(
                f"Table {self.name} has labels and several rows for one {self.id}. Give the tables a `time`, or an "
                "`id` that names one row, with the patient's column as `patient`."
            )
        numbers = self.db.new_name()
        self.db.run(f"""CREATE TABLE {numbers} AS
            SELECT source_row, row_number() OVER (PARTITION BY subject ORDER BY source_row) AS listing
            FROM ({query}) WHERE dropped IS NULL""")
        return f"""SELECT * REPLACE (if(listing > 1, subject || '#' || listing, subject) AS subject,
            coalesce(patient, subject) AS patient) FROM ({query}) LEFT JOIN {numbers} USING (source_row)"""
