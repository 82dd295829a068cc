import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import expit
from transformers import set_seed

from transformers_gloc.errors import InputError
from transformers_gloc.inference.batching import answer_cases
from transformers_gloc.inference.calibration import KEYS, calibrate_out_of_fold, calibrate_task
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.modeling_ehr_encoder import mean_state
from transformers_gloc.process_state import isolated
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages import distillation, forecasting
from transformers_gloc.training.stages.teaching import OUT_OF_FOLD_FILE, gather_cohort, read_out_of_fold
from transformers_gloc.training.stages.warmup import CLASSIFIER_FILE, load_classifier


def test_every_patient_outside_the_held_out_split_teaches_and_lies_in_one_fold(tiny_run):
    cohort, fold_of = gather_cohort(tiny_run), {}
    for task in cohort.tasks:
        assert {case.split for case in task.cases} == {"train", "tuning"}
        for case, fold in zip(task.cases, task.folds, strict=True):
            assert fold_of.setdefault(case.subject_id, fold) == fold
    assert set(fold_of.values()) == set(range(cohort.folds))


@pytest.mark.parametrize("common_concepts", [96, 0])
def test_the_student_follows_its_teachers_and_becomes_the_models_encoder(run_copy, tiny_recipe, common_concepts):
    longer = "distillation={epochs: 99, max_steps: 120, batch_size: 32, encoders: 0, learning_rate: 0.01}"
    recipe = load_recipe(tiny_recipe, [longer, f"distillation.common_concepts={common_concepts}"])
    run = run_recipe(None, run_copy, recipe, "global_alignment")
    cases = pd.read_parquet(run.folder("distillation") / OUT_OF_FOLD_FILE)
    assert (cases.student - cases.teachers).pow(2).mean() < 0.7 * cases.teachers.var()
    inputs = pad_positions([run.positions(case) for case in run.store.cases[:5]])
    own, models = load_classifier(run).ehr_encoder, run.load_model("global_alignment").model.ehr_encoder
    assert (models.summary is not None) == bool(common_concepts)
    torch.testing.assert_close(own.mean_state(**inputs), mean_state(models(**inputs), inputs["ehr_attention_mask"]))


def test_workers_give_the_teachers_answers_and_the_forecasts_labels_of_one_process(tiny_run, tmp_path, monkeypatch):
    def made(workers):
        for module in (distillation, forecasting):
            monkeypatch.setattr(module, "count_workers", lambda *_: workers)
        (folder := tmp_path / str(workers)).mkdir()
        set_seed(0)
        distillation.distil_encoder(tiny_run, folder)
        examples = forecasting.make_examples(tiny_run)[1]["train"]
        return np.load(folder / distillation.TARGETS_FILE), examples.collate(np.arange(len(examples)))

    monkeypatch.setattr(distillation, "ROWS_AT_ONCE", 3)
    with isolated():
        alone, shared = made(0), made(2)
    assert alone[0].all()
    torch.testing.assert_close(alone, shared, atol=1e-4, rtol=0)


def test_with_no_steps_the_warmed_up_encoder_is_kept(run_copy, tiny_recipe):
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, ["distillation.epochs=0"]), "distillation")
    torch.testing.assert_close(*(load_file(run.folder(s) / CLASSIFIER_FILE) for s in ("warmup", "distillation")))


def test_distillation_with_no_teacher_is_refused(run_copy, tiny_recipe):
    recipe = load_recipe(tiny_recipe, ["distillation={encoders: 0, summary_networks: 0, lightgbm_share: 0}"])
    with pytest.raises(InputError, match="no teacher"):
        run_recipe(None, run_copy, recipe, "distillation")


def test_the_bank_gives_the_positions_that_the_pipeline_reads(tiny_run):
    cohort = gather_cohort(tiny_run)
    task, rows = cohort.tasks[0], np.arange(0, 40, 7)
    banked = cohort.bank.tensors(cohort.bank.take(task.records[rows]))
    direct = pad_positions([tiny_run.positions(task.cases[row]) for row in rows])
    for name, tensor in direct.items():
        mask = direct["ehr_attention_mask"]
        torch.testing.assert_close(banked[name][mask], tensor[mask], rtol=0, atol=1e-3 * (name == "ehr_ages"))


def test_the_results_say_who_taught(tiny_run):
    metrics = pd.read_json(tiny_run.out / "metrics.json").query("metric == 'teaching_weight' and task == 'mortality'")
    weights = metrics.set_index("system").value
    assert len(weights) == 6 and weights["teacher: blend"] == pytest.approx(weights.drop("teacher: blend").sum())
    assert "<th>LightGBM with random splits</th>" in (tiny_run.out / "report.html").read_text()


def test_a_cohort_with_a_small_tuning_split_is_calibrated_out_of_fold(tiny_run):
    """The teachers' log-odds are twice as bold as the truth, and the model's own are the student's less 3."""
    ask, cases = load_pipeline(tiny_run.out), read_out_of_fold(tiny_run, "mortality").query("is_standard")
    points = pa.Table.from_pandas(cases[KEYS])
    own = {
        (p.subject_id, p.prediction_time): raw["direct"]
        for p, _, raw in answer_cases(ask, tiny_run.dataset, "mortality", points, ("direct",), "")
    }
    cases = pd.concat(
        [cases.assign(student=[own[key] + 3 for key in zip(cases.subject_id, cases.prediction_time, strict=True)])] * 60
    )
    truth, chance = np.random.default_rng(0).normal(-1, 1, len(cases)), np.random.default_rng(1).random(len(cases))
    spec = calibrate_out_of_fold(
        ask, tiny_run.dataset, "mortality", cases.assign(teachers=2 * truth, label=chance < expit(truth))
    )
    assert spec.is_calibrated and not calibrate_task(ask, tiny_run.dataset, "mortality").is_calibrated
    assert spec.platt["direct"] == pytest.approx([0.5, 1.5], abs=0.2)
