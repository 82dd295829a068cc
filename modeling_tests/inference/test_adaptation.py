import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

from transformers_gloc.data import DataSettings, prepare
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.external_validation import calibrate_copy
from transformers_gloc.inference import adaptation, calibration
from transformers_gloc.inference.adaptation import adapt, embed_descriptions
from transformers_gloc.inference.batching import answer_labels
from transformers_gloc.inference.loading import load_pipeline


@pytest.fixture(scope="module")
def other_hospital(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere") / "hospital"
    simulate(folder, 150, seed=1)
    return folder


def recoded(hospital, folder, change):
    """The hospital, prepared, with `change` applied to the table of its lab concepts."""
    source = shutil.copytree(hospital, folder / "source")
    concepts = pd.read_csv(source / "concept.csv", dtype=str, keep_default_na=False)
    is_lab = concepts["vocabulary_id"] == "LOINC"
    concepts[is_lab] = change(concepts[is_lab])
    concepts.to_csv(source / "concept.csv", index=False)
    return prepare(source, folder / "data")


def direct(run, dataset):
    ask = load_pipeline(run.out)
    coverage = adapt(ask, dataset)
    return coverage, answer_labels(ask, dataset, "mortality", "held_out", ("direct",))[1]["direct"]


@pytest.mark.parametrize("codes", [lambda old: "local-" + old, lambda old: np.roll(old, 1)], ids=["new", "swapped"])
def test_renumbered_codes_are_matched_by_description(tiny_run, other_hospital, tmp_path, codes):
    same, expected = direct(tiny_run, recoded(other_hospital, tmp_path / "same", lambda labs: labs))
    dataset = recoded(
        other_hospital, tmp_path / "new", lambda labs: labs.assign(concept_code=codes(labs["concept_code"]))
    )
    coverage, answers = direct(tiny_run, dataset)
    assert coverage.matched > same.matched + 0.5
    assert coverage.understood == pytest.approx(same.understood, abs=0.02)
    assert answers == pytest.approx(expected, abs=1e-4)


def test_a_source_that_the_model_cannot_read_is_refused(tiny_run, other_hospital, tmp_path):
    def foreign(labs):
        return labs.assign(concept_code="x" + labs["concept_code"], concept_name="Test " + labs["concept_code"])

    with pytest.raises(InputError, match=r"understands \d+% of the events"):
        direct(tiny_run, recoded(other_hospital, tmp_path, foreign))


def test_a_known_code_with_its_unit_appended_is_that_code_and_is_saved_unless_rare(
    tiny_run, other_hospital, tmp_path, monkeypatch
):
    def with_unit(labs):
        labs = labs.copy()
        labs.loc[labs["concept_code"] == "2524-7", ["concept_code", "concept_name"]] = ["2524-7//mmol/L", "Unnamed"]
        return labs

    ask = load_pipeline(tiny_run.out)
    adapt(ask, dataset := recoded(other_hospital, tmp_path, with_unit))
    for min_patients, aliases in ((5, {"LOINC/2524-7//mmol/L": "LOINC/2524-7"}), (1000, {})):
        monkeypatch.setattr(adaptation, "MIN_PATIENTS", min_patients)
        adaptation.forget_rare_aliases(ask.processor.vocabulary, dataset)
        assert ask.processor.vocabulary.aliases == aliases


def test_a_known_description_embeds_to_its_stored_row(tiny_run):
    ask = load_pipeline(tiny_run.out)
    rows = embed_descriptions(ask, ask.processor.vocabulary.typed_descriptions())
    torch.testing.assert_close(rows, ask.model.model.ehr_encoder.descriptions, atol=1e-4, rtol=0)


def test_a_calibrated_copy_keeps_new_codes_and_is_calibrated_there_only(
    tiny_run, other_hospital, tmp_path, monkeypatch
):
    def one_new_test(labs):
        labs = labs.copy()
        labs.loc[labs["concept_code"] == "2524-7", ["concept_code", "concept_name"]] = ["local", "Panel seven"]
        return labs

    dataset, ask = recoded(other_hospital, tmp_path, one_new_test), load_pipeline(tiny_run.out)
    _, whole = next(tiny_run.dataset.records())
    known = [row for row in whole.to_pylist() if row["code"] in {c.code for c in ask.processor.vocabulary.concepts}]
    before = ask.forward([ask.preprocess({"record": known}, task="mortality")])[0]
    size = len(ask.processor.vocabulary)
    assert adapt(ask, dataset).embedded > 0 and len(ask.processor.vocabulary) > size
    monkeypatch.setattr(calibration, "MIN_CASES_A_CLASS", 2)
    calibrate_copy(ask, dataset, tmp_path / "copy")

    copy = load_pipeline(tmp_path / "copy")
    assert "long_stay" not in adapt(copy, dataset).uncalibrated
    record = [{"time": "2024-01-01", "code": "LOINC/local", "numeric_value": 9}]
    assert copy.processor.cut(record).events.concept.tolist() == [
        copy.processor.vocabulary.findings.index("Panel seven")
    ]
    assert "long_stay" in adapt(copy, tiny_run.dataset).uncalibrated
    after = copy.forward([copy.preprocess({"record": known}, task="mortality")])[0]
    assert after.chain == before.chain and after.log_odds == pytest.approx(before.log_odds, abs=1e-4)


def test_numbers_in_an_unknown_unit_are_not_understood_unless_the_copy_is_calibrated_without_them(
    tiny_run, other_hospital, tmp_path, monkeypatch
):
    def with_units(name, **units):
        source = shutil.copytree(other_hospital, tmp_path / name)
        concepts = pd.read_csv(source / "concept.csv", dtype=str, keep_default_na=False)
        concepts.replace({"concept_code": units, "concept_name": units}).to_csv(source / "concept.csv", index=False)
        return prepare(source, tmp_path / f"{name}-data")

    ask = load_pipeline(tiny_run.out)
    respelled = adapt(load_pipeline(tiny_run.out), with_units("respelled", **{"mm[Hg]": "mmHg", "/min": "bpm"}))
    converted = adapt(ask, dataset := with_units("converted", Cel="%"))
    assert respelled.unread == 0 and "Body temperature in %" in converted.summary()
    assert converted.understood == pytest.approx(respelled.understood - converted.unread) and converted.unread > 0.05
    monkeypatch.setattr(calibration, "MIN_CASES_A_CLASS", 2)
    assert calibration.calibrate_task(ask, dataset, "long_stay", ("direct",)).usually_missed == ["LOINC/8310-5"]


def test_a_copy_is_calibrated_for_the_hour_of_its_labels(tiny_run, other_hospital, tmp_path, monkeypatch):
    ask = load_pipeline(tiny_run.out)
    ask.processor.tasks = {"own": replace(ask.processor.tasks["long_stay"], hours=48, hours_range=[36, 60])}
    plain = prepare(other_hospital, tmp_path / "plain")
    plain.labels("long_stay").to_pandas().to_csv(tmp_path / "labels.csv", index=False)
    adapt(ask, dataset := prepare(plain.path, tmp_path / "data", DataSettings(labels={"own": tmp_path / "labels.csv"})))
    monkeypatch.setattr(calibration, "MIN_CASES_A_CLASS", 2)
    calibrate_copy(ask, dataset, tmp_path / "copy")
    task = load_pipeline(tmp_path / "copy").processor.tasks["own"]
    assert (task.is_calibrated, task.anchor, task.hours, task.hours_range) == (True, "admission", 24, [18, 30])
    assert (tmp_path / "copy" / "description_backbone" / "model.safetensors").is_file()


def test_two_sources_without_stays_are_not_one_site_for_having_the_same_ids(tmp_path):
    def site(name, weights):
        rows = {"subject_id": range(len(weights)), "time": "2024-01-01 08:00", "code": "KG", "numeric_value": weights}
        pd.DataFrame(rows).to_csv(tmp_path / f"{name}.csv", index=False)
        return adaptation.site_of(prepare(tmp_path / f"{name}.csv", tmp_path / name))

    assert site("first", range(50, 80)) == site("later", range(50, 90)) != site("other", range(60, 90))


def test_platt_recovers_a_known_map_and_never_reverses_the_order():
    random = np.random.default_rng(0)
    log_odds = random.normal(0, 2, 20_000)
    labels = random.random(20_000) < expit(0.6 * log_odds - 1.5)
    assert calibration.fit_platt(log_odds, labels) == pytest.approx([0.6, -1.5], abs=0.05)
    assert calibration.fit_platt(-log_odds, labels)[0] > 0
