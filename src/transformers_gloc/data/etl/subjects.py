"""Patients: their ids, and the split that each belongs to.

Reads `activity`, `source_visits`, `source_patients`, `source_splits` and `stays`. Makes
`spelled_subjects`, `given_splits` and `subjects`.
"""

from ...errors import InputError
from ..extract import Extract
from ..io.database import Database


def subject_id(text: str) -> str:
    """SQL for the id written as `text`: itself if it is a 64-bit integer, else a hash that is the same everywhere."""
    plain = f"plain_id({text})"
    return f"""CASE WHEN CAST(try_cast({plain} AS BIGINT) AS VARCHAR) = {plain} THEN try_cast({plain} AS BIGINT)
        ELSE CAST(md5_number_lower({plain}) >> 1 AS BIGINT) END"""


def refuse_rounded_ids(db: Database, table: str, column: str, origin: str) -> None:
    rounded = rf"regexp_full_match({column}, '-?\d([.,]\d+)?[eE]\+\d+')"
    if example := db.value(f"SELECT min({column}) FROM {table} WHERE {rounded}"):
        raise InputError(
            f"{origin} has the patient id {example}. A spreadsheet or a float column has rounded it, so patients can "
            "no longer be told apart. Export the ids again, as text or 64-bit integers."
        )


def identify(db: Database) -> None:
    """Create `spelled_subjects`, which maps the source's ids to ours.

    A subject is one record. Its `patient_id` is its `subject_id`, unless the source gives a patient several records.
    """
    db.run(f"""
        CREATE TABLE spelled_subjects AS
        SELECT subject, {subject_id("subject")} AS subject_id, {subject_id("coalesce(patient, subject)")} AS patient_id
        FROM (SELECT subject FROM activity UNION SELECT subject FROM source_visits)
        LEFT JOIN (SELECT subject, min(patient) AS patient FROM source_patients GROUP BY subject) USING (subject)
    """)
    refuse_rounded_ids(db, "spelled_subjects", "subject", "The source")


def assign_splits(extract: Extract) -> str:
    """Create `subjects` (subject_id, split, position in the output), and say how the splits were made."""
    db, settings = extract.db, extract.db.settings
    db.run(f"""
        CREATE TABLE given_splits AS
        SELECT coalesce(patient_id, named) AS patient_id, min(subject) AS subject, list(DISTINCT CASE
            WHEN lower(split) IN ('train', 'training') THEN 'train'
            WHEN lower(split) IN ('tuning', 'val', 'valid', 'validation', 'dev') THEN 'tuning'
            WHEN lower(split) IN ('held_out', 'test') THEN 'held_out' ELSE split END) AS splits
        FROM (SELECT *, {subject_id("subject")} AS named FROM source_splits)
        LEFT JOIN (SELECT DISTINCT subject_id AS named, patient_id FROM spelled_subjects) USING (named)
        WHERE subject IS NOT NULL AND split IS NOT NULL GROUP BY ALL
    """)
    for subject, splits in db.rows("SELECT subject, splits FROM given_splits WHERE len(splits) > 1 ORDER BY 1 LIMIT 1"):
        raise InputError(f"The source puts patient {subject} in two splits: {' and '.join(sorted(splits))}.")
    given = {split for (split,) in db.rows("SELECT DISTINCT splits[1] FROM given_splits")}
    draw = f"md5_number_lower('{settings.seed}:' || patient_id) / 2 ** 64"

    def shares(fraction: str) -> str:
        return f"CASE WHEN {fraction} < 0.7 THEN 'train' WHEN {fraction} < 0.8 THEN 'tuning' ELSE 'held_out' END"

    if settings.split_by_date:
        method, split = "by date of first stay", shares("coalesce(earlier, 0)")
    elif given and settings.keep_source_splits:
        method = "the source's own"
        # Patients whom the source assigns to no split of ours stay out of its test set, so that it remains comparable.
        training = "'train'" if "tuning" in given else f"if({draw} < 7 / 8, 'train', 'tuning')"
        split = f"""CASE WHEN splits[1] IN ('tuning', 'held_out') THEN splits[1] WHEN splits[1] = 'train'
            THEN {training} WHEN splits IS NULL THEN {training if "held_out" in given else shares(draw)}
            ELSE 'held_out' END"""
        extract.remark(
            "patients whom the source's splits do not list",
            "SELECT count(DISTINCT patient_id) FROM spelled_subjects ANTI JOIN given_splits USING (patient_id)",
        )
        extract.remark(
            "patients in further splits of the source, held out",
            "SELECT count(*) FROM given_splits WHERE splits[1] NOT IN ('train', 'tuning', 'held_out')",
        )
    else:
        method, split = f"by a hash of the patient, seed {settings.seed}", shares(draw)
    db.run(f"""
        CREATE TABLE subjects AS
        WITH records AS (SELECT subject_id, min(patient_id) AS patient_id FROM spelled_subjects GROUP BY ALL),
        first_stays AS (
            SELECT patient_id, (rank() OVER (ORDER BY min(start)) - 1) / count(*) OVER () AS earlier
            FROM stays JOIN records USING (subject_id) GROUP BY patient_id
        ), assigned AS (
            SELECT subject_id, {split} AS split FROM records
            LEFT JOIN given_splits USING (patient_id) LEFT JOIN first_stays USING (patient_id)
        )
        SELECT *, CAST(row_number() OVER (ORDER BY split <> 'train', split <> 'tuning', subject_id) - 1 AS INTEGER)
            AS position
        FROM assigned
    """)
    return method
