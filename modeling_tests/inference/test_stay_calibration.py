from dataclasses import replace
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from modeling_tests import tiny
from transformers_gloc.data import prepare
from transformers_gloc.data.stay_cases import cases_through_stays
from transformers_gloc.inference.stay_calibration import fit_correction
from transformers_gloc.models.ehr_tasks import stay_scale


def test_cases_lie_inside_stays_and_their_times_tell_nothing_of_the_length(tmp_path):
    days, rows = np.tile([1, 3, 10], 400), []
    for subject, length in enumerate(days.tolist()):
        own = {"HOSPITAL_ADMISSION": 0, "LAB//1": 0.01, "HOSPITAL_DISCHARGE": length}
        rows += [(subject, tiny.START + timedelta(days=day), code) for code, day in own.items()]
    pd.DataFrame(rows, columns=["subject_id", "time", "code"]).to_csv(tmp_path / "events.csv", index=False)
    dataset = prepare(tmp_path / "events.csv", tmp_path / "data")
    cases = cases_through_stays(dataset, "long_stay", "train", 4).to_pandas()
    hours, lengths = (cases.prediction_time - tiny.START) / timedelta(hours=1), days[cases.subject_id]
    assert (hours < 24 * lengths).all() and (cases.boolean_value == (lengths >= 7)).all()
    assert cases.boolean_value[hours < 24].mean() == pytest.approx(1 / 3, abs=0.04)
    assert cases.boolean_value[hours.between(24, 72)].mean() == pytest.approx(1 / 2, abs=0.05)
    assert set(cases.subject_id) <= set(dataset.stays("train")["subject_id"].to_pylist())


def test_the_correction_finds_a_drift_and_leaves_the_standard_hour_alone():
    random, knots = np.random.default_rng(0), [0, 24, 100]
    hours, log_odds = random.uniform(0, 100, 40_000), random.normal(-1, 1.5, 40_000)
    slope, intercept = (np.interp(stay_scale(hours), stay_scale(knots), y) for y in ([0.6, 1, 1], [0, 0, 0.8]))
    labels = random.random(len(hours)) < expit(slope * log_odds + intercept)
    fitted = fit_correction(log_odds, labels, hours, knots, is_anchored=True, weight=1)
    assert fitted[:, 1].tolist() == [1, 0] and fitted == pytest.approx(np.array([[0.6, 1, 1], [0, 0, 0.8]]), abs=0.12)


def test_a_task_is_calibrated_until_its_last_hour_with_the_map_of_that_hour(processor):
    task = replace(processor.tasks["mortality"], through_stay=[[0, 0.5, -1], [24, 1, 0], [60, 1, 1]])
    at = {hour: processor.cut(tiny.record(), tiny.START + timedelta(hours=hour)) for hour in (3, 24, 60, 61)}
    assert [task.is_trained_time(snapshot) for snapshot in at.values()] == [True, True, True, False]
    assert task.at(at[24]).platt == task.platt and task.at(at[60]).platt["direct"] == [0.5, 0]
