from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_model
from sklearn.metrics import roc_auc_score

from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.predictions import read_predictions
from transformers_gloc.evaluation.reports.formatting import limit_notes
from transformers_gloc.training.baselines import neural, train_baselines, training_sample_rows
from transformers_gloc.training.baselines.cases import held_out_cases, known_cases, patient_folds
from transformers_gloc.training.baselines.linear import regress
from transformers_gloc.training.baselines.recurrent import Gru, Retain
from transformers_gloc.training.examples.store import Case
from transformers_gloc.training.plan import plan
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.runner.workspace import Workspace

TRAINED = ["logistic_counts", "gru", "retain", "ehr_bert_multi_task", "ehr_bert_single_task"]
SHORT = "baselines.recurrent={max_steps: 2, checkpoints: 1, hidden_size: 8, max_events: 16}"
KEYS = ["subject_id", "prediction_time", "boolean_value"]


@pytest.fixture(scope="module")
def choose(tiny_run, tiny_recipe):
    def workspace(systems, *overrides):
        overrides = [f"baselines.systems={systems}", SHORT, "warmup.checkpoints=1", *overrides]
        return Workspace(load_recipe(tiny_recipe, overrides), tiny_run.out)

    return workspace


@pytest.fixture(scope="module")
def trained(choose, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baselines")
    train_baselines(choose(TRAINED), folder)
    return folder


@pytest.mark.parametrize("system", TRAINED)
def test_a_baseline_answers_the_cases_that_the_model_answers(tiny_run, trained, system):
    model, baseline = read_predictions(tiny_run.out / "predictions")["direct"], read_predictions(trained)[system]
    assert baseline.keys() == model.keys()
    for task, table in baseline.items():
        assert table.select(KEYS).equals(model[task].select(KEYS))
        probabilities = table["predicted_boolean_probability"].to_numpy()
        assert 0 < probabilities.min() < probabilities.max() < 1


def test_a_resumed_stage_trains_only_what_is_missing_and_gives_the_same_result(choose, trained, tmp_path, monkeypatch):
    train, started = neural.train_on_labels, []

    def killed_at_the_second_loop(*arguments):
        started.append(arguments[-1])
        if len(started) == 2:
            raise KeyboardInterrupt
        train(*arguments)

    monkeypatch.setattr(neural, "train_on_labels", killed_at_the_second_loop)
    workspace = choose(["lightgbm_counts", "retain"])
    with pytest.raises(KeyboardInterrupt):
        train_baselines(workspace, tmp_path)
    written = {file: file.stat().st_ino for file in tmp_path.glob("*/*.parquet")}
    train_baselines(workspace, tmp_path)
    first, *later = workspace.dataset.tasks
    assert started == [first, later[0], *later]
    assert len(written) == len(later) + 2
    assert written == {file: file.stat().st_ino for file in written}
    assert read_predictions(tmp_path)["retain"] == read_predictions(trained)["retain"]


def test_no_baseline_reads_a_held_out_label(choose, trained, tmp_path):
    systems = ["logistic_counts", "ehr_bert_multi_task"]
    workspace = choose(systems)
    cases = workspace.store.cases
    cases[:] = [replace(case, label=not case.label) if case.split == "held_out" else case for case in cases]
    train_baselines(workspace, tmp_path)
    for system in systems:
        for task, table in read_predictions(tmp_path)[system].items():
            before = read_predictions(trained)[system][task]
            assert table["boolean_value"] != before["boolean_value"]
            assert table["predicted_boolean_probability"] == before["predicted_boolean_probability"]


def test_a_run_with_no_held_out_case_gets_empty_files(choose, tmp_path):
    workspace = choose(["lightgbm_counts", "zero_shot_cot"])
    workspace.store.cases = [case for case in workspace.store.cases if case.split != "held_out"]
    train_baselines(workspace, tmp_path)
    sizes = [len(table) for tables in read_predictions(tmp_path).values() for table in tables.values()]
    assert sizes == [0] * 2 * len(workspace.dataset.tasks)


def test_an_untrained_network_is_not_reported(choose, tmp_path):
    with pytest.raises(InputError, match="gru give it no training step"):
        train_baselines(choose(["gru"], "baselines.recurrent.epochs=0"), tmp_path)


def test_the_encoder_is_needed_only_by_ehr_bert(choose):
    assert plan(choose(["gru", "text_embeddings"]).recipe)["baselines"].needs == ("vocabulary",)
    assert plan(choose(["ehr_bert_single_task"]).recipe)["baselines"].needs == ("encoder",)
    with pytest.raises(InputError, match="baselines.systems"):
        choose(["xgboost"])


def test_samples_are_nested_and_the_same_for_every_seed(choose):
    workspace = choose([])
    task = next(iter(workspace.dataset.tasks))
    everything, sample = held_out_cases(workspace, task), held_out_cases(workspace, task, 6)
    assert len(set(sample)) == 6 and set(sample) < set(everything) and sample != everything[:6]
    assert set(held_out_cases(choose([], "seed=7"), task, 3)) < set(sample)
    assert {case.split for case in known_cases(workspace, task)} == {"train", "tuning"}


def test_many_cases_are_sampled_for_training(choose):
    limited = choose(["gru", "lightgbm_counts"], "baselines.training_cases=40")
    assert len(known_cases(limited, "mortality")) == 40 and training_sample_rows(choose(TRAINED)) == []
    notes = limit_notes(training_sample_rows(limited))
    total = len(known_cases(choose([]), "mortality"))
    assert f"Mortality: LightGBM on counts learned from a seeded sample of 40 of the {total} " in "".join(notes)


def test_a_sample_keeps_the_rare_outcome_and_the_baseline_its_prevalence(run_copy, tiny_recipe):
    recipe = load_recipe(tiny_recipe, ["vocabulary.max_cases=70", "baselines.systems=[logistic_counts]"])
    run = run_recipe(None, run_copy, recipe, "baselines")
    labels = run.dataset.labels("mortality", "train")["boolean_value"].to_numpy()
    sample = [case for case in run.store.labelled("train", "mortality") if case.is_standard]
    assert len(sample) == 70 < len(labels) and sum(case.label for case in sample) == labels.sum()
    assert np.average([case.label for case in sample], weights=[case.weight for case in sample]) == pytest.approx(
        labels.mean()
    )
    table = read_predictions(run.folder("baselines"))["logistic_counts"]["mortality"]
    assert abs(np.mean(table["predicted_boolean_probability"]) - labels.mean()) < abs(labels.sum() / 70 - labels.mean())


def cases_of(labels, subjects=None):
    subjects = range(len(labels)) if subjects is None else subjects
    return [Case(0, subject, None, "train", 0, "sepsis", bool(y)) for subject, y in zip(subjects, labels, strict=True)]


def test_folds_keep_a_patient_together():
    subjects = np.arange(30) // 3
    folds = patient_folds(cases_of([0] * 30, subjects), 4, seed=0)
    assert sorted(np.concatenate([inside for _, inside in folds])) == list(range(30))
    assert all(set(subjects[outside]).isdisjoint(subjects[inside]) for outside, inside in folds)


def test_the_penalty_is_weak_for_a_signal_and_strong_for_noise():
    random = np.random.default_rng(0)
    features = random.normal(size=(300, 20))
    signal, noise = features[:, 0] > 0, random.random(300) < 0.5
    found = regress(features[:200], cases_of(signal[:200]), 3, seed=0)(features[200:])
    assert roc_auc_score(signal[200:], found) > 0.97 and found.std() > 0.3
    assert regress(features[:200], cases_of(noise[:200]), 3, seed=0)(features[200:]).std() < 0.1


def test_a_regression_needs_both_outcomes_but_not_in_every_fold():
    features = np.random.default_rng(0).normal(size=(12, 2))
    assert regress(features[:10], cases_of([1] + [0] * 9), 2, seed=0)(features[10:]).max() < 0.5
    with pytest.raises(InputError, match="one outcome"):
        regress(features, cases_of([0] * 10), 2, seed=0)


def log_odds(model, rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    return model.eval()(ids, torch.zeros_like(ids), ids > 0)


@pytest.mark.parametrize("network", [Gru, Retain])
def test_padding_changes_nothing_and_order_does(network):
    torch.manual_seed(0)
    model, rows = network(10, 8, 0.1), [[2, 3, 4], [4, 3, 2], [5, 6, 7, 8, 9], [7]]
    together = log_odds(model, rows)
    torch.testing.assert_close(together, torch.cat([log_odds(model, [row]) for row in rows]))
    assert abs(together[0] - together[1]) > 1e-5


def test_the_gru_reads_forward_in_time_and_retain_backward():
    gru, retain, read = Gru(10, 8, 0), Retain(10, 8, 0), []
    for layer in (gru.gru, retain.alpha_gru):
        layer.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][0]))
    for model in (gru, retain):
        log_odds(model, [[2, 3, 4]])
    torch.testing.assert_close(read, [gru.tokens.weight[[4, 3, 2]], retain.tokens.weight[[2, 3, 4]]])


def test_weights_that_are_views_of_one_buffer_can_be_saved(tmp_path):
    model, loaded = Gru(10, 8, 0), Gru(10, 8, 0)
    torch.nn.utils.vector_to_parameters(torch.nn.utils.parameters_to_vector(model.parameters()), model.parameters())
    save_model(model, tmp_path / "weights.safetensors")
    load_model(loaded, tmp_path / "weights.safetensors")
    torch.testing.assert_close(log_odds(loaded, [[2, 3]]), log_odds(model, [[2, 3]]))
