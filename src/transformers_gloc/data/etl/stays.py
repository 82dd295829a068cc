"""From visits to stays: pairing admissions with discharges, merging, deaths, and the end of the source."""

from datetime import datetime, time, timedelta

from ..extract import ADMISSION, BIRTH, DEATH, DISCHARGE, FEMALE, MALE, Extract
from ..io.database import Database, listed

# Events of which a patient or a stay has exactly one. They are taken out of the stream and written anew.
MILESTONES = (BIRTH, DEATH, FEMALE, MALE, ADMISSION, DISCHARGE)
DATE_ONLY = "date with no time, to the end of that day"
_YEAR = timedelta(days=365)


def collect_milestones(extract: Extract) -> None:
    """Create `milestones`. A patient keeps the first birth and sex listed, and the earliest death."""
    db = extract.db
    db.run(f"""
        CREATE TABLE milestones AS
        WITH listed AS (
            SELECT subject_id, code, if(code LIKE 'GENDER%', NULL, time) AS time, plain_id(visit) AS visit, died,
                   day_only OR code = '{DEATH}' AND is_midnight(time) AS day_only, derived, source_table, source_row,
                   split_part(code, '//', 1) AS topic
            FROM source_events JOIN spelled_subjects USING (subject)
            WHERE code IN {listed(MILESTONES)} AND dropped IS NULL
        )
        SELECT *, CASE
            WHEN time IS NULL AND topic <> 'GENDER' THEN 'no time'
            WHEN topic IN ('{ADMISSION}', '{DISCHARGE}') OR row_number() OVER same = 1 THEN NULL
            WHEN (code, time) IS NOT DISTINCT FROM first((code, time)) OVER same THEN 'birth, sex or death listed twice'
            ELSE 'birth, sex or death listed twice, in conflict' END AS dropped
        FROM listed
        WINDOW same AS (PARTITION BY subject_id, topic ORDER BY time IS NULL,
            CASE WHEN code = '{DEATH}' THEN if(day_only, day_end(time), time) END, source_table, source_row)
    """)
    _pair_admissions(db)
    for position, table in enumerate(extract.tables):
        rows = f"FROM milestones WHERE source_table = {position} AND NOT derived"
        extract.count(table, f"SELECT dropped {rows}")
        if dates := db.value(f"SELECT count(*) {rows} AND day_only AND dropped IS NULL AND code <> '{BIRTH}'"):
            extract.moved[table, DATE_ONLY] += dates
    extract.remark(
        "patients listed twice with a different sex",
        """SELECT count(*) FROM (SELECT subject_id FROM milestones WHERE topic = 'GENDER'
                                 GROUP BY subject_id HAVING count(DISTINCT code) > 1)""",
    )


def _pair_admissions(db: Database) -> None:
    """Create `paired_visits` from admission and discharge events: by visit id, else as brackets are paired."""
    db.run(f"""
        CREATE TABLE paired_visits AS
        WITH marks AS (
            SELECT *, code = '{ADMISSION}' AS opens,
                   CASE WHEN bool_and(visit IS NOT NULL) OVER (PARTITION BY subject_id) THEN visit END AS pair
            FROM milestones WHERE code IN ('{ADMISSION}', '{DISCHARGE}') AND dropped IS NULL
        ), distinct_marks AS (
            SELECT subject_id, pair, time, opens, min(visit) AS visit, bool_or(day_only) AS day_only,
                   bool_or(died) AS died, min(source_table) AS source_table, min(source_row) AS source_row,
                   list(source_row) AS source_rows
            FROM marks GROUP BY ALL
        ), ordered AS (
            -- The one admission and the one discharge of a visit id belong together even in the wrong order.
            SELECT *, CASE WHEN pair IS NULL OR count(*) OVER (PARTITION BY subject_id, pair) > 2
                           THEN if(day_only AND NOT opens, day_end(time), time) END AS moment
            FROM distinct_marks
        ), nested AS (
            SELECT *, sum(if(opens, 1, -1)) OVER (PARTITION BY subject_id, pair ORDER BY moment, NOT opens, time)
                      + if(opens, 0, 1) AS depth
            FROM ordered
        )
        SELECT *, lead({{'time': time, 'day_only': day_only, 'died': died, 'source_rows': source_rows}})
            OVER (PARTITION BY subject_id, pair, depth ORDER BY moment, NOT opens, time) AS closing
        FROM nested QUALIFY opens;

        UPDATE milestones SET dropped = 'discharge with no admission'
        WHERE code = '{DISCHARGE}' AND dropped IS NULL
          AND source_row NOT IN (SELECT unnest(closing.source_rows) FROM paired_visits)
    """)


