"""What a mapped table says about patients: their birth, sex and death, their stays, and their splits."""

from ....errors import InputError
from ...extract import Extract
from ...io.database import Database, listed
from ...spelling import BIRTH, DEATH, FEMALE, MALE
from .cells import is_among
from .rows import Rows

_SPLITS = ("train", "training", "tuning", "val", "valid", "validation", "dev", "held_out", "test")


def plain_split(text: str) -> str:
    """SQL for the name of a split, with the further spellings of `held_out` and `tuning` made one."""
    return f"""regexp_replace(regexp_replace(lower({text}), '^(h[eo]ld[ _-]?out|testing)$', 'held_out'),
        '^tune$', 'tuning')"""


def refuse_unknown_splits(db: Database, origin: str, hint: str = "") -> None:
    if odd := db.value(f"SELECT min(split) FROM source_splits WHERE split NOT IN {listed(_SPLITS)}"):
        raise InputError(f"{origin} names the split {odd[:60]!r}. Write train, tuning or held_out{hint}.")


class Patients:
    """Notes the columns that these facts need. Once the rows are loaded, `add` hands them over."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        table, cells = rows.table, rows.cells
        #: The time of each milestone and whether that is only a date, by the SQL for its code.
        self.milestones: dict[str, tuple[str, str]] = {}
        if table.birth:
            self.milestones[f"'{BIRTH}'"] = rows.time(table.birth)[0], "false"
        elif table.age:
            self.milestones[f"'{BIRTH}'"] = self._birth_from_age(table.age), "false"
        if table.death:
            self.milestones[f"'{DEATH}'"] = rows.time(table.death)
        self.sex = self.split = self.stay = None
        if sex := table.sex:
            female, male = (is_among(cells.text(sex.column), spellings) for spellings in (sex.female, sex.male))
            self.sex = f"CASE WHEN {female} THEN '{FEMALE}' WHEN {male} THEN '{MALE}' END"
        if table.split and (condition := cells.parse(table.split)).operator:
            self.split = f"CASE {cells.holds(condition)} WHEN true THEN 'held_out' WHEN false THEN 'train' END"
        elif table.split:
            self.split = plain_split(cells.text(table.split))
        if stay := table.stay:
            (start, start_day_only), (end, end_day_only) = rows.time(stay.start), rows.time(stay.end)
            died = cells.holds(cells.parse(stay.died)) if stay.died else "false"
            self.stay = f"""{start} AS start, {start_day_only} AS start_day_only, {end} AS "end",
                {end_day_only} AS end_day_only, {died} AS died, {died} IS NULL AS outcome_unknown,
                {bool(stay.died)} AND NOT {died} AS survived"""

    def _birth_from_age(self, column: str) -> str:
        """An age in whole years is taken to be half a year past the birthday, and `> 89` to be 90."""
        cells = self.rows.cells
        capped = rf"regexp_extract({cells.non_number(column)}, '^(?:[>≥]=? ?(\d+)|(\d+) ?\+)$', 0)"
        limit = rf"try_cast(regexp_extract({capped}, '\d+') AS DOUBLE) + CAST(regexp_matches({capped}, '>[^=]') AS INT)"
        age = f"coalesce({cells.number(column)}, {limit})"
        years = f"CASE WHEN {age} BETWEEN 0 AND 130 THEN {age} + if({age} % 1 = 0, 0.5, 0) END"
        return f"(coalesce(time, origin) - span_of({years} * 8766))"

    def add(self, extract: Extract) -> None:
        db, rows, table = extract.db, self.rows, self.rows.table
        kept = f"FROM {rows.view} WHERE dropped IS NULL"
        facts = [(code, time, day_only, time) for code, (time, day_only) in self.milestones.items()]
        facts += [(self.sex, "NULL", "false", self.sex)] if self.sex else []
        for code, time, day_only, needed in facts:
            # A table may repeat these on every row. A later row must not change what an earlier one was told.
            found, order = db.new_name(), time if code == f"'{DEATH}'" else "known_at"
            db.run(f"""CREATE TABLE {found} AS
                SELECT subject, source_row, {code} AS code, {time} AS moment, {day_only} AS is_date
                {kept} AND {needed} IS NOT NULL
                QUALIFY row_number() OVER (PARTITION BY subject ORDER BY {order}, source_row) = 1""")
            extract.add_events(
                rows.name,
                f"""SELECT subject, source_row, code, moment AS time, is_date AS day_only, true AS derived,
                    code LIKE 'GENDER%' AS static, 'demographic' AS type FROM {found}""",
            )
            if table.sex and code == self.sex and not db.value(f"SELECT count(*) FROM {found}"):
                self._refuse_unread_sex(table.sex.column)
        db.run(f"INSERT INTO source_patients SELECT DISTINCT subject, plain_id(patient) {kept} AND patient IS NOT NULL")
        for (subject,) in db.rows(
            "SELECT subject FROM source_patients GROUP BY ALL HAVING count(DISTINCT patient) > 1 ORDER BY 1 LIMIT 1"
        ):
            raise InputError(f"Table {rows.name}: {rows.id} {subject} has more than one {table.patient}.")
        if self.split:
            db.run(f"INSERT INTO source_splits SELECT DISTINCT subject, {self.split} {kept}")
            hint = f", or say who is held out, as in {table.split}=VALUE"
            refuse_unknown_splits(db, f"Column {table.split} of table {rows.name}", hint)
        if self.stay:
            stays = db.new_name()
            db.run(f"""CREATE TABLE {stays} AS SELECT subject, visit, source_row, {self.stay} {kept};
                INSERT INTO mapped_stays SELECT visit, subject, min(if(start_day_only, day_end(start), start))
                FROM {stays} GROUP BY ALL""")
            extract.add_visits(rows.name, f"SELECT *, true AS inpatient FROM {stays}")
            extract.remark("stays with no start, left out", f"SELECT count(*) FROM {stays} WHERE start IS NULL")

    def _refuse_unread_sex(self, column: str) -> None:
        rows = self.rows
        stated = f"{rows.cells.text(column)} AS sex FROM {rows.view} WHERE dropped IS NULL"
        if example := rows.db.value(f"SELECT {stated} AND lower(sex) NOT SIMILAR TO 'u|unknown.*|other' LIMIT 1"):
            raise InputError(
                f"Table {rows.name}: {column} holds no F or M, but values such as {example[:20]!r}. "
                f"Say what they mean, as in sex: {{column: {column}, female: 2, male: 1}}."
            )
