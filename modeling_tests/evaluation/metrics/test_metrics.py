import json

import numpy as np
import pyarrow as pa
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from modeling_tests.evaluation.predictions import noisy_predictions, prediction_table
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.metrics.scores import Cases, ratio_interval, score_predictions


def score(predictions, resamples=200, **options):
    rows = score_predictions(predictions, resamples, **options)
    json.dumps(rows, allow_nan=False)
    return {(row["system"], row["task"], row["metric"]): (row["value"], row["low"], row["high"]) for row in rows}


@pytest.mark.parametrize("decimals", [0, 1, 8])
def test_a_weighted_sample_scores_as_its_repeated_cases_do_in_scikit_learn(decimals):
    rng = np.random.default_rng(decimals)
    probabilities = rng.random(300)
    cases = Cases.from_table(prediction_table(rng.random(300) < probabilities, probabilities.round(decimals)))
    weights = rng.poisson(1, (5, 300))
    for counts, scores in zip(weights, cases.scores(weights.astype(float)), strict=True):
        repeated = cases.labels.repeat(counts), cases.probabilities.repeat(counts)
        expected = [metric(*repeated) for metric in (roc_auc_score, average_precision_score, brier_score_loss)]
        assert scores[:3] == pytest.approx(expected)
        once = Cases.from_table(prediction_table(*repeated))
        assert scores == pytest.approx(once.scores(np.ones((1, len(once))))[0])


def test_calibration_error_uses_ten_bins_of_equal_count():
    table = noisy_predictions(500, noise=1)
    observed, predicted = calibration_curve(table[2].to_numpy(), table[3].to_numpy(), n_bins=10, strategy="quantile")
    value = score({"a": {"t": table}})["a", "t", "calibration_error"][0]
    assert value == pytest.approx(np.abs(observed - predicted).mean())


def test_the_interval_of_a_calibrated_system_holds_its_calibration_error():
    value, low, high = score({"a": {"t": noisy_predictions(4000)}})["a", "t", "calibration_error"]
    assert 0 <= low < value < high < 0.03


def test_a_constant_at_the_prevalence_is_calibrated_in_any_order():
    rows = score({"a": {"t": prediction_table([1] * 20 + [0] * 80, [0.2] * 100)}})
    assert rows["a", "t", "calibration_error"][0] == pytest.approx(0)
    assert rows["a", "t", "auroc"] == (0.5, 0.5, 0.5)


def test_macro_is_the_mean_over_tasks():
    rows = score({"a": {"t": noisy_predictions(200), "u": noisy_predictions(100, seed=1)}})
    value, low, high = rows["a", "macro", "auroc"]
    assert low < value == pytest.approx((rows["a", "t", "auroc"][0] + rows["a", "u", "auroc"][0]) / 2)
    assert value < high and rows["a", "macro", "cases"] == (300, None, None)


def test_patients_are_resampled_whole():
    table = noisy_predictions(200)
    once, tenfold = (score({"a": {"t": pa.concat_tables([table] * copies)}}) for copies in (1, 10))
    assert tenfold["a", "t", "auroc"] == pytest.approx(once["a", "t", "auroc"])


def test_the_seed_decides_the_interval():
    predictions = {"a": {"t": noisy_predictions(100)}}
    assert score(predictions) == score(predictions) != score(predictions, seed=1)


def test_differences_are_paired_on_the_cases_that_both_systems_have():
    good, poor = noisy_predictions(600), noisy_predictions(600, noise=2)
    tables = {"direct": good, "reasoning": good, "reasoning_free": good[:150], "lightgbm_counts": poor, "gru": poor}
    rows = score({system: {"t": table} for system, table in tables.items()})
    assert {system for system, _, _ in rows} - set(tables) == {
        "direct - lightgbm_counts",
        "reasoning - lightgbm_counts",
        "reasoning - direct",
        "reasoning - reasoning_free",
    }
    value, low, _ = rows["direct - lightgbm_counts", "t", "auroc"]
    assert 0 < low < value == rows["direct", "t", "auroc"][0] - rows["lightgbm_counts", "t", "auroc"][0]
    assert rows["reasoning - direct", "macro", "auprc"] == rows["reasoning - reasoning_free", "t", "auroc"] == (0, 0, 0)
    assert rows["reasoning - reasoning_free", "t", "cases"][0] == 150


@pytest.mark.parametrize("label", [False, True])
def test_one_class_or_no_case_gives_null(label):
    tasks = {"one class": prediction_table([label] * 3, [0.5] * 3), "empty": prediction_table([], [])}
    rows = score({"direct": tasks | {"fine": noisy_predictions(50)}, "reasoning": tasks, "no task": {}})
    for task in ("one class", "empty", "macro"):
        assert rows["direct", task, "auroc"] == rows["reasoning - direct", task, "auprc"] == (None, None, None)
    assert rows["direct", "one class", "brier"][0] == 0.25 and rows["direct", "empty", "brier"][0] is None
    assert score({"a": {"t": tasks["empty"]}})["a", "t", "cases"][0] == 0 and score({}) == {}


@pytest.mark.parametrize("probability", [float("nan"), None, 1.5])
def test_a_bad_probability_is_refused(probability):
    with pytest.raises(InputError, match="mortality predictions of direct"):
        score({"direct": {"mortality": prediction_table([0, 1], [0.2, probability])}})


def test_a_ratios_interval_has_the_binomial_width_whatever_the_cases_per_patient():
    hits, subjects = np.arange(400) % 4 == 0, np.arange(400) + 9223298823261397046
    interval = ratio_interval(hits, np.ones(400), subjects)
    margin = 1.96 * np.sqrt(0.25 * 0.75 / 400)
    assert interval == pytest.approx((0.25, 0.25 - margin, 0.25 + margin), abs=0.006)
    assert ratio_interval(hits.repeat(5), np.ones(2000), subjects.repeat(5)) == pytest.approx(interval)


def test_ratios_with_little_to_go_on():
    assert ratio_interval([], [], []) == ratio_interval([1, 0], [0, 0], [1, 2]) == (None, None, None)
    assert ratio_interval([1, 2], [2, 2], [7, 7]) == (0.75, None, None)
    with pytest.raises(InputError, match="each case"):
        ratio_interval([1], [1, 2], [1, 2])
