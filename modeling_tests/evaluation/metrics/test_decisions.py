import numpy as np
import pyarrow as pa
import pytest
from scipy.special import expit
from sklearn.metrics import precision_score, recall_score

from modeling_tests.evaluation.predictions import noisy_predictions, prediction_table
from transformers_gloc.evaluation.metrics import scores
from transformers_gloc.evaluation.metrics.decisions import calibration_rows, net_benefit, operating_points
from transformers_gloc.evaluation.metrics.scores import Cases


def cases_of(*arguments):
    return Cases.from_table(prediction_table(*arguments))


def test_each_threshold_has_scikit_learns_figures_and_none_singles_out_a_patient():
    cases = Cases.from_table(noisy_predictions(400))
    own = cases.probabilities[100]
    points = operating_points(cases, own)
    assert own in [point.threshold for point in points] and len(points) > 5
    for point in points:
        alerts = cases.probabilities >= point.threshold
        assert 11 <= alerts.sum() <= 400 - 11 and point.alerts_for_100_patients == pytest.approx(alerts.sum() / 4)
        assert point.sensitivity == pytest.approx(recall_score(cases.labels, alerts))
        assert point.specificity == pytest.approx(recall_score(~cases.labels, ~alerts))
        assert point.positive_predictive_value == pytest.approx(precision_score(cases.labels, alerts))
        assert point.negative_predictive_value == pytest.approx(precision_score(~cases.labels, ~alerts))


def test_net_benefit_weighs_false_alerts_by_the_odds_of_the_threshold():
    cases = cases_of([1, 0, 0, 1, 0], [0.9, 0.5, 0.2, 0.1, 0.1])
    assert net_benefit(cases, np.array([0, 0.2, 0.95])) == pytest.approx([0.4, (1 - 2 / 4) / 5, 0])


@pytest.mark.parametrize(("scale", "shift", "metric", "expected"), [(2, 0, 0, 0.5), (1, 1, 1, -1), (1, 0, 0, 1)])
def test_the_slope_and_intercept_recover_a_known_distortion(scale, shift, metric, expected):
    random = np.random.default_rng(0)
    log_odds = random.normal(-1, 1, 5000)
    labels, probabilities = random.random(5000) < expit(log_odds), expit(scale * log_odds + shift)
    row = calibration_rows("", "", cases_of(labels, probabilities))[metric]
    assert row["low"] < expected < row["high"] < row["low"] + 0.2
    repeated = cases_of(*(np.tile(column, 3) for column in (labels, probabilities, np.arange(5000))))
    assert calibration_rows("", "", repeated)[metric] == pytest.approx(row, abs=1e-4)


@pytest.mark.parametrize(("labels", "probabilities"), [([], []), ([0, 0], [0.1, 0.2]), ([0, 1], [0.1, 0.9])])
def test_a_slope_that_has_no_finite_value_is_left_out(labels, probabilities):
    assert calibration_rows("", "", cases_of(labels, probabilities)) == []


def test_a_bootstrap_over_very_many_cases_is_cut_but_not_below_its_floor(monkeypatch):
    predictions = {"direct": {"sepsis": noisy_predictions(100)}}
    assert scores.affordable_resamples(predictions, 1000) == 1000
    monkeypatch.setattr(scores, "MAX_WEIGHTS", 100)
    assert [scores.affordable_resamples(predictions, wanted) for wanted in (20, 1000)] == [20, 200]


def test_the_records_of_one_patient_are_resampled_together():
    table = noisy_predictions(300)
    patients = pa.table({"subject_id": np.arange(300)[::-1], "patient_id": np.arange(300)[::-1] // 10})
    by_patient = table.set_column(0, "subject_id", pa.array(np.arange(300) // 10))
    grouped, expected = ({"direct": {"death": each}} for each in (table, by_patient))
    assert scores.score_predictions(grouped, 50, patients=patients) == scores.score_predictions(expected, 50)
