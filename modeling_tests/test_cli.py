import csv
import json
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from transformers import pipeline

from modeling_tests.command import gloc
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner import demo


def test_help_loads_no_heavy_library():
    code = "import sys, transformers_gloc.cli; print({'torch', 'duckdb', 'pyarrow', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_commands_with_no_model_never_import_torch(tiny_run, tmp_path):
    runs = [shutil.copytree(tiny_run.out, tmp_path / name, ignore=lambda *_: ["stages"]) for name in "ab"]
    commands = [
        ["simulate", "--patients", 5, "--out", tmp_path / "hospital"],
        ["prepare", tmp_path / "hospital", "--out", tmp_path / "data"],
        ["summarize", *runs],
        ["threshold", runs[0], "--task", "mortality", "--to", 0.2],
    ]
    code = "import sys; from transformers_gloc.cli import app\n"
    code += "".join(f"app({list(map(str, command))}, standalone_mode=False)\n" for command in commands)
    code += "assert not {'torch', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_run_holds_what_the_pipeline_answers(tiny_run):
    ask = pipeline("ehr-question-answering", model=str(tiny_run.out / "model"))
    records = dict(tiny_run.dataset.records())
    for explain in (False, True):
        rows = pq.read_table(tiny_run.out / "predictions" / "direct" / "long_stay.parquet").to_pylist()
        assert len(rows) == len(tiny_run.dataset.labels("long_stay", "held_out"))
        cases = [{"record": records[row["subject_id"]], "prediction_time": row["prediction_time"]} for row in rows]
        answers = ask(cases, task="long_stay", explain=explain, batch_size=7)
        expected = [row["predicted_boolean_probability"] for row in rows]
        assert [answer["probability"] for answer in answers] == pytest.approx(expected, abs=1e-4)
        assert not ask.processor.tasks["mortality"].is_calibrated  # It had too few deaths.
    metrics = json.loads((tiny_run.out / "metrics.json").read_text())
    values = {(row["system"], row["task"], row["metric"]): row["value"] for row in metrics}
    assert all(list(row) == ["system", "task", "metric", "value", "low", "high"] for row in metrics)
    assert len(values) == len(metrics) and values["reasoning", "all", "unsupported_share"] == 0
    assert {("lightgbm_counts", "macro", "auroc"), ("sft_free", "all", "unsupported_share")} <= set(values)


def test_the_demo_ends_with_a_cited_answer(tmp_path, tiny_recipe, monkeypatch):
    monkeypatch.setattr(demo, "PATIENTS", 120)
    monkeypatch.setattr(demo, "load_recipe", lambda _: load_recipe(tiny_recipe, ["evaluation.interventions=false"]))
    output = gloc("demo", "--out", tmp_path / "demo")
    assert output.index("lightgbm_counts") < output.index("Will this patient die") < output.index("gloc serve")


def test_predict_gives_each_bullet_its_source_rows(tiny_run, tiny_hospital, tmp_path):
    out = tmp_path / "answers.parquet"
    gloc("predict", tiny_run.out, tiny_hospital, "--task", "mortality", "--out", out, "--explain")
    rows = pq.read_table(out).to_pylist()
    assert len(rows) > len(tiny_run.dataset.labels("mortality")) and [path.name for path in tmp_path.iterdir()] == [
        out.name
    ]
    with (tiny_hospital / "measurement.csv").open() as file:
        measurements = list(csv.DictReader(file))
    cited = [(row, event) for row in rows for item in row["evidence"] for event in item["events"]]
    assert all(event["time"] is None or event["time"] <= row["prediction_time"] for row, event in cited)
    assert (numbers := [(row, event) for row, event in cited if event["source_table"] == "measurement"])
    for row, event in numbers:
        source = measurements[event["source_row"] - 1]
        assert source["person_id"] == row["source_id"]
        assert float(source["value_as_number"]) == pytest.approx(event["numeric_value"])


