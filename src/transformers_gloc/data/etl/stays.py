"""From visits to stays: pairing admissions with discharges, merging visits, and ending a stay at death.

Reads `source_events`, `source_visits`, `spelled_subjects`, `activity` and `follow_up`. Makes `milestones`,
`paired_visits`, `visits`, `visit_stays` and `stays`.
"""

from datetime import datetime, time

from ..extract import Extract
from ..io.database import Database, listed
from ..spelling import ADMISSION, BIRTH, DEATH, DISCHARGE, FEMALE, MALE
from .follow_up import find_end_of_source, join_observation_periods

# Events of which a patient or a stay has exactly one. They are taken out of the stream and written anew.
MILESTONES = (BIRTH, DEATH, FEMALE, MALE, ADMISSION, DISCHARGE)
DATE_ONLY = "date with no time, to the end of that day"


def collect_milestones(extract: Extract) -> None:
    """Create `milestones`. A patient keeps the first birth and sex listed, and the earliest death."""
    db = extract.db
    db.run(f"""
        CREATE TABLE milestones AS
        WITH listed AS (
            SELECT subject_id, code, if(code LIKE 'GENDER%', NULL, time) AS time, plain_id(visit) AS visit, died,
                   survived,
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
                   bool_or(died) AS died, bool_or(survived) AS survived, min(source_table) AS source_table,
                   min(source_row) AS source_row, list(source_row) AS source_rows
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
        SELECT *, lead({{'time': time, 'day_only': day_only, 'died': died, 'survived': survived,
                        'source_rows': source_rows}})
            OVER (PARTITION BY subject_id, pair, depth ORDER BY moment, NOT opens, time) AS closing
        FROM nested QUALIFY opens;

        UPDATE milestones SET dropped = 'discharge with no admission'
        WHERE code = '{DISCHARGE}' AND dropped IS NULL
          AND source_row NOT IN (SELECT unnest(closing.source_rows) FROM paired_visits)
    """)


def build_stays(extract: Extract) -> datetime:
    """Create `visits`, `stays` and `visit_stays`, and return the end of the source."""
    db, settings = extract.db, extract.db.settings
    _time_visits(db)
    last = extract.end_of_source or find_end_of_source(db)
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
    _unmask_ages(extract)
    join_observation_periods(extract, last)
    _describe_stays(extract, last)
    extract.remark(
        "stays that were ended at a death before their discharge", 'SELECT count(*) FROM stays WHERE "end" < left_at'
    )
    return last


