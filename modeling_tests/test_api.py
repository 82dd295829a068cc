import logging
import os
import random
import runpy
import signal
import warnings
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from typer.testing import CliRunner

import transformers_gloc as gloc
from transformers_gloc import progress
from transformers_gloc.cli import app


def process_state():
    return {
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "logging": (transformers.logging.get_verbosity(), logging.root.level, list(logging.root.handlers)),
        "bars": (transformers.logging.is_progress_bar_enabled(), datasets.are_progress_bars_disabled()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "accelerate": (dict(PartialState._shared_state), dict(AcceleratorState._shared_state)),
    }


def test_train_takes_a_prepared_dataset_and_changes_nothing_process_wide(run_copy, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("The allocator was changed."))
    before, dataset = process_state(), gloc.PreparedDataset(run_copy / "data")
    run = gloc.train(dataset, str(run_copy), settings={"grpo": {"beta": 0.1}, "evaluation": {"evidence_cases": 0}})
    subject, record = next(run.dataset.records())
    answer = run.pipeline()(record=record, task="mortality")
    assert process_state() == before
    assert 0 < answer["probability"] < 1 and "beta: 0.1" in (run_copy / "recipe.yaml").read_text()
    assert {"direct", "lightgbm_counts"} < set(run.metrics.query("metric == 'auroc'")["system"])


def test_the_example_goes_from_a_data_frame_to_an_answer(tiny_recipe, tmp_path, monkeypatch):
    example = Path(__file__).parents[1] / "examples" / "from_data_frame.py"
    recipe, out = tmp_path / "quick.yaml", tmp_path / "run"
    recipe.write_text(f"{{extends: {tiny_recipe}, evaluation: {{evidence_cases: 0, chain_cases: 8}}}}")
    monkeypatch.setattr("sys.argv", [example.name, str(out), str(recipe)])
    made = runpy.run_path(str(example))
    auroc = made["run"].metrics.set_index(["system", "task", "metric"])["value"]["lightgbm_summaries", "died", "auroc"]
    assert auroc > 0.7 and made["answer"]["unread"] == [] and made["answer"]["reasoning"]
    risks = made["risks"]["predicted_boolean_probability"].tolist()
    assert risks[1] == pytest.approx(made["answer"]["probability"], abs=1e-4)
    made["new"].to_csv(tmp_path / "new.csv", index=False)
    flags = ["--task", "died", "--out", str(tmp_path / "risks.csv")]
    CliRunner().invoke(app, ["predict", str(out / "model"), str(tmp_path / "new.csv"), *flags], catch_exceptions=False)
    written_risks = pd.read_csv(tmp_path / "risks.csv").sort_values("subject_id")["predicted_boolean_probability"]
    assert written_risks.tolist() == pytest.approx(risks, abs=1e-4)
    written = (out / "model" / "config.json").stat().st_mtime_ns
    gloc.train(made["patients"].copy(), out)
    assert (out / "model" / "config.json").stat().st_mtime_ns == written


def test_wrong_keywords_and_an_unfinished_run_get_a_message(tiny_hospital, tmp_path):
    with pytest.raises(gloc.InputError, match="data.targett: there is no such key"):
        gloc.train(tiny_hospital, tmp_path, targett="died")
    with pytest.raises(gloc.InputError, match="no results yet"):
        _ = gloc.Run(tmp_path).metrics


def test_every_exported_name_exists():
    assert all(getattr(gloc, name).__name__ == name for name in gloc.__all__)


def test_a_notebook_sees_a_bar_move_and_a_log_file_seldom(monkeypatch):
    assert progress.progress([], "Cutting").mininterval == progress.SECONDS_BETWEEN_LOG_LINES
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    assert progress.progress([], "Cutting").mininterval < 1