def test_predict_writes_csv_and_json_lines_and_replaces_only_its_own(tiny_run, tmp_path):
    arguments = [
        "predict",
        tiny_run.out / "model",
        tiny_run.out / "data",
        "--question",
        "Will this patient die in hospital?",
    ]
    for name in ("a.csv", "a.csv", "a.jsonl"):
        gloc(*arguments, "--out", tmp_path / name)
    with (tmp_path / "a.csv").open() as file:
        from_csv = [float(row["predicted_boolean_probability"]) for row in csv.DictReader(file)]
    lines = (tmp_path / "a.jsonl").read_text().splitlines()
    assert from_csv == [json.loads(line)["predicted_boolean_probability"] for line in lines] != []
    (tmp_path / "mine.csv").write_text("a,b\n")
    assert "no file of answers" in gloc(*arguments, "--out", tmp_path / "mine.csv", fails=True)
    assert (tmp_path / "mine.csv").read_text() == "a,b\n"


def test_explain(tiny_run, tmp_path):
    subject = tiny_run.dataset.labels("mortality")["subject_id"][0]
    arguments = ["explain", tiny_run.out, tiny_run.out / "data", "--subject", subject, "--task", "mortality"]
    assert "Will this patient die" in gloc(*arguments, "--html", tmp_path / "case.html")
    assert "Risk through the stay" in (tmp_path / "case.html").read_text()


def test_evaluate_on_its_own_data_repeats_the_run(tiny_run, tmp_path):
    arguments = ["evaluate", tiny_run.out, tiny_run.out / "data", "--out", tmp_path / "results"]
    gloc(*arguments, "--evidence-cases", 12, "--chains", 2)
    for system in ("direct", "reasoning"):
        file = f"predictions/{system}/readmission.parquet"
        assert pq.read_table(tmp_path / "results" / file) == pq.read_table(tiny_run.out / file)
    metrics = json.loads((tmp_path / "results" / "metrics.json").read_text())
    assert {"sample_auroc_sd", "events_understood", "deletion_cited_over_uncited"} <= {row["metric"] for row in metrics}
    gloc(*arguments, "--evidence-cases", 0, "--chain-cases", 9)
    metrics = json.loads((tmp_path / "results" / "metrics.json").read_text())
    cases = {row["system"]: row["value"] for row in metrics if (row["task"], row["metric"]) == ("mortality", "cases")}
    total = len(tiny_run.dataset.labels("mortality", "held_out"))
    assert cases == {"direct": total, "reasoning": 9, "reasoning - direct": 9}
    assert f"a seeded sample of 9 of the {total} held-out" in (tmp_path / "results" / "report.html").read_text()
    gloc(*arguments, "--direct-only")
    assert not (tmp_path / "results" / "predictions" / "reasoning").exists()


def test_bad_input_gets_a_message(tiny_run, tiny_recipe, tmp_path):
    data, out = tiny_run.out / "data", ["--out", tmp_path / "out.csv"]
    assert "does not exist" in gloc(
        "run", tmp_path / "missing", "--out", tmp_path / "run", "--recipe", tiny_recipe, fails=True
    )
    assert "no such key" in gloc("run", data, "--out", tmp_path / "run", "--set", "sft.lr=1", fails=True)
    assert "name of its task" in gloc("prepare", data, "--out", tmp_path / "run", "--labels", "a.csv", fails=True)
    assert "holds no model" in gloc("predict", tmp_path, data, "--task", "mortality", *out, fails=True)
    assert "mortality: Will" in gloc("predict", tiny_run.out, data, "--task", "sepsis", *out, fails=True)
    assert "either a task or" in gloc("predict", tiny_run.out, data, *out, fails=True)
    assert "no patient" in gloc("explain", tiny_run.out, data, "--subject", "x", "--task", "mortality", fails=True)
    assert "tuning cases" in gloc("calibrate", tiny_run.out, data, "--out", tmp_path / "copy", fails=True)
    assert list(tmp_path.iterdir()) == []
    damaged = shutil.copytree(tiny_run.out / "model", tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes((damaged / "model.safetensors").read_bytes()[:2000])
    assert "damaged" in gloc("predict", damaged, data, "--task", "mortality", *out, fails=True)
