"""Prediction tables for the tests of this folder."""

import numpy as np
import pyarrow as pa


def prediction_table(labels, probabilities, subjects=None) -> pa.Table:
    return pa.table(
        {
            "subject_id": pa.array(range(len(labels)) if subjects is None else subjects, pa.int64()),
            "prediction_time": pa.array(range(len(labels)), pa.timestamp("us")),
            "boolean_value": pa.array(np.asarray(labels, dtype=bool)),
            "predicted_boolean_probability": pa.array(probabilities, pa.float64()),
        }
    )


def noisy_predictions(cases: int, seed: int = 0, noise: float = 0.0) -> pa.Table:
    """The labels depend on `seed` alone, so that tables with different `noise` score the same cases."""
    rng = np.random.default_rng(seed)
    log_odds = rng.normal(-1.5, 1.5, cases)
    labels = rng.random(cases) < 1 / (1 + np.exp(-log_odds))
    return prediction_table(labels, 1 / (1 + np.exp(-log_odds - noise * rng.standard_normal(cases))))
