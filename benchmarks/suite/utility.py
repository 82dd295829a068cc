"""The utility of hourly sepsis alarms, as the PhysioNet/CinC Challenge 2019 defines it (Reyna et al. 2020)."""

import numpy as np
import pandas as pd

#: Hours from the onset: an alarm starts to earn, earns most, and stops earning. The label turns 1 at `BEST`.
EARLY, BEST, LATE = -12, -6, 3
FALSE_ALARM, MISSED = -0.05, -2
KEYS = ["subject_id", "prediction_time"]


def alarm_gains(labels: pd.DataFrame) -> pd.Series:
    """What an alarm gains over silence in each labelled hour, by patient and time."""
    first = labels[labels.boolean_value].groupby("subject_id").prediction_time.min()
    hours = (labels.prediction_time - labels.subject_id.map(first)) / pd.Timedelta(hours=1) + BEST
    late = (hours - BEST) / (LATE - BEST)
    rising = np.maximum((hours - EARLY) / (BEST - EARLY), FALSE_ALARM)
    gains = np.select([hours <= BEST, hours <= LATE, hours > LATE], [rising, 1 - late - MISSED * late, 0], FALSE_ALARM)
    return pd.Series(gains, pd.MultiIndex.from_frame(labels[KEYS]))


def utility(gains: np.ndarray, alarms: np.ndarray) -> float:
    """1 for the best possible alarms, and 0 for none."""
    return float(gains[alarms].sum() / gains.clip(min=0).sum())


def best_threshold(gains: np.ndarray, probabilities: np.ndarray) -> float:
    order = np.argsort(-probabilities)
    return float(probabilities[order[gains[order].cumsum().argmax()]])
