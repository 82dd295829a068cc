"""How long patients were observed: the end of the whole source, and each patient's periods of observation.

Reads `activity`, `spelled_subjects`, `milestones`, `visits` and `observation_periods`. Makes `moments` and `follow_up`.
"""

from datetime import datetime, timedelta

from ..extract import Extract
from ..io.database import Database
from ..spelling import BIRTH, DEATH, DISCHARGE
from .subjects import subject_id

_YEAR = timedelta(days=365)
_WEEK = timedelta(days=7)


def find_end_of_source(db: Database) -> datetime:
    """The last moment with activity, passing over stray dates: those of a few patients, well after all the others."""
    db.run(f"""
        CREATE TABLE moments AS
        SELECT subject_id, time FROM activity JOIN spelled_subjects USING (subject)
        ANTI JOIN (FROM milestones WHERE code IN ('{BIRTH}', '{DEATH}', '{DISCHARGE}')) USING (subject_id, time)
        WHERE time IS NOT NULL
        UNION ALL SELECT subject_id, start FROM visits
    """)
    patients = db.value("SELECT count(DISTINCT subject_id) FROM spelled_subjects")
    if (end := db.value("SELECT max(time) FROM moments")) is None:
        return db.value("SELECT max(time) FROM activity") or datetime(1970, 1, 1)
    # Among few patients, years without an event are ordinary.
    for before, after, _ in _last_gaps(db, min(max(1, patients // 100), patients - 1)):
        if after - before > (_YEAR if patients >= 100 else 10 * _YEAR):
            end = before
    db.run(f"""
        DELETE FROM moments WHERE time > '{end}';
        INSERT INTO moments SELECT subject_id, "end" FROM visits WHERE "end" - INTERVAL 365 DAY <= '{end}'
    """)
    # A shorter silence counts if the source was busy for as long before it: a mistyped month or year is then likelier.
    end = db.value("SELECT max(time) FROM moments")
    for before, after, later in _last_gaps(db, max(3, patients // 100)):
        if after - before > _WEEK:
            span = f"time <= '{before}' AND time >= TIMESTAMP '{before}' - to_days({(after - before).days})"
            if db.value(f"SELECT count(DISTINCT subject_id) FROM moments WHERE {span}") >= 10 * later:
                end = before
    return end


def _last_gaps(db: Database, few: int) -> list[tuple[datetime, datetime, int]]:
    """The last gaps between days with activity, latest first, while at most `few` patients are seen after them."""
    days = db.rows(f"""
        SELECT max(time), list(DISTINCT subject_id)[:{few + 1}] FROM moments GROUP BY CAST(time AS DATE) ORDER BY 1 DESC
    """)
    gaps, later = [], set()
    for (after, subjects), (before, _) in zip(days, days[1:], strict=False):
        later.update(subjects)
        if len(later) > few:
            break
        gaps.append((before, after, len(later)))
    return gaps


def join_observation_periods(extract: Extract, end_of_source: datetime) -> None:
    """Create `follow_up` (subject_id, observed_from, observed_until), in which periods that touch are one.

    Many exports end each period at the patient's last event. Such periods say nothing of follow-up, and are not used.
    """
    db = extract.db
    db.run(f"""
        CREATE TABLE follow_up AS
        WITH periods AS (
            SELECT {subject_id("subject")} AS subject_id, CAST(start AS DATE) AS start,
                   coalesce(CAST("end" AS DATE), DATE '9999-01-01') AS "end"
            FROM observation_periods WHERE subject IS NOT NULL AND start IS NOT NULL
        ), reached AS (
            SELECT *, max("end") OVER (PARTITION BY subject_id ORDER BY start, "end"
                                       ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS reach
            FROM periods
        ), numbered AS (
            SELECT *, sum(if(start <= reach + 1, 0, 1)) OVER (PARTITION BY subject_id ORDER BY start) AS run
            FROM reached
        )
        SELECT subject_id, CAST(min(start) AS TIMESTAMP) AS observed_from,
               day_end(CAST(max("end") AS TIMESTAMP)) AS observed_until
        FROM numbered GROUP BY subject_id, run
    """)
    if not db.value("SELECT count(*) FROM follow_up"):
        return
    # Patients who died, or who were observed to the source's end, cannot tell the two kinds of period apart.
    share_at_last_event = db.value(f"""
        SELECT avg(CAST(observed_until < last_event + INTERVAL 2 DAY AS INTEGER))
        FROM (SELECT subject_id, max(observed_until) AS observed_until FROM follow_up GROUP BY ALL)
        JOIN (SELECT subject_id, max(time) AS last_event FROM (
            SELECT subject_id, time FROM activity JOIN spelled_subjects USING (subject)
            UNION ALL SELECT subject_id, "end" FROM visits) GROUP BY ALL) USING (subject_id)
        ANTI JOIN (FROM milestones WHERE code = '{DEATH}') USING (subject_id)
        WHERE observed_until < '{end_of_source}' OR last_event + INTERVAL 2 DAY <= observed_until
    """)
    if (share_at_last_event or 0) > 0.5:
        unused = "observation periods that were not used, as most end at the patient's last event"
        extract.remark(unused, "SELECT count(*) FROM observation_periods")
        db.run("DELETE FROM follow_up")