def find_end_of_source(extract: Extract) -> datetime:
    """The last moment with activity, passing over stray dates: those of a few patients, long after all the others."""
    db = extract.db
    patients = db.value("SELECT count(DISTINCT subject_id) FROM spelled_subjects")
    # Among few patients, years without an event are ordinary.
    gap, few = (_YEAR if patients >= 100 else 10 * _YEAR), max(1, patients // 100)
    days = db.rows(f"""
        WITH moments AS (
            SELECT subject_id, time FROM activity JOIN spelled_subjects USING (subject)
            ANTI JOIN (FROM milestones WHERE code IN ('{BIRTH}', '{DEATH}', '{DISCHARGE}')) USING (subject_id, time)
            WHERE time IS NOT NULL
            UNION ALL SELECT subject_id, start FROM visits
        )
        SELECT max(time), list(DISTINCT subject_id)[:{few + 1}] FROM moments
        GROUP BY CAST(time AS DATE) ORDER BY 1 DESC
    """)
    if not days:
        return db.value("SELECT max(time) FROM activity") or datetime(1970, 1, 1)
    end, later = days[0][0], set()
    for (moment, subjects), (before, _) in zip(days, days[1:], strict=False):
        later.update(subjects)
        if len(later) > few or len(later) == patients:
            break
        if moment - before > gap:
            end = before
    last_discharge = db.value(f"""SELECT max("end") FROM visits WHERE "end" - INTERVAL 365 DAY <= '{end}'""")
    return max(end, last_discharge or end)


def build_stays(extract: Extract) -> datetime:
    """Create `visits`, `stays` and `visit_stays`, and return the end of the source."""
    db, settings = extract.db, extract.db.settings
    _time_visits(db)
    last = extract.end_of_source or find_end_of_source(extract)
    if extract.end_of_source is None:
        last = datetime.combine(last, time(23, 59, 59))
    # Exports write an end such as 2099-12-31 for a patient who is still in hospital.
    placeholder = f""""end" - INTERVAL 365 DAY > '{last}' AND start <= '{last}'"""
    extract.remark(
        "visit ends long after the source's, read as open", f"SELECT count(*) FROM visits WHERE {placeholder}"
    )
    db.run(f"""UPDATE visits SET "end" = NULL WHERE {placeholder}""")
    if settings.end_of_source is not None:
        last = datetime.combine(settings.end_of_source, time(23, 59, 59))
    _merge_visits(db, settings.merge_gap_hours)
    _describe_stays(db, last)
    return last


def _time_visits(db: Database) -> None:
    """A visit's date stands for the end of that day, at both ends, so that a stay keeps its length in days."""
    db.run("""
        CREATE TABLE visits AS
        WITH habits AS (
            SELECT holds_dates(count(*) FILTER (is_midnight(start)), count(start)) AS dated_starts,
                   holds_dates(count(*) FILTER (is_midnight("end")), count("end")) AS dated_ends, count(*) >= 10 AS many
            FROM source_visits
        ), stamped AS (
            SELECT subject_id, plain_id(visit) AS visit, start, "end", inpatient, inpatient_if_long, died,
                   start_day_only OR is_midnight(start) AND dated_starts AND (dated_ends OR many) AS start_day_only,
                   end_day_only OR is_midnight("end") AND dated_ends AND (dated_starts OR many) AS end_day_only,
                   source_table, source_row
            FROM source_visits JOIN spelled_subjects USING (subject), habits
            UNION ALL
            SELECT subject_id, visit, time, closing.time, true, false, coalesce(closing.died, false), day_only,
                   closing.day_only, source_table, source_row
            FROM paired_visits
        ), timed AS (
            SELECT *, if(end_day_only, day_end("end"), "end") AS known_end FROM stamped
        ), checked AS (
            SELECT subject_id, visit, start AS opens, coalesce(known_end < start, false) AS reversed,
                   if(reversed, NULL, known_end) AS "end", inpatient, inpatient_if_long, died, source_table, source_row,
                   least(if(start_day_only, day_end(start), start), if(reversed, NULL, known_end)) AS start
            FROM timed
        )
        SELECT row_number() OVER (ORDER BY subject_id, start, source_table, source_row) AS visit_number, * FROM checked
    """)


def _merge_visits(db: Database, gap_hours: float) -> None:
    """Visits that overlap, nest or follow within the gap are one stay. A visit with no end reaches no later one."""
    db.run(f"""
        CREATE TABLE visit_stays AS
        WITH admitted AS (
            SELECT *, max(coalesce("end", start)) OVER (PARTITION BY subject_id ORDER BY visit_number
                                                        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reach
            FROM visits WHERE inpatient OR inpatient_if_long AND "end" - start >= INTERVAL 24 HOUR
        )
        SELECT visit_number,
               CAST(sum(if(start <= reach + span_of({gap_hours}), 0, 1))
                    OVER (ORDER BY visit_number ROWS UNBOUNDED PRECEDING) AS BIGINT) AS stay
        FROM admitted
    """)


def _describe_stays(db: Database, end_of_source: datetime) -> None:
    db.run(f"""
        CREATE TABLE stays AS
        WITH merged AS (
            SELECT stay, subject_id, min(start) AS start, min(opens) AS opens, count(*) AS visits,
                   CASE WHEN count("end") = count(*) THEN max("end") END AS "end",
                   bool_or(reversed) AS reversed, bool_or(died) AS flagged,
                   arg_min(source_table, visit_number) AS source_table, arg_min(source_row, visit_number) AS first_row,
                   arg_max(source_row, ("end", visit_number)) AS last_row
            FROM visits JOIN visit_stays USING (visit_number) GROUP BY stay, subject_id
        ), lives AS (
            SELECT subject_id, min(time) FILTER (code = '{BIRTH}') AS birth,
                   min(time) FILTER (code = '{DEATH}') AS death_from,
                   min(if(day_only, day_end(time), time)) FILTER (code = '{DEATH}') AS recorded_death
            FROM milestones WHERE dropped IS NULL GROUP BY subject_id
        ), last_seen AS (
            SELECT subject_id, max(time) AS last_seen FROM activity JOIN spelled_subjects USING (subject) GROUP BY ALL
        ), judged AS (
            SELECT *, lead(start) OVER later AS next_start, lead(opens) OVER later AS next_opens,
                   coalesce(recorded_death, min("end") FILTER (flagged) OVER (PARTITION BY subject_id)) AS death,
                   flagged OR coalesce(recorded_death >= opens AND death_from <= "end", false) AS died
            FROM merged LEFT JOIN lives USING (subject_id) LEFT JOIN last_seen USING (subject_id)
            WINDOW later AS (PARTITION BY subject_id ORDER BY stay)
        )
        SELECT *, coalesce(death < opens, false) AS after_death,
               -- The last moment at which the patient is known to be alive and in hospital.
               least(death - INTERVAL 1 MICROSECOND, CASE WHEN reversed THEN start ELSE coalesce("end",
                   least(next_start - INTERVAL 1 MICROSECOND,
                         if(start > '{end_of_source}', last_seen, TIMESTAMP '{end_of_source}'))) END) AS until
        FROM judged
    """)
