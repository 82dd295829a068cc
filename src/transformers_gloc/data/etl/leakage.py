"""The check for label leakage that no rule foresaw: one input code, or one value of it, that nearly decides a label.

Reads the files of labels and events, and the views `code_table` and `stays`. Makes `sampled_cases`, `class_sizes`,
`moments_asked` and `case_inputs`.
"""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..dataset import PreparedDataset
from ..extract import is_listed
from ..io.database import Database, parquet, quote
from ..spelling import DEATH, DISCHARGE

_MIN_PATIENTS = 10
_SAMPLED_PATIENTS = 2000  # Of each class. Shares are then exact to about a point, whatever the size of the source.
_FEW_VALUES = 12  # A code with no more numbers than this may hold categories.


def refuse_leakage(dataset: PreparedDataset, tasks: Collection[str] | None = None) -> None:
    """Stop before training if an input gives a label away, unless the user has allowed that input.

    Args:
        dataset: The dataset, whose audit holds what `prepare` found.
        tasks: The tasks to be trained. By default all.

    Raises:
        InputError: Names each code, and the settings that leave it out or allow it.
    """
    found = [
        (task, leak)
        for task in dataset.tasks
        if tasks is None or task in tasks
        for leak in leaks_of(dataset.audit["tasks"][task])
        if not leak.get("allowed")
    ]
    if found:
        lines = "".join(f"\n  {describe_leak(task, leak)}" for task, leak in found)
        codes = ", ".join(dict.fromkeys(quote(leak["code"]) for _, leak in found))
        raise InputError(
            f"These inputs give a label away, so a model would look better than it is:{lines}\n"
            f'Leave them out with --set "data.ignore=[{codes}]". If they are truly known at the prediction time, '
            "list them under data.allow instead."
        )


def leaks_of(task_audit: dict[str, Any]) -> list[dict[str, Any]]:
    """The leaks in one task's audit. The first release wrote them under another key."""
    return task_audit.get("leakage", task_audit.get("giveaways", []))


def describe_leak(task: str, leak: dict[str, Any]) -> str:
    return (
        f"Label leakage in {task}: {leak['description']} ({leak['code']}) {leak.get('finding', 'is present')} in "
        f"{leak['share_of_positives']:.0%} of positive and {leak['share_of_negatives']:.0%} of negative cases"
        f"{', which is allowed' if leak.get('allowed') else ''}."
    )


def mark_allowed(leaks: Iterable[dict[str, Any]], allowed: Sequence[str]) -> None:
    for leak in leaks:
        leak["allowed"] = leak.get("allowed") or is_listed(leak["code"], allowed)


def find_leakage(
    db: Database, folder: Path, event_files: Sequence[Path], tasks: Sequence[str], current_stay_only: bool = False
) -> dict[str, list[dict[str, Any]]]:
    """For each task, the codes that nearly decide the label by the prediction time, with the finding that does."""
    found: dict[str, dict[str, dict[str, Any]]] = {task: {} for task in tasks}
    if tasks:
        _sample_cases(db, folder, tasks, current_stay_only)
        _collect_inputs(db, event_files)
        for number, code, description, finding, positives, negatives in db.rows(f"""
            SELECT task, code, description, finding, positives, negatives
            FROM (({_CATEGORIES}) UNION ALL ({_THRESHOLDS})) JOIN code_table USING (code)
            ORDER BY task, round(abs(positives - negatives), 6) DESC, code, finding <> 'is present', positives DESC,
                finding
        """):
            shares = {"share_of_positives": round(positives, 4), "share_of_negatives": round(negatives, 4)}
            leak = {"code": code, "description": description, "finding": finding, **shares}
            found[tasks[number]].setdefault(code, leak)
        db.run("DROP TABLE case_inputs")
    return {task: list(leaks.values()) for task, leaks in found.items()}


def _sample_cases(db: Database, folder: Path, tasks: Sequence[str], current_stay_only: bool) -> None:
    """One case of each class from each patient, so that a patient who is asked about every hour counts once."""
    labels = " UNION ALL ".join(
        f"""SELECT {number} AS task, subject_id, prediction_time, boolean_value AS label
        FROM {parquet(folder / "labels" / f"{task}.parquet")}"""
        for number, task in enumerate(tasks)
    )
    db.run(f"""
        CREATE TABLE sampled_cases AS
        WITH by_patient AS (
            SELECT task, label, subject_id, count(*) AS cases,
                   arg_min(prediction_time, hash(subject_id, prediction_time)) AS prediction_time
            FROM ({labels}) GROUP BY ALL
        ), sampled AS (
            SELECT *, sum(cases) OVER (PARTITION BY task, label) AS class_size FROM by_patient
            QUALIFY row_number() OVER (PARTITION BY task, label ORDER BY hash(subject_id)) <= {_SAMPLED_PATIENTS}
        )
        SELECT task, label, c.subject_id, prediction_time, class_size,
               coalesce(max(opens) FILTER ({current_stay_only}), '-infinity') AS since
        FROM sampled c LEFT JOIN stays s ON s.subject_id = c.subject_id AND s.opens <= prediction_time GROUP BY ALL;
        CREATE TABLE class_sizes AS
        SELECT task, count(*) FILTER (label) AS all_yes, count(*) FILTER (NOT label) AS all_no,
               max(class_size) FILTER (label) / max(class_size) FILTER (NOT label) AS odds
        FROM sampled_cases GROUP BY task HAVING least(all_yes, all_no) >= {_MIN_PATIENTS}
    """)


