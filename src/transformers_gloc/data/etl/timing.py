"""The timing rules, by which an event's time is when it could have been known. Each is written once, here.

Reads `source_events`, `milestones`, `visits`, `visit_stays`, `stays`, `subjects`, `placed_subjects`, `codes` and
`numbered_census`. Makes `tally`, `census`, `activity`, `visit_links` and `admission_times`.
"""

from dataclasses import dataclass

from ..io.database import Database, listed
from ..spelling import ADMISSION, BIRTH, DEATH, DISCHARGE
from .stays import DATE_ONLY, MILESTONES


@dataclass(frozen=True)
class Rule:
    """Rows that meet `applies` are known at `known`, or are dropped if that is None. The first rule that applies wins.

    The SQL sees the common events (`extract._EVENT`) and: `earliest`, the latest of a row's own times; `coded_late`,
    whether it waits for the end of its stay; `stay`, the stay that it belongs to; `stay_end`, when that had surely
    ended, and `stay_is_open` if no end is recorded; and `visit_end`.
    """

    name: str
    applies: str
    known: str | None


# A code that is stamped after its stay has ended was known no sooner than its stamp.
_STAY_END = "CASE WHEN time > stay_end THEN earliest ELSE stay_end END"

# An end of long before the start is a placeholder, and the drug is kept with no end.
_CANCELLED = """type = 'drug' AND "end" < time AND "end" > time - INTERVAL 365 DAY
    AND if(is_midnight("end"), day_end("end"), "end") < time"""
CANCELLED = "order stopped before its start"

RULES = (
    Rule(CANCELLED, _CANCELLED, None),
    Rule("coded for a stay that has no end", "coded_late AND stay IS NOT NULL AND stay_end IS NULL", None),
    Rule("coded for a stay that has no end, to when it was surely over", "coded_late AND stay_is_open", _STAY_END),
    Rule("billed code, to the end of its stay", "billed AND stay IS NOT NULL", _STAY_END),
    Rule("diagnosis stamped at admission, to the end of its stay", "coded_late AND time IS NOT NULL", _STAY_END),
    Rule("no time, to the end of its stay", "coded_late", "stay_end"),
    Rule("billed code, to the end of its visit", "billed AND visit_end > coalesce(earliest, '-infinity')", "visit_end"),
    Rule("no time", "time IS NULL AND NOT (static AND never_timed)", None),
    Rule("total or length, to the end of its period", "period_end > time AND period_end = earliest", "earliest"),
    Rule("result, to the time that it was stored", "stored > time AND stored = earliest", "earliest"),
    Rule(DATE_ONLY, "day_only", "earliest"),
)


def take_census(db: Database) -> None:
    """Count the events in one pass, by code and by patient.

    `census` has a row for each code of each table, which says among other things if its times are dates. `activity`
    has each patient's last time in every month.
    """
    db.run(f"""
        CREATE TABLE counts AS
        SELECT grouping(code) = 0 AS by_code, source_table, code, dropped, derived, type, family, subject,
               count(*) AS row_count, count(time) AS times, count(CASE WHEN is_midnight(time) THEN 1 END) AS midnights,
               max(time) AS time
        FROM (SELECT *, epoch_us(time) // (30 * 86400000000) AS month FROM source_events)
        GROUP BY GROUPING SETS ((source_table, code, dropped, derived, type, family), (subject, month, dropped));
        CREATE TABLE tally AS FROM counts WHERE by_code;
        CREATE TABLE activity AS SELECT subject, time, row_count FROM counts WHERE NOT by_code AND dropped IS NULL;
        DROP TABLE counts;
        CREATE TABLE census AS
        WITH by_code AS (
            SELECT source_table, code, min(type) AS type, min(family) AS family, sum(times) AS times,
                   sum(midnights) AS midnights, sum(row_count) AS row_count
            FROM tally WHERE dropped IS NULL AND code NOT IN {listed(MILESTONES)} GROUP BY ALL
        ), by_family AS (
            SELECT *, sum(midnights) OVER kin AS all_midnights, sum(times) OVER kin AS all_times
            FROM by_code WINDOW kin AS (PARTITION BY source_table, family)
        )
        SELECT source_table, code, type, row_count, times = 0 AS never_timed,
               holds_dates(all_midnights, all_times) AS dates
        FROM by_family
    """)


