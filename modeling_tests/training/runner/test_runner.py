import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from modeling_tests.command import gloc
from transformers_gloc.errors import InputError
from transformers_gloc.hub.checkpoint import find_checkpoint
from transformers_gloc.training import plan as plan_module
from transformers_gloc.training.plan import plan
from transformers_gloc.training.recipe import RUN_MARKER, SHIPPED, load_recipe, recipe_of_run
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.runner.scheduler import claimed
from transformers_gloc.training.settings import Recipe
from transformers_gloc.training.trainers import loop

SCRIPTS = Path(__file__).parents[3] / "training_scripts"
RESULTS = ("metrics.json", "report.html", "recipe.yaml")


def stamps(out):
    return {file.parent.name: json.loads(file.read_text()).get("id") for file in out.glob("stages/*/stage.json")}


def redone(before, out):
    return {stage for stage, stamp in stamps(out).items() if stamp != before.get(stage)}


def finished(out):
    """The bytes of the model, its results and its recipe."""
    files = [*out.glob("model/**/*.*"), *out.glob("predictions/*/*"), *map(out.joinpath, RESULTS)]
    return {file.relative_to(out): file.read_bytes() for file in files}


def test_equal_bytes_redo_nothing(run_copy, tiny_hospital, tiny_recipe, tmp_path):
    before, results = stamps(run_copy), finished(run_copy)
    downloaded_again = shutil.copytree(tiny_hospital, tmp_path / tiny_hospital.name, copy_function=shutil.copy)
    run_recipe(downloaded_again, run_copy, load_recipe(tiny_recipe))
    assert redone(before, run_copy) == set() and finished(run_copy) == results


def test_a_model_and_its_results_stay_until_their_successors_exist(run_copy, tiny_recipe, monkeypatch):
    before, results = stamps(run_copy), finished(run_copy)
    recipe = load_recipe(tiny_recipe, ["grpo.beta=0.1", "evaluation.evidence_cases=0"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(plan_module, "evaluate_run", lambda *_: 1 / 0)
        run_recipe(None, run_copy, recipe)
    assert redone(before, run_copy) >= {"grpo", "calibration"} and finished(run_copy) == results
    assert load_recipe(recipe_of_run(run_copy)) == recipe

    run_recipe(None, run_copy, recipe, until="calibration")
    assert finished(run_copy / "stages" / "previous") == results and not (run_copy / "metrics.json").exists()
    assert load_recipe(run_copy / "recipe.yaml") == recipe and find_checkpoint(run_copy).run is None

    run_recipe(None, run_copy, recipe)
    assert redone(before, run_copy) == {"grpo", "calibration", "evaluation"}
    assert finished(run_copy).keys() == results.keys() and not (run_copy / "stages" / "previous").exists()
    assert find_checkpoint(run_copy).run.settings["grpo"]["beta"] == 0.1


def test_changed_data_makes_every_stage_stale_and_the_card_still_describes_the_model(
    run_copy, tiny_hospital, tiny_recipe
):
    before, results = stamps(run_copy), finished(run_copy)
    recipe = load_recipe(tiny_recipe, ["data.seed=1"])
    with pytest.raises(InputError, match="Give the source again"):
        run_recipe(run_copy / "data", run_copy, recipe)
    run_recipe(tiny_hospital, run_copy, recipe, until="vocabulary")
    assert redone(before, run_copy) == {"data", "vocabulary"} and finished(run_copy) == results
    run = find_checkpoint(run_copy).run
    assert run.settings["data"]["seed"] == 0 and run.dataset is None


def test_a_run_started_again_keeps_its_recipe_and_a_new_one_gets_cpu_even_on_a_gpu(
    run_copy, tiny_hospital, tmp_path, monkeypatch
):
    before = stamps(run_copy)
    gloc("run", tiny_hospital, "--out", run_copy, "--set", "backbone.num_heads=5", fails=True)
    gloc("run", tiny_hospital, "--out", run_copy)
    assert redone(before, run_copy) == set()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert recipe_of_run(tmp_path / "new") == "cpu"


def test_label_leakage_stops_a_run_before_any_training(tmp_path):
    rows = ["subject_id,time,code"]
    for patient in range(200):
        rows += [f"{patient},2020-01-01 08:00,HOSPITAL_ADMISSION", f"{patient},2020-01-05 08:00,HOSPITAL_DISCHARGE"]
        rows += [f"{patient},2020-01-05 08:00,MEDS_DEATH", f"{patient},2020-01-01 09:00,MORGUE"] * (patient % 2)
    (tmp_path / "events.csv").write_text("\n".join(rows))
    for _ in range(2):  # The second time, the data is up to date.
        with pytest.raises(InputError, match="MORGUE"):
            run_recipe(tmp_path / "events.csv", tmp_path / "run", Recipe())
    assert list(stamps(tmp_path / "run")) == ["data"]


def test_every_setting_belongs_to_a_stage_and_every_stage_has_a_script():
    stages = plan(Recipe())
    of_the_runner = {"auto", "comparators", "data", "folds", "parent"}
    assert {section for stage in stages.values() for section in stage.sections} | of_the_runner == set(
        Recipe.model_fields
    )
    assert set(stages) <= {script.stem for script in SCRIPTS.glob("*.py")}


@pytest.mark.parametrize(("stage", "kill_at"), [("direct", 3), ("sft", 6), ("grpo", 2)])
def test_a_killed_stage_resumes_and_ends_as_if_it_had_not_been(run_copy, tiny_recipe, monkeypatch, stage, kill_at):
    whole, steps = load_file(run_copy / "stages" / stage / "model.safetensors"), []

    def count(*_, **__):
        steps.append(1)
        if len(steps) == kill_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop.ProgressBar, "on_step_end", count)
    (run_copy / "stages" / stage / "stage.json").unlink()
    with pytest.raises(KeyboardInterrupt):
        run_recipe(None, run_copy, load_recipe(tiny_recipe), until=stage)
    last = max((run_copy / "stages" / f"{stage}.partial").glob("*/checkpoint-*"))
    last.with_name("checkpoint-99").mkdir()  # One that was cut short while it was written.
    run_recipe(None, run_copy, load_recipe(tiny_recipe), until=stage)
    assert len(steps) == kill_at + 1
    if stage != "grpo":  # TRL samples anew after resuming.
        torch.testing.assert_close(load_file(run_copy / "stages" / stage / "model.safetensors"), whole)


@pytest.mark.parametrize("override", ["backbone.num_heads=5", "data.format=ehrshot", "backbone.trainer={typo: 1}"])
def test_a_wrong_setting_loses_nothing(run_copy, tiny_hospital, tiny_recipe, override):
    before = stamps(run_copy)
    with pytest.raises(InputError):
        run_recipe(tiny_hospital, run_copy, load_recipe(tiny_recipe, [override]))
    run_recipe(tiny_hospital, run_copy, load_recipe(tiny_recipe))
    assert redone(before, run_copy) == set() and (run_copy / "model" / "config.json").exists()


def test_trl_reports_nothing(run_copy, tiny_recipe, monkeypatch):
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda *args, **kwargs: sent.append(args))
    before = stamps(run_copy)
    run_recipe(None, run_copy, load_recipe(tiny_recipe, ["sft.max_steps=2"]), until="grpo")
    assert redone(before, run_copy) == {"sft", "grpo"} and sent == []