def _collect_inputs(db: Database, event_files: Sequence[Path]) -> None:
    """A row for each code of each case, with its latest number, and a further row for each text that it has had."""
    db.run("""
        CREATE TABLE case_inputs (task INT, label BOOLEAN, code VARCHAR, text VARCHAR, number FLOAT);
        CREATE TABLE moments_asked AS
        SELECT row_number() OVER () AS moment, * FROM (SELECT DISTINCT subject_id, since, prediction_time
                                                       FROM sampled_cases SEMI JOIN class_sizes USING (task))
    """)
    for file in event_files:  # No patient spans two files, so memory stays bounded.
        db.run(f"""
            INSERT INTO case_inputs
            WITH known AS MATERIALIZED (
                SELECT moment, code, CASE WHEN numeric_value IS NULL THEN text_value END AS text,
                       arg_max(numeric_value, file_row_number) AS number
                FROM {parquet(file)} JOIN moments_asked USING (subject_id)
                WHERE coalesce(time, prediction_time) BETWEEN since AND prediction_time GROUP BY ALL
            ), inputs AS (
                SELECT moment, code, NULL AS text, max(number) AS number FROM known GROUP BY moment, code
                UNION ALL FROM known WHERE text IS NOT NULL
            )
            SELECT task, label, code, text, number
            FROM inputs JOIN moments_asked USING (moment) JOIN sampled_cases USING (subject_id, since, prediction_time)
            WHERE code NOT IN ({quote(DEATH)}, {quote(DISCHARGE)})
        """)


# A code, its absence, a text or one of a few numbers leaks if it alone has a balanced accuracy of 0.9, or if it marks a
# quarter of the rarer class and hardly any other case: at least 95% of the cases that have it are in that class.
_CATEGORIES = f"""
    WITH findings AS (
        SELECT task, label, code, coalesce('is "' || text || '"', 'is present') AS finding FROM case_inputs
        UNION ALL SELECT task, label, code, format('is {{:g}}', number) FROM case_inputs SEMI JOIN (
            SELECT code FROM case_inputs GROUP BY code HAVING count(DISTINCT number) <= {_FEW_VALUES}) USING (code)
        WHERE number IS NOT NULL
    ), counted AS (
        SELECT task, code, finding, count(*) FILTER (label) AS yes, count(*) FILTER (NOT label) AS no
        FROM findings GROUP BY ALL
    ), with_absences AS (
        FROM counted UNION ALL SELECT task, code, 'is missing', all_yes - yes, all_no - no
        FROM counted JOIN class_sizes USING (task) WHERE finding = 'is present'
    )
    SELECT task, code, finding, yes / all_yes AS positives, no / all_no AS negatives
    FROM with_absences JOIN class_sizes USING (task)
    WHERE yes + no >= {_MIN_PATIENTS} AND (abs(positives - negatives) >= 0.8
        OR odds <= 1 AND positives >= 0.25 AND positives * odds >= 19 * negatives
        OR odds >= 1 AND negatives >= 0.25 AND negatives >= 19 * positives * odds)
"""
# A number leaks if one threshold has a balanced accuracy of 0.95 among the cases that have it, and those are a quarter
# of each class. The bar is higher because the best of many thresholds is taken.
_THRESHOLDS = f"""
    WITH counted AS (
        SELECT task, code, number, count(*) FILTER (label) AS yes, count(*) FILTER (NOT label) AS no
        FROM case_inputs WHERE number IS NOT NULL GROUP BY ALL
    ), cumulated AS (
        SELECT task, code, number, sum(yes) OVER whole AS with_yes, sum(no) OVER whole AS with_no,
               sum(yes) OVER below AS yes, sum(no) OVER below AS no
        FROM counted WINDOW whole AS (PARTITION BY task, code), below AS (PARTITION BY task, code ORDER BY number)
    )
    SELECT task, code, format('is {{}} {{:g}}', if(yes / with_yes > no / with_no, 'at most', 'above'), number),
           if(yes / with_yes > no / with_no, yes, with_yes - yes) / all_yes,
           if(yes / with_yes > no / with_no, no, with_no - no) / all_no
    FROM cumulated JOIN class_sizes USING (task)
    WHERE with_yes >= greatest({_MIN_PATIENTS}, all_yes / 4) AND with_no >= greatest({_MIN_PATIENTS}, all_no / 4)
        AND abs(yes / with_yes - no / with_no) >= 0.9
"""
