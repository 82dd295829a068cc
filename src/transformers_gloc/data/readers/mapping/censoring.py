"""From times to event to a yes-or-no label at one horizon, without bias from censoring.

A case that is censored before the horizon has no label. Leaving out only those would inflate the share of Yes, because
an early event is seen even in a patient who could never have been followed to the horizon. So an event at time t is
kept with chance G(horizon) / G(t), where G(t) is the Kaplan-Meier estimate of the share that can be followed for t.
Every case then has the same chance of a label, provided that censoring is independent of the outcome.
"""

from ...extract import Extract
from ...io.database import quote
from .language import HOURS_IN

_ROUND_TIMES = {"hour": (1, 6, 12, 24, 48), "day": (7, 14, 28, 30, 90, 180, 365), "year": (1, 2, 3, 5, 10, 20)}
_HORIZONS = [count * HOURS_IN[unit] for unit, counts in _ROUND_TIMES.items() for count in counts]
# The default horizon is the longest that this share of the cases can be followed to, and that this share still reaches.
_FOLLOWABLE, _REACHING = 0.7, 0.25


def spoken(hours: float) -> str:
    """`5 years` for 43,830 hours."""
    units = [unit for unit in ("year", "month", "day") if hours % HOURS_IN[unit] == 0 and hours > 48]
    unit = next(iter(units), "hour")
    return f"{hours / HOURS_IN[unit]:g} {unit}{'s' * (hours != HOURS_IN[unit])}"


def label_at_horizon(extract: Extract, task: str, horizon: float | None) -> float:
    """Label the task's rows of `source_durations`, and return the horizon in hours. If None, it is chosen here."""
    db, cases = extract.db, f"(FROM source_durations WHERE task = {quote(task)})"
    # At one time the events come first, so they are not at risk of being censored then.
    db.run(f"""
        CREATE OR REPLACE TABLE follow_up_curve AS
        WITH counted AS (SELECT hours, count(*) AS ended, count_if(observed) AS events FROM {cases} GROUP BY ALL),
        at_risk AS (SELECT *, sum(ended) OVER (ORDER BY hours DESC) AS reaching FROM counted),
        steps AS (SELECT *, coalesce((reaching - ended) / nullif(reaching - events, 0), 1) AS uncensored FROM at_risk)
        SELECT hours, reaching / sum(ended) OVER () AS reaching, coalesce(product(uncensored)
            OVER (ORDER BY hours ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING), 1) AS followable
        FROM steps
    """)

    def shares_at(hours: float) -> tuple[float, float]:
        later = f"SELECT max(followable), max(reaching) FROM follow_up_curve WHERE hours >= {hours}"
        [(followable, reaching)] = db.rows(later)
        return followable or 0, reaching or 0

    if horizon is None:
        shares = {hours: shares_at(hours) for hours in _HORIZONS}
        suitable = [hours for hours, (can, do) in shares.items() if can >= _FOLLOWABLE and do >= _REACHING]
        horizon = float(max(suitable, default=_HORIZONS[0]))
    followable = shares_at(horizon)[0]
    draw = f"md5_number_lower(concat('censoring {db.settings.seed}:', subject, ':', time)) / 2 ** 64"
    db.run(f"""
        CREATE OR REPLACE TABLE horizon_cases AS
        SELECT subject, time, observed AND hours <= {horizon} AS value, NOT observed AND hours < {horizon} AS censored,
               value AND {draw} >= {followable} / followable AS thinned
        FROM {cases} JOIN follow_up_curve USING (hours);
        INSERT INTO source_labels (task, subject, time, value)
        SELECT {quote(task)}, subject, time, CASE WHEN NOT censored AND NOT thinned THEN value END FROM horizon_cases
    """)
    reasons = {
        "censored": f"cases of {task} with no label, as they were censored before {spoken(horizon)}",
        "thinned": f"events of {task} with no label, left out at random to make up for those censored",
    }
    for column, reason in reasons.items():
        extract.remark(reason, f"SELECT count(*) FROM horizon_cases WHERE {column}")
    return horizon
