import socket

import evaluate
import numpy as np
import pytest
from sklearn.metrics import average_precision_score, brier_score_loss, roc_auc_score

from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.modules import metric_path


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("A metric used the network."))
    return lambda name: evaluate.load(metric_path(name), keep_in_memory=True, cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("name", "reference"), [("auroc", roc_auc_score), ("auprc", average_precision_score), ("brier", brier_score_loss)]
)
def test_scores_by_task_and_their_mean_are_scikit_learns(load, name, reference):
    random = np.random.default_rng(0)
    probabilities, tasks = random.random(90).round(1), np.array(["a", "b", "b"] * 30)
    labels = random.random(90) < probabilities
    expected = {f"{name}/{task}": reference(labels[tasks == task], probabilities[tasks == task]) for task in "ab"}
    metric = load(name)
    metric.add_batch(predictions=probabilities[:50], references=labels[:50])
    metric.add_batch(predictions=probabilities[50:], references=labels[50:])
    assert metric.compute(tasks=tasks) == pytest.approx({**expected, name: np.mean(list(expected.values()))})


def test_calibration_error_is_the_gap_between_probability_and_outcome(load):
    result = load("calibration_error").compute(predictions=[0.7] * 40, references=[0, 1] * 20)
    assert result == pytest.approx({"calibration_error": 0.2})


def test_repeated_cases_of_a_patient_do_not_narrow_the_interval(load):
    random, brier = np.random.default_rng(0), load("brier")
    cases = {"predictions": np.tile(random.random(20), 9), "references": np.tile(random.random(20) < 0.5, 9)}
    by_case = brier.compute(**cases, resamples=200)
    by_patient = brier.compute(**cases, resamples=200, subject_ids=[f"p{index}" for index in range(20)] * 9)
    assert by_patient["brier_low"] < by_case["brier_low"] < by_case["brier"] < by_case["brier_high"]
    assert by_patient["brier_high"] > by_case["brier_high"]


def test_one_class_has_no_auroc(load):
    assert load("auroc").compute(predictions=[0.1, 0.2], references=[0, 0]) == {"auroc": None}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"predictions": [2.5, -1]}, "from 0 to 1"),
        ({"references": [0.5, 1]}, "0 or 1"),
        ({"tasks": ["a"]}, "one value for each"),
        ({"tasks": ["a", "macro"]}, "mean over tasks"),
    ],
)
def test_bad_input_is_refused(load, change, message):
    with pytest.raises(InputError, match=message):
        load("auroc").compute(**{"predictions": [0.1, 0.9], "references": [0, 1], **change})


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(InputError, match="auroc, auprc"):
        metric_path("f1")


def test_evidence_is_counted_by_task_as_their_mean_and_pooled(load):
    responses = ["<evidence>\n- Sepsis\n- Sepsis\n- Gout\n- Asthma\n</evidence>", "<evidence>\n- Anemia\n</evidence>"]
    cases, evidence = {"predictions": responses, "references": [["Sepsis", "Anemia"]] * 2}, load("evidence")
    result = evidence.compute(**cases, tasks=["a", "b"])
    shares = [result[f"unsupported_share{scope}"] for scope in ("/a", "/b", "", "/all")]
    assert shares == pytest.approx([0.5, 0, 0.25, 0.4])
    assert (result["distinct_findings"], result["bullets"]) == (1, 2.5)
    assert evidence.compute(**cases)["unsupported_share"] == pytest.approx(0.4)
