import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from modeling_tests.checkpoints import edit_json, hbert, saved
from modeling_tests.command import gloc
from modeling_tests.data.sources import event, write_csv
from modeling_tests.evaluation.browser import Page
from transformers_gloc.data import DataSettings, prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.evaluation.metrics import subgroups
from transformers_gloc.hub.card import TESTED_WITH
from transformers_gloc.inference import calibration
from transformers_gloc.training.recipe import load_recipe


def card_of(model, folder):
    gloc("publish", model, "--card", folder / "card.md")
    return ModelCard.load(folder / "card.md")


def test_a_card_names_the_versions_that_the_tests_run_on(tmp_path):
    pinned = (Path(__file__).parents[2] / "constraints.txt").read_text().split()
    gloc("publish", saved(tmp_path / "model", hbert()), "--card", tmp_path / "card.md")
    for name, version in TESTED_WITH.items():
        assert f"{name}=={version}" in pinned and f"{name} {version}" in (tmp_path / "card.md").read_text()


def test_a_card_gives_the_runs_own_figures_and_valid_metadata(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr(subgroups, "SMALLEST_CELL", 1)
    card = card_of(tiny_run.out / "model", tmp_path)
    rows = json.loads((tiny_run.out / "metrics.json").read_text())
    ours = {(row["task"], row["metric"]): row for row in rows if row["system"] == "direct"}
    assert card.data.eval_results and card.data.library_name == "transformers"
    for result in card.data.eval_results:
        row = ours[result.task_name, result.metric_type]
        assert result.metric_value == round(row["value"], 3)
        assert "{value:.3f} ({low:.3f}–{high:.3f})".format(**row) in card.text
    assert card.data.license == "other" and re.fullmatch("[a-z0-9.-]+", card.data.license_name)
    for words in ("No real patient", "Sex: F", "Calibration error", "Model-labelled", "arXiv:2610.01076"):
        assert words in card.text
    assert str(tiny_run.out) not in str(card)


def test_without_its_run_or_in_another_a_model_has_no_results(run_copy, tmp_path):
    alone = card_of(shutil.copytree(run_copy / "model", tmp_path / "model"), tmp_path)
    edit_json(run_copy / "model" / "config.json", site_fingerprint="another hospital")
    for card in (alone, card_of(run_copy, tmp_path)):
        assert not card.data.eval_results and "AUROC" not in card.text and "None are given" in card.text


def test_teachers_and_templates_are_disclosed_and_the_users_text_stays_text(run_copy, tmp_path):
    model = run_copy / "model"
    for epochs in (0, 1):
        settings = [f"distillation.epochs={epochs}", "distillation.lightgbm_share=0.25"]
        recipe = load_recipe(run_copy / "recipe.yaml", settings).model_dump(mode="json")
        (run_copy / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        assert ("a share of 25.0%" in card_of(model, tmp_path).text) == bool(epochs)
    text = "<img src=x> | *bold* _too_ [link](page) {{ 1 + 1 }} &amp;"
    tasks = {"mortality": json.loads((model / "processor_config.json").read_text())["tasks"]["mortality"]}
    tasks["mortality"]["question"] = f"{text}\n# title"
    edit_json(
        model / "processor_config.json",
        tasks=tasks,
        templates=["Will {test} be {direction} in {horizon}?"],
        forecasts=None,
    )
    edit_json(model / "config.json", forecast_shape=None)
    edit_json(model / "config.json", data_origins=[{"title": text, "terms": "open", "credit": text}])
    card = card_of(run_copy, tmp_path)
    page = Page(MarkdownIt("js-default", {"html": True}).render(card.text))
    assert page.text.count(text) == 4 and [page.count(tag) for tag in ("img", "a", "em", "h1")] == [0, 0, 0, 1]
    assert "Will {test} be {direction} in {horizon}?" in page.text


def test_a_calibrated_copy_has_the_stricter_terms_and_names_both_sources(tiny_run, tmp_path, monkeypatch):
    simulate(tmp_path / "hospital", 100, seed=2)
    prepare(tmp_path / "hospital", tmp_path / "data", DataSettings(terms="credentialed", credit="A second hospital."))
    monkeypatch.setattr(calibration, "MIN_CASES_A_CLASS", 1)
    gloc("calibrate", tiny_run.out, tmp_path / "data", "--out", copy := tmp_path / "copy")
    for name in ("config.json", "processor_config.json"):
        assert json.loads((copy / name).read_text())["data_terms"] == "credentialed"
    assert re.search(r"\| simulated \|.*\n.*\| credentialed \|.*A second hospital", card_of(copy, tmp_path).text)


@pytest.mark.parametrize("folder", ["", "models/hb"])
def test_an_hbert_card_has_the_means_and_no_single_class(tmp_path, folder):
    saved(tmp_path / "models" / "hb", hbert())
    (tmp_path / "settings.yaml").write_text("{systems: [hb], results: {rare_share: 0.01}}")
    row = {"system": "hb", "task": "macro", "metric": "auroc", "value": 0.75, "low": 0.5, "high": 1.0}
    (tmp_path / "metrics.json").write_text(json.dumps([row, row | {"task": "NEO001"}]))
    card = card_of(tmp_path / folder, tmp_path)
    assert "| HB | 0.750 (0.500–1.000) |" in card.text and "NEO001" not in str(card)
    assert [result.metric_value for result in card.data.eval_results] == [0.75]


def test_a_card_never_replaces_another_file(tmp_path):
    (mine := tmp_path / "README.md").write_text("mine")
    assert "no card" in gloc("publish", saved(tmp_path / "model", hbert()), "--card", mine, fails=True)
    assert mine.read_text() == "mine"


def test_a_phenotyping_run_carries_its_terms_and_no_rare_code(tmp_path):
    rows = [event(patient, "2020-01-01 10:00", f"ICD10CM/I1{patient % 2}") for patient in range(60)]
    rows += [event(patient, "2020-01-01 10:00", "ICD10CM/I27.841") for patient in range(4)]
    settings = ["data.terms=credentialed", "model.hidden_size=8", "pretraining.epochs=0", "finetuning.epochs=0"]
    source = write_csv(tmp_path / "events.csv", rows)
    gloc("phenotype", source, "--out", tmp_path / "run", *(f"--set={setting}" for setting in settings))
    assert "I27.841" not in (tmp_path / "run/models/hb/processor_config.json").read_text()
    assert "Terms: credentialed" in gloc("publish", tmp_path / "run", "--physionet", tmp_path / "bundle")
    assert "| Look-up |" in (tmp_path / "bundle" / "README.md").read_text()
