"""The check for leaks that no rule foresaw: a single input code that nearly gives away a label."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..extract import DEATH, DISCHARGE
from ..io.database import Database, parquet, quote

_MIN_CASES = 10


def find_giveaways(db: Database, folder: Path, event_files: Sequence[Path], tasks: Sequence[str]) -> dict[str, Any]:
    """For each task, the codes whose presence by the prediction time nearly decides the label.

    Either presence alone has a balanced accuracy of 0.9, or the code marks a quarter of the rarer class and hardly
    any other case: at least 95% of those who have it are in that class.
    """
    found: dict[str, list[dict[str, Any]]] = {task: [] for task in tasks}
    if not tasks:
        return found
    labels = " UNION ALL ".join(
        f"SELECT {number} AS task, * FROM {parquet(folder / 'labels' / f'{task}.parquet')}"
        for number, task in enumerate(tasks)
    )
    db.run(f"CREATE TABLE all_labels AS {labels}; CREATE TABLE seen (task INT, code VARCHAR, yes BIGINT, no BIGINT)")
    for file in event_files:  # No patient spans two files, so the counts add up and memory stays bounded.
        db.run(f"""
            INSERT INTO seen
            SELECT task, code, count(*) FILTER (boolean_value), count(*) FILTER (NOT boolean_value)
            FROM (SELECT subject_id, code, min(coalesce(time, '-infinity')) AS time FROM {parquet(file)} GROUP BY ALL)
            JOIN all_labels USING (subject_id) WHERE time <= prediction_time GROUP BY ALL
        """)
    for number, code, description, positives, negatives in db.rows(f"""
        WITH totals AS (
            SELECT task, count(*) FILTER (boolean_value) AS all_yes, count(*) FILTER (NOT boolean_value) AS all_no
            FROM all_labels GROUP BY task
        ), shares AS (
            SELECT task, code, sum(yes) AS yes, sum(no) AS no FROM seen
            WHERE code NOT IN ({quote(DEATH)}, {quote(DISCHARGE)}) GROUP BY ALL
        )
        SELECT task, code, description, yes / all_yes, no / all_no
        FROM shares JOIN totals USING (task) JOIN code_table USING (code)
        WHERE least(all_yes, all_no) >= {_MIN_CASES} AND yes + no >= {_MIN_CASES} AND (
            abs(yes / all_yes - no / all_no) >= 0.8
            OR all_yes <= all_no AND yes >= 0.25 * all_yes AND yes >= 0.95 * (yes + no)
            OR all_no <= all_yes AND no >= 0.25 * all_no AND no >= 0.95 * (yes + no))
        ORDER BY task, abs(yes / all_yes - no / all_no) DESC, code
    """):
        shares = {"share_of_positives": round(positives, 4), "share_of_negatives": round(negatives, 4)}
        found[tasks[number]].append({"code": code, "description": description, **shares})
    return found
