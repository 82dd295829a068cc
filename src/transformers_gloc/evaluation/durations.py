"""The forecaster on the held-out cases of a user's outcomes that have a duration."""

from itertools import islice
from typing import Any

import numpy as np

from ..data import PreparedDataset
from ..inference.batching import batch_size, read_in_batches, take_snapshots
from ..models import EhrQuestionAnsweringPipeline
from ..models.forecast_targets import HORIZONS, OUTCOME
from ..models.question_parsing import word_horizon
from .metrics.scores import FORECAST, metric_row
from .metrics.survival import concordance, horizon_rows

#: A horizon is scored if this many held-out cases had the event by then, and as many were followed beyond it.
MIN_CASES, MAX_HORIZONS = 20, 6


def duration_rows(ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, resamples: int) -> list[dict[str, Any]]:
    """Rows of system `forecast`: each outcome's `concordance`, and its scores as the task "NAME within 5 years"."""
    rows = []
    for target in ask.processor.forecasts.targets if ask.processor.forecasts else ():
        task = dataset.tasks.get(target.code)
        if target.kind != OUTCOME or not (task and task.horizon_hours and target.num_horizons):
            continue
        durations = dataset.durations(task.name, "held_out").to_pandas()
        horizons = [
            horizon
            for horizon in HORIZONS[: target.num_horizons]
            if min((durations.observed & (durations.hours <= horizon)).sum(), (durations.hours > horizon).sum())
            >= MIN_CASES
        ][-MAX_HORIZONS:]
        if not horizons:
            continue
        answers = forecast_outcome(ask, dataset, task.name, horizons)
        keys = zip(durations.subject_id, durations.prediction_time, strict=True)
        risks = np.array([answers.get(key, [np.nan] * len(horizons)) for key in keys])
        risks, durations = (each[~np.isnan(risks[:, 0])] for each in (risks, durations))
        subjects, hours, observed = (durations[name].to_numpy() for name in ("subject_id", "hours", "observed"))
        rows.append(metric_row(FORECAST, task.name, "concordance", concordance(risks.mean(1), hours, observed)))
        for horizon, own in zip(horizons, risks.T, strict=True):
            name = f"{task.name} within {word_horizon(horizon)}"
            rows += horizon_rows(name, subjects, hours, observed, horizon, own, resamples)
    return rows


def forecast_outcome(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset, task: str, horizons: list[float]
) -> dict[tuple, list[float]]:
    """The risks at `horizons` of each held-out case with a known event, by its patient and time."""
    answers: dict[tuple, list[float]] = {}
    questions = [ask.processor.find_task(event=task, within=word_horizon(hours)) for hours in horizons]
    for batch in read_in_batches(dataset, dataset.durations(task, "held_out"), batch_size(ask), f"{task}, forecasts"):
        snapshots = take_snapshots(ask, batch)
        by_case = zip(*(ask.queries(question, snapshots, explain=False) for question in questions), strict=True)
        known = [(asked.point, queries) for asked, queries in zip(batch, by_case, strict=True) if all(queries)]
        replies = ask.forward([query for _, queries in known for query in queries], explain=False)
        risks = (reply.query.task.probability(reply.log_odds, reply.mode) for reply in replies)
        answers |= {(point.subject_id, point.prediction_time): list(islice(risks, len(horizons))) for point, _ in known}
    return answers
