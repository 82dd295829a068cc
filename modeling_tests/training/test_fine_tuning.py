"""The parent is the tiny run, and the new hospital is simulated with other patients, codes, units and tasks."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import transformers_gloc as gloc
from modeling_tests.command import gloc as command
from transformers_gloc.data.simulator import simulate
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.workspace import Workspace

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format_1"
SODIUM, LACTATE, NEW_TEST, LOCAL_CODE = "LOINC/2951-2", "LOINC/2524-7", "LAB//marker", "LAB//lactate"
QUICK = {"evaluation": {"evidence_cases": 0, "chain_cases": 4}, "baselines": {"systems": ["lightgbm_summaries"]}}


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """Sodium has another unit, lactate another code, and one test is new. So is the task `flagged`."""
    folder = tmp_path_factory.mktemp("hospital")
    simulate(folder / "omop", 100, seed=7)
    dataset = gloc.prepare(folder / "omop", folder / "data")
    events = pd.read_parquet(dataset.event_files).merge(dataset.codes().to_pandas()[["code", "description"]])
    events = events[["subject_id", "time", "code", "description", "numeric_value", "unit"]]
    is_sodium = events["code"] == SODIUM
    marker = events[is_sodium].assign(code=NEW_TEST, description="Serum marker", unit="U/L")
    events.loc[is_sodium, "numeric_value"] *= 1000
    events.loc[is_sodium, "unit"] = "umol/L"
    pd.concat([events.replace({LACTATE: LOCAL_CODE}), marker]).to_parquet(folder / "events.parquet")
    labels = dataset.labels("long_stay").to_pandas()
    labels.assign(boolean_value=labels["subject_id"] % 2 == 0).to_parquet(folder / "flagged.parquet")
    files = {"long_stay": dataset.path / "labels" / "long_stay.parquet", "flagged": folder / "flagged.parquet"}
    settings = {"labels": files, "questions": {"long_stay": dataset.tasks["long_stay"].question}}
    return gloc.prepare(folder / "events.parquet", folder / "prepared", terms="open", **settings)


@pytest.fixture(scope="module")
def child(tiny_run, hospital, tiny_recipe, tmp_path_factory):
    """Its recipe asks for other sizes than the parent has."""
    sizes = {"encoder": {"hidden_size": 24}, "backbone": {"hidden_size": 48}, "forecasting": {"hidden_size": 12}}
    out = tmp_path_factory.mktemp("child")
    return gloc.train(hospital, out, tiny_recipe, from_model=gloc.Run(tiny_run.out), settings=QUICK | sizes)


def workspace_of(folder):
    return Workspace(load_recipe(folder / "recipe.yaml"), folder)


def test_known_concepts_keep_their_ids_and_scales_and_only_what_cannot_be_read_is_added(tiny_run, child):
    old, new = tiny_run.vocabulary, child.pipeline().processor.vocabulary
    assert new.concepts[: len(old.concepts)] == old.concepts
    np.testing.assert_array_equal(new.quantiles[: old.num_concepts], old.quantiles)
    added = {concept.code for concept in new.concepts[len(old.concepts) :]}
    assert NEW_TEST in added and not added & {SODIUM, LACTATE, LOCAL_CODE}
    assert np.isfinite(new.edges[new.concept_id(NEW_TEST, "U/L", "", 140)]).all()
    assert new.read_as(LOCAL_CODE) == LACTATE and new.conversion(SODIUM, "umol/L").scale == pytest.approx(1e-3)


def test_the_model_answers_the_new_task_and_names_both_sources_with_the_stricter_terms(child, tmp_path):
    ask, (_, record) = child.pipeline(), next(child.dataset.records())
    assert set(ask.processor.tasks) == {"long_stay", "flagged"} and 0 < ask(record, task="flagged")["probability"] < 1
    assert [origin["terms"] for origin in ask.model.config.data_origins] == ["open", "simulated"]
    taught = child.metrics.query("system == 'teacher: parent model' and metric == 'teaching_weight'")
    assert taught["task"].tolist() == ["long_stay"] and taught["value"].item() > 0.2
    command("publish", child.folder, "--card", tmp_path / "card.md")
    assert "a simulated hospital, through the model that it was fine-tuned from" in (tmp_path / "card.md").read_text()
    command("evaluate", child.folder, child.dataset.path, "--out", tmp_path / "again", "--direct-only")
    own, again = (pd.read_parquet(f / "predictions/direct/flagged.parquet") for f in (child.folder, tmp_path / "again"))
    pd.testing.assert_frame_equal(own, again, atol=1e-4)


def test_as_a_teacher_the_parent_gives_what_it_gives_on_its_own(tiny_run, child):
    workspace, ask = workspace_of(child.folder), load_pipeline(tiny_run.out)
    cases = workspace.store.labelled("train", "long_stay")[:6]
    records = {subject: record.to_pandas() for subject, record in child.dataset.records(c.subject_id for c in cases)}
    ask.processor.vocabulary.aliases = workspace.vocabulary.aliases
    ask.processor.vocabulary.conversions = workspace.vocabulary.conversions
    [task] = workspace.parent.tasks_among(workspace.dataset).values()
    taught = workspace.parent.log_odds(task, workspace.vocabulary, pad_positions(list(map(workspace.positions, cases))))
    for case, log_odds in zip(cases, taught, strict=True):
        answer = ask(records[case.subject_id], task="long_stay", prediction_time=case.prediction_time, explain=False)
        assert log_odds.sigmoid().item() == pytest.approx(answer["probability"], abs=1e-3)


@pytest.mark.parametrize("is_format_1", [False, True])
def test_with_no_step_of_training_the_model_is_its_parent(tiny_run, hospital, tiny_recipe, tmp_path, is_format_1):
    parent = FORMAT_1 / "gloc_ehr" if is_format_1 else tiny_run.out
    loops = ["warmup", "global_alignment", "local_alignment", "direct", "sft", "grpo"]
    settings = {loop: {"epochs": 0} for loop in loops} | {"forecasting": {"learning_rate": 1e-12}}
    settings["direct"]["soft_targets"] = 0
    settings["distillation"] = {"learning_rate": 1e-12} | ({"common_concepts": 0} if is_format_1 else {})
    run = gloc.train(hospital, tmp_path, tiny_recipe, from_model=parent, settings=settings, until="calibration")
    old, new = load_pipeline(parent), run.pipeline()
    assert len(new.processor.vocabulary) > len(old.processor.vocabulary)
    record = next(gloc.PreparedDataset(FORMAT_1 / "data" if is_format_1 else tiny_run.out / "data").records())[1]
    known = [concept.code for concept in old.processor.vocabulary.concepts]
    record = record.to_pandas().loc[lambda rows: rows["code"].isin(known)]
    question = [old.processor.tasks["long_stay"].question]
    torch.testing.assert_close(*(ask.model(**ask.processor(question, [record])).logits for ask in (old, new)))
    assert new.processor.vocabulary.min_patients == (None if is_format_1 else 5)
    if not is_format_1:
        forecast = {"event": SODIUM, "below": 135, "within": "24h", "explain": False}
        time = record.query("code == @SODIUM")["time"].iloc[0]
        before, after = (ask(record, prediction_time=time, **forecast)["probability"] for ask in (old, new))
        assert after == pytest.approx(before, abs=1e-4)


def test_patients_who_trained_the_parent_are_not_held_out(tiny_run, tiny_hospital, tiny_recipe, tmp_path):
    def start(parent, out):
        flags = ["--recipe", tiny_recipe, "--set", "data.seed=1", "--until", "vocabulary", "--out", tmp_path / out]
        return command("run", tiny_hospital, "--from", parent, *flags, fails=out == "refused")

    def held_out(dataset):
        return set(dataset.splits().to_pandas().query("split == 'held_out'")["subject_id"])

    start(tiny_run.out, "run")
    unseen = held_out(tiny_run.dataset) & held_out(gloc.prepare(tiny_hospital, tmp_path / "reseeded", seed=1))
    assert held_out(gloc.Run(tmp_path / "run").dataset) == unseen
    assert {case.subject_id for case in workspace_of(tmp_path / "run").store.labelled("held_out")} <= unseen
    stamp = (tmp_path / "run/stages/vocabulary/stage.json").read_text()
    start(tiny_run.out, "run")
    assert (tmp_path / "run/stages/vocabulary/stage.json").read_text() == stamp
    assert not workspace_of(tmp_path / "run").parent_can_teach
    assert "with other splits" in start(shutil.copytree(tiny_run.out / "model", tmp_path / "alone"), "refused")


def test_a_parent_that_is_no_model_or_would_be_replaced_is_refused(run_copy, hospital, tmp_path):
    for parent, out, problem in [
        (run_copy / "model", run_copy, "would replace the model"),
        (run_copy / "data", tmp_path / "new", "holds no model"),
        (FORMAT_1 / "hbert", tmp_path / "new", "no GLoC-EHR checkpoint"),
    ]:
        with pytest.raises(gloc.InputError, match=problem):
            gloc.train(hospital, out, from_model=parent)
    with pytest.raises(gloc.InputError, match="this recipe would drop"):
        gloc.train(hospital, tmp_path / "new", "paper", from_model=run_copy)
    assert not (tmp_path / "new").exists()
