"""Cases of the built-in tasks at any time in a stay, beside those at the standard hour."""

import numpy as np
import pandas as pd
import pyarrow as pa

from .dataset import PreparedDataset

BUILT_IN = {"mortality": "admission", "long_stay": "admission", "readmission": "discharge"}
#: Moments thin out along a stay as 1 / (hours + this).
EARLY_HOURS = 12
HOUR = pd.Timedelta(hours=1)
SCHEMA = pa.schema([("subject_id", pa.int64()), ("prediction_time", pa.timestamp("us")), ("boolean_value", pa.bool_())])


def cases_through_stays(dataset: PreparedDataset, task: str, split: str, a_stay: float) -> pa.Table:
    """About `a_stay` labelled cases for each stay, at seeded random times. A task that is not built in has none.

    The times are drawn with no regard to the stay, and kept if it lasts that long. Drawing a share of its length would
    tell the model how long it will be.
    """
    if task not in dataset.tasks or dataset.tasks[task].anchor != BUILT_IN.get(task, "") or not a_stay:
        return SCHEMA.empty_table()
    stays = _labelled_stays(dataset, task, split)
    lengths, random = ((stays.until - stays.start) / HOUR).to_numpy(), np.random.default_rng(0)
    if not (lengths > 1).any():
        return SCHEMA.empty_table()
    low, high = np.log(np.array([1, np.quantile(lengths[lengths > 1], 0.99)]) + EARLY_HOURS)
    kept_share = ((np.log(lengths + EARLY_HOURS) - low) / max(high - low, 1e-9)).clip(0, 1).mean()
    rows = np.arange(len(stays)).repeat((a_stay / kept_share + random.random(len(stays))).astype(int))
    hours = np.exp(random.uniform(low, high, len(rows))) - EARLY_HOURS
    drawn = stays.iloc[rows].assign(prediction_time=lambda s: s.start + pd.to_timedelta(np.floor(60 * hours), "min"))
    cases = drawn[hours < lengths[rows]].drop_duplicates(["subject_id", "prediction_time"])
    return pa.Table.from_pandas(cases.sort_values(SCHEMA.names)[SCHEMA.names], SCHEMA, preserve_index=False)


def _labelled_stays(dataset: PreparedDataset, task: str, split: str) -> pd.DataFrame:
    """The stays of the task's cohort, and those left out of it only for ending soon, which no one knows in advance."""
    stays = dataset.stay_outcomes(split).to_pandas().sort_values("start")
    labels = dataset.labels(task, split).to_pandas().sort_values("prediction_time")
    labelled = pd.merge_asof(labels, stays, left_on="prediction_time", right_on="start", by="subject_id").dropna(
        subset="start"
    )
    if BUILT_IN[task] == "discharge":
        return labelled
    is_child = stays.birth + pd.DateOffset(years=dataset.manifest["settings"]["minimum_age"]) > stays.start
    short = stays[(stays.end - stays.start < 48 * HOUR) & ~is_child]
    short = short.assign(boolean_value=short.died & (task == "mortality"))
    return pd.concat([labelled, short]).drop_duplicates(["subject_id", "start"])
