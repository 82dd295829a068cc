import base64
import json
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa
import pytest
from rich.console import Console

from modeling_tests.evaluation.browser import Page, open_in_chromium
from modeling_tests.evaluation.predictions import noisy_predictions, prediction_table
from transformers_gloc.data import prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.evaluation.metrics.scores import METRICS, metric_row, score_predictions
from transformers_gloc.evaluation.reports.report import write_report
from transformers_gloc.evaluation.reports.terminal import print_results

SCRIPT = "<script>document.body.remove()</script>"
SUBJECTS = pa.array(np.arange(400) + 9223298823261397000)
PEOPLE = pa.table({"subject_id": SUBJECTS, "sex": ["F", "M"] * 200, "birth": pa.nulls(400, pa.timestamp("us"))})
HISTORY = [
    {"step": 1, "loss": 0.9, "reward": 0.1},
    {"step": 2, "loss": float("nan")},
    {"step": 2, "eval_loss": 0.7},
    {"step": 2, "train_runtime": 3.0},
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    simulate(folder / "hospital", 60)
    prepare(folder / "hospital", folder / "data")
    audit = json.loads((folder / "data/audit.json").read_text())
    audit["tasks"]["sepsis"] = {"skipped": "no cases"}
    audit["tasks"]["mortality"]["leakage"] = [
        {"code": "X", "description": SCRIPT, "share_of_positives": 0.9, "share_of_negatives": 0.01}
    ]
    predictions = {
        system: {
            task: noisy_predictions(400, seed, noise).set_column(0, "subject_id", SUBJECTS)
            for seed, task in enumerate(["mortality", "cost_$_or_$"])
        }
        for system, noise in [("direct", 0), ("lightgbm_counts", 4)]
    }
    evidence = {"system": "reasoning_free", "task": "mortality", "metric": "unsupported_share"}
    metrics = [*score_predictions(predictions, 50), evidence | {"value": 0.1234, "low": 0.1, "high": 0.15}]
    path = folder / "report.html"
    curves = {"grpo": HISTORY, "vocabulary": []}
    write_report(
        path, title=SCRIPT, metrics=metrics, predictions=predictions, audit=audit, curves=curves, demographics=PEOPLE
    )
    return path, metrics, audit


def test_every_figure_is_shown_with_its_interval(run):
    path, metrics, _ = run
    text = Page(path.read_text(encoding="utf-8")).text
    for row in metrics:
        if row["metric"] != "cases" and " - " not in row["system"]:
            assert "{value:.3f} {low:.3f} to {high:.3f}".format(**row) in text
    assert "GLoC-EHR, direct is ahead of LightGBM on counts: +0." in text
    assert (
        "Share of bullets unsupported System Mortality GLoC-EHR, free decoding 0.123" in text and "Sex: F 200" in text
    )


def test_the_audit_is_shown_and_no_patient_is(run):
    path, _, audit = run
    html = path.read_text(encoding="utf-8")
    text, flow = Page(html).text, audit["tasks"]["readmission"]["flow"]
    assert f"All tables {audit['rows']['read']:,} {audit['rows']['kept']:,}" in text and "Skipped: no cases" in text
    assert flow["excluded"] and all(f"{reason} −{cases}" in text for reason, cases in flow["excluded"].items())
    assert "92232988232613" not in html


def test_a_browser_gets_the_plots_and_no_markup_from_the_data(run):
    page = open_in_chromium(run[0])
    assert page.is_self_contained() and f"Label leakage in mortality: {SCRIPT}" in page.text
    plots = [
        " ".join(ElementTree.fromstring(base64.b64decode(url.split(",")[1])).itertext()) for url in page.values("src")
    ]
    titles = ["Cost $ or $", "Calibration", "Calibration", "Decision", "Decision", "GRPO: loss", "GRPO: reward"]
    assert all(title in plot for title, plot in zip(titles, plots, strict=True))


@pytest.mark.parametrize("labels", [[], [0, 0, 0], [0, 1]])
def test_a_tiny_split_still_gives_a_report(tmp_path, labels):
    predictions = {"gru": {"mortality": prediction_table(labels, [0.5] * len(labels))}}
    metrics, path = score_predictions(predictions, 20), tmp_path / "report.html"
    write_report(path, title="Tiny", metrics=metrics, predictions=predictions, audit={}, curves={}, demographics=PEOPLE)
    text = Page(path.read_text(encoding="utf-8")).text
    assert ("GRU 0.500" if any(labels) else "GRU not defined") in text and "Mean over tasks" not in text


def test_a_time_to_event_has_tables_of_its_own(tmp_path):
    predictions = {"direct": {"died": noisy_predictions(400)}}
    metrics = [*score_predictions(predictions, 20), metric_row("forecast", "died", "concordance", 0.789)]
    metrics += [metric_row("forecast", "died within 5 years", name, 0.654, 0.6, 0.7) for name in METRICS]
    (tmp_path / "metrics.json").write_text(json.dumps(metrics))
    shown = {"metrics": metrics, "predictions": predictions, "audit": {}, "curves": {}, "demographics": PEOPLE}
    write_report(tmp_path / "report.html", title="Deaths", **shown)
    text = Page((tmp_path / "report.html").read_text(encoding="utf-8")).text
    assert "Died: concordance 0.789" in text and "Died within 5 years 0.654 0.600 to 0.700" in text
    assert "Mean over tasks" not in text and "Every figure" not in text
    print_results(console := Console(record=True, width=80), tmp_path)
    assert "time to event forecast died within 5 years 0.654 (0.600–0.700)" in " ".join(console.export_text().split())
