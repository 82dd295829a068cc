import numpy as np
import pandas as pd
import pytest

from benchmarks.suite.utility import alarm_gains, best_threshold, utility


def test_an_alarm_gains_what_the_challenge_says():
    times = pd.date_range("2000-01-01", periods=22, freq="h")
    septic = pd.DataFrame({"subject_id": 1, "prediction_time": times, "boolean_value": np.arange(22) >= 10})
    gains = alarm_gains(pd.concat([septic, septic.assign(subject_id=2, boolean_value=False)], ignore_index=True))
    assert gains[1].iloc[[0, 4, 7, 10, 19, 20]].tolist() == pytest.approx([-0.05, 0, 0.5, 1, 2, 0])
    assert (gains[2] == -0.05).all()
    gains = gains.to_numpy()
    assert utility(gains, gains >= best_threshold(gains, gains)) == 1 and utility(gains, gains > 9) == 0