def test_a_folder_that_is_not_ours_or_is_in_use_is_refused(tmp_path, run_copy, tiny_hospital):
    (tmp_path / "theirs" / "model").mkdir(parents=True)
    with pytest.raises(InputError, match="did not write"):
        run_recipe(tiny_hospital, tmp_path / "theirs", Recipe())
    assert [path.name for path in (tmp_path / "theirs").iterdir()] == ["model"]
    with claimed(run_copy, RUN_MARKER), pytest.raises(InputError, match="Another process"):
        run_recipe(tiny_hospital, run_copy, Recipe())


def test_a_script_runs_its_stage_with_flags_that_later_scripts_keep(run_copy, tiny_recipe, monkeypatch):
    def script(name, *flags):
        before = stamps(run_copy)
        monkeypatch.setattr(sys, "argv", [name, "--config", str(tiny_recipe), "--output_dir", str(run_copy), *flags])
        runpy.run_path(str(SCRIPTS / f"{name}.py"), run_name="__main__")
        return redone(before, run_copy)

    assert script("direct", "--learning_rate", "1e-5") == {"direct"}
    assert script("rationales") == {"rationales"}
    with pytest.raises(SystemExit):
        script("direct", "--learning_rat", "1")


@pytest.mark.parametrize("name", ["demo", "cpu", "smollm2", "qwen3", "paper"])
def test_the_shipped_recipes_are_valid(name):
    assert load_recipe(name) == load_recipe(SHIPPED / f"{name}.yaml") != Recipe()
    assert not load_recipe(name).questions.never_about


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("extends: cpu", ["grpo.betta=1"], "grpo.betta: there is no such key"),
        ("sft: {epochs: -1}", [], "sft.epochs"),
        ("extends: gpu", [], "no recipe 'gpu'"),
        ("extends: mine.yaml", [], "extends itself"),
        ("a: [", [], "not valid YAML"),
        ("- a", [], "mapping"),
        ("", ["seed"], "key=value"),
    ],
)
def test_a_bad_recipe_names_its_fault(tmp_path, text, overrides, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "mine.yaml", overrides)
