import json

import pytest
from typer.testing import CliRunner

from modeling_tests.evaluation.predictions import prediction_table
from transformers_gloc.cli import app
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.predictions import write_predictions
from transformers_gloc.evaluation.seeds import summarize_runs, write_summary


def run(folder, auroc, labels=(0, 1), subjects=(1, 2), task="mortality", system="direct"):
    write_predictions(folder / "predictions", {system: {task: prediction_table(labels, [0.2, 0.6], subjects)}})
    row = {"system": system, "task": task, "metric": "auroc", "value": auroc, "low": None, "high": None}
    (folder / "metrics.json").write_text(json.dumps([row]))
    return folder


def test_the_mean_and_the_sample_sd_are_over_the_runs_that_have_the_figure(tmp_path):
    runs = [run(tmp_path / str(seed), auroc) for seed, auroc in enumerate([0.7, 0.8, None, 0.9])]
    direct, gru = summarize_runs([*runs, run(tmp_path / "other", 0.6, system="gru")])
    assert (direct["mean"], direct["sd"], direct["runs"]) == pytest.approx((0.8, 0.1, 3))
    assert gru == {"system": "gru", "task": "mortality", "metric": "auroc", "mean": 0.6, "sd": None, "runs": 1}


@pytest.mark.parametrize(
    "change", [{"subjects": (1, 3)}, {"labels": (1, 0)}, {"task": "sepsis"}, {"system": "gru", "subjects": (1, 3)}]
)
def test_runs_on_other_held_out_cases_are_refused(tmp_path, change):
    with pytest.raises(InputError, match="held-out cases of mortality.* differ"):
        summarize_runs([run(tmp_path / "a", 0.7), run(tmp_path / "b", 0.8, **change)])


def test_too_few_repeated_unfinished_and_damaged_runs_are_refused(tmp_path):
    good, damaged = run(tmp_path / "a", 0.7), run(tmp_path / "b", 0.8)
    (damaged / "metrics.json").write_text("[{")
    for others, message in [([], "two or more"), ([good], "once"), ([tmp_path], "no finished"), ([damaged], "damaged")]:
        with pytest.raises(InputError, match=message):
            summarize_runs([good, *others])


def test_a_summary_does_not_overwrite_a_runs_metrics(tmp_path):
    with pytest.raises(InputError, match="other than"):
        write_summary(run(tmp_path, 0.7) / "metrics.json", [])


def test_the_command_summarizes_real_runs(tiny_run, run_copy, tmp_path):
    out = tmp_path / "summary.json"
    result = CliRunner().invoke(app, ["summarize", str(tiny_run.out), str(run_copy), "--out", str(out)])
    assert result.exit_code == 0 and "mean ± SD of 2 runs" in result.output and "± 0.000" in result.output
    metrics = json.loads((tiny_run.out / "metrics.json").read_text())
    assert [row["mean"] for row in json.loads(out.read_text())] == [row["value"] for row in metrics]