def _unmask_ages(extract: Extract) -> None:
    """MIMIC-III moves the birth of a patient over 89 to 300 years before the first visit. Their median age is 91.4."""
    masked = f"""code = '{BIRTH}' AND dropped IS NULL AND (
        SELECT year(min(start)) FROM visits WHERE visits.subject_id = milestones.subject_id
    ) - year(time) BETWEEN 295 AND 340"""
    extract.remark("ages of about 300, read as about 91", f"SELECT count(*) FROM milestones WHERE {masked}")
    extract.db.run(f"UPDATE milestones SET time = time + to_days({round(208.6 * 365.25)}) WHERE {masked}")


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
                   survived, outcome_unknown,
                   start_day_only OR is_midnight(start) AND dated_starts AND (dated_ends OR many) AS start_day_only,
                   end_day_only OR is_midnight("end") AND dated_ends AND (dated_starts OR many) AS end_day_only,
                   source_table, source_row
            FROM source_visits JOIN spelled_subjects USING (subject), habits
            UNION ALL
            SELECT subject_id, visit, time, closing.time, true, false, coalesce(closing.died, false),
                   coalesce(closing.survived, false), false, day_only, closing.day_only, source_table, source_row
            FROM paired_visits
        ), timed AS (
            SELECT *, if(end_day_only, day_end("end"), "end") AS known_end FROM stamped
            -- A visit that is listed twice is one visit.
            QUALIFY row_number() OVER (PARTITION BY subject_id, visit, start, "end", inpatient, inpatient_if_long,
                                       died, survived ORDER BY source_table, source_row) = 1
        ), checked AS (
            SELECT subject_id, visit, start AS opens, coalesce(known_end < start, false) AS reversed,
                   if(reversed, NULL, known_end) AS "end", inpatient, inpatient_if_long, died, survived,
                   outcome_unknown, source_table, source_row,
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


def _describe_stays(extract: Extract, end_of_source: datetime) -> None:
    """Create `stays`. `opens` is the earliest moment of admission, and `start` the one at which it is surely known."""
    source_end = f"TIMESTAMP '{end_of_source}'"
    open_until = f"if(start > {source_end}, last_seen, {source_end})" if extract.dated else "last_seen"
    last_known = source_end if extract.dated else 'greatest(last_seen, "end")'
    extract.db.run(f"""
        CREATE TABLE stays AS
        WITH merged AS (
            SELECT stay, subject_id, min(start) AS start, min(opens) AS opens, count(*) AS visits,
                   CASE WHEN count("end") = count(*) THEN max("end") END AS discharge, max(start) AS last_start,
                   bool_or(reversed) AS reversed, bool_or(died) AS flagged,
                   arg_max(survived, ("end", survived)) AS survived,
                   arg_max(outcome_unknown, ("end", NOT outcome_unknown)) AS outcome_unknown,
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
        ), closed AS (
            -- Some sources write no discharge for a patient who dies. The death then ends the stay, if it is near.
            SELECT *, coalesce(discharge, CASE WHEN count(discharge) OVER () > 0 AND NOT reversed
                AND stay = max(stay) OVER (PARTITION BY subject_id)
                AND recorded_death BETWEEN last_start AND last_start + INTERVAL 30 DAY
                THEN recorded_death END) AS left_at
            FROM merged LEFT JOIN lives USING (subject_id)
        ), judged AS (
            SELECT *, lead(start) OVER later AS next_start, lead(opens) OVER later AS next_opens,
                   coalesce(recorded_death, min(left_at) FILTER (flagged) OVER (PARTITION BY subject_id)) AS death,
                   -- A death with only the date of discharge was in hospital, unless the patient is said to have left.
                   flagged OR coalesce(recorded_death >= opens AND death_from <= left_at AND NOT (
                       survived AND death_from < recorded_death AND left_at <= recorded_death), false) AS died,
                   if(recorded_death >= opens AND recorded_death < left_at, greatest(start, recorded_death), left_at)
                       AS "end"
            FROM closed LEFT JOIN last_seen USING (subject_id)
            WINDOW later AS (PARTITION BY subject_id ORDER BY stay)
        ), returns AS (
            SELECT stay, min(v.start) AS next_seen FROM closed s JOIN visits v USING (subject_id)
            WHERE left_at IS NULL AND v.opens >= s.start + INTERVAL 30 DAY GROUP BY stay
        ), followed AS (
            -- A discharge in none of its patient's periods of observation has no follow-up.
            SELECT stay, coalesce(max(observed_until) FILTER (observed_from <= left_at), min(left_at)) AS period_end
            FROM closed JOIN follow_up USING (subject_id) GROUP BY stay
        )
        SELECT *, coalesce(death < opens, false) AS after_death, least(period_end, {last_known}) AS followed_until,
               -- The last moment at which the patient is known to be alive and in hospital.
               least(death - INTERVAL 1 MICROSECOND, CASE WHEN reversed THEN start
                   ELSE coalesce("end", least(next_start - INTERVAL 1 MICROSECOND, {open_until})) END) AS until,
               -- When its diagnoses were surely known. With no recorded end that is at a visit a month or more later,
               -- or, in a source that records no ends at all, at the source's own end.
               coalesce("end", next_seen, CASE WHEN {extract.dated} AND count("end") OVER () = 0
                   AND start + INTERVAL 30 DAY <= {source_end} THEN {source_end} END) AS coded_at
        FROM judged LEFT JOIN returns USING (stay) LEFT JOIN followed USING (stay)
    """)