def known_events(db: Database) -> str:
    """The query for every event at the time it was known. `rule` numbers, from 1, the rule that moved or dropped it."""
    db.run("""
        CREATE TABLE visit_links AS
        SELECT subject_id, visit, max(visits."end") AS visit_end, max(stay) AS stay,
               arg_max_null(coded_at, stay) AS stay_end, bool_or(stays."end" IS NULL) AS stay_is_open,
               min(visits.opens) AS visit_opens
        FROM visits LEFT JOIN visit_stays USING (visit_number) LEFT JOIN stays USING (stay, subject_id)
        WHERE visit IS NOT NULL GROUP BY ALL;
        CREATE TABLE admission_times AS
        SELECT DISTINCT subject_id, opens FROM visits JOIN visit_stays USING (visit_number)
    """)
    stored = db.clock.stored
    rule = " ".join(f"WHEN {rule.applies} THEN {number}" for number, rule in enumerate(RULES, 1))
    known = " ".join(f"WHEN {number} THEN {rule.known or 'NULL'}" for number, rule in enumerate(RULES, 1))
    return f"""
        WITH dated AS (
            -- Coders give a diagnosis a date, whatever else its table holds, so midnight there is no time of day.
            SELECT e.* REPLACE (
                       time IS NOT NULL AND (day_only OR (dates OR billed OR diagnosis) AND is_midnight(time))
                       AS day_only),
                   subject_id, position, code_number, never_timed
            FROM source_events e JOIN numbered_census USING (source_table, code) JOIN placed_subjects USING (subject)
            WHERE dropped IS NULL
        ), own_times AS (
            SELECT *, greatest(CASE WHEN day_only THEN day_end(time) ELSE time END, stored, period_end) AS earliest,
                   CASE WHEN billed OR diagnosis OR time IS NULL AND NOT (static AND type = 'demographic')
                        THEN subject_id END AS claimant
            FROM dated
        ), linked AS (
            SELECT e.*, v.visit_end, v.visit_opens, v.stay AS linked_stay, v.stay_end AS linked_end,
                   v.stay_is_open AS linked_is_open,
                   greatest(earliest, CASE WHEN billed THEN v.visit_end END) AS probe
            FROM own_times e LEFT JOIN visit_links v ON v.subject_id = claimant
                AND v.visit = CASE WHEN claimant IS NOT NULL THEN plain_id(e.visit) END
        ), placed AS (
            -- A row belongs to its visit's stay, or else to the stay that its time falls in. A stay whose end was never
            -- recorded must not take in the rest of the patient's life.
            SELECT e.*, coalesce(linked_stay, s.stay) AS stay,
                   if(linked_stay IS NULL, s.coded_at, linked_end) AS stay_end,
                   if(linked_stay IS NULL, s."end" IS NULL, linked_is_open) AS stay_is_open,
                   coalesce(linked_stay, s.stay) IS NOT NULL AND (billed OR time IS NULL OR diagnosis AND (
                       a.opens IS NOT NULL OR time <= visit_opens AND linked_stay IS NOT NULL
                       OR CAST(time AS DATE) IN (CAST(s.opens AS DATE), CAST(visit_opens AS DATE))
                          AND (day_only OR s.opens < s.start AND time <= s.start)
                       OR time = visit_opens)) IS true AS coded_late
            FROM linked e
            LEFT JOIN stays s ON s.subject_id = claimant AND probe >= s.opens
                AND probe < coalesce(s.next_opens, 'infinity') AND time <= coalesce(s."end", s.start + INTERVAL 30 DAY)
            LEFT JOIN admission_times a ON a.subject_id = claimant AND a.opens = time
        ), ruled AS (
            SELECT *, CASE {rule} ELSE 0 END AS rule FROM placed
        ), known AS (
            SELECT *, CASE rule {known} ELSE time END AS known_time FROM ruled
        )
        SELECT position, {stored("known_time")} AS time, code_number, source_table, source_row,
               {_finite("numeric_value")}, text_value, unit, {_finite("range_low")}, {_finite("range_high")},
               {stored(_DRUG_END)} AS "end",
               hash(source_table, derived, row_id, time, visit, numeric_value, text_value, unit, range_low, range_high,
                    "end", stored, period_end) AS fingerprint,
               CAST(CASE WHEN known_time = time THEN 0 ELSE rule END AS UTINYINT) AS rule, NOT derived AS counted
        FROM known
        UNION ALL BY NAME
        SELECT position, if(code = '{BIRTH}', time, {stored("time")}) AS time, code_number, source_table, source_row,
               hash(source_row) AS fingerprint, CAST(0 AS UTINYINT) AS rule, false AS counted
        FROM ({_MILESTONE_EVENTS}) JOIN subjects USING (subject_id) JOIN codes USING (code)
    """


def _finite(column: str) -> str:
    return f"CASE WHEN abs({column}) < 3e38 THEN CAST({column} AS FLOAT) END AS {column}"


_DRUG_END = """CASE WHEN "end" IS NOT NULL THEN CASE
    WHEN is_midnight("end") AND (end_day_only OR day_only OR "end" < time) AND day_end("end") >= time
        THEN greatest(day_end("end"), known_time)
    WHEN "end" >= time THEN greatest("end", known_time) END END"""
_MILESTONE_EVENTS = f"""
    SELECT subject_id, if(code = '{DEATH}' AND day_only, day_end(time), time) AS time, code, source_table, source_row
    FROM milestones WHERE dropped IS NULL AND code NOT IN ('{ADMISSION}', '{DISCHARGE}')
    UNION ALL SELECT subject_id, start, '{ADMISSION}', source_table, first_row FROM stays
    UNION ALL SELECT subject_id, "end", '{DISCHARGE}', source_table, last_row FROM stays WHERE "end" IS NOT NULL
    UNION ALL SELECT subject_id, death, '{DEATH}', source_table, last_row FROM stays
              WHERE recorded_death IS NULL AND death = "end"
"""
