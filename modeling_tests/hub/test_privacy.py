"""One patient's text and rare numbers are planted in a source, and every byte of the release is searched for them."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from modeling_tests import tiny
from modeling_tests.checkpoints import edit_json, saved
from modeling_tests.command import gloc
from transformers_gloc.data import PreparedDataset, prepare
from transformers_gloc.data.names import storable_names
from transformers_gloc.hub.export import files_of
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models import GlocEhrProcessor
from transformers_gloc.models.ehr_vocabulary import NUM_QUANTILES, VOCABULARY_FILE, Concept, EhrVocabulary
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.tokenizer import train_tokenizer

CALL = "Call Zyxwvut on 555-0142"
WORDS = ["Zyxwvut", "555-0142", "Qwzxkj"]
RECORD_NUMBERS = np.random.default_rng(0).integers(4_810_000, 4_820_000, 14).tolist()
#: One patient's outlier, reference range, and length of stay in hours.
OUTLIER, OWN_RANGE, OWN_HOURS = 7351.625, 61.4375, 1777.25


def events():
    random, rows = np.random.default_rng(0), []
    for patient in range(70):
        start = datetime(2024, 1, 1, 8) + timedelta(days=4 * patient)
        hours = OWN_HOURS if patient == 0 else int(random.choice([60, 200]))
        own = [
            (None, "MRN", {"numeric_value": RECORD_NUMBERS[patient]}) if patient < 14 else (1, "WARD", {}),
            (-24 * 365 * (30 + patient), "MEDS_BIRTH", {}),
            (0, "HOSPITAL_ADMISSION", {}),
            (1, "NURSE_CALL", {"description": "Family updated" if patient else CALL}),
            (2, "CULTURE", {"text_value": "negative" if patient else "Mr Qwzxkj is isolated"}),
            *((h, "LACTATE", {"numeric_value": random.integers(1, 9), "unit": "mmol/L"}) for h in (3, 20, 40)),
            (hours, "HOSPITAL_DISCHARGE", {}),
        ]
        if patient == 0:
            often = {"numeric_value": OUTLIER, "unit": "mmol/L", "range_low": 1, "range_high": OWN_RANGE}
            own += [(4 + n / 60, "LACTATE", often) for n in range(400)]
            own += [(5 + n, "Qwzxkj_SYNDROME", {"numeric_value": n, "unit": "Qwzxkj"}) for n in range(9)]
        for hour, code, columns in own:
            time = None if hour is None else start + timedelta(hours=hour)
            rows.append({"subject_id": patient, "time": time, "code": code, **columns})
    return pd.DataFrame(rows)


def leaks(folder, numbers):
    """The planted words and `numbers` that any file holds, as text or as a float of either width."""
    needles = {word: [word.encode(), word.lower().encode()] for word in WORDS}
    for number in numbers:
        needles[number] = [str(number).encode(), np.float64(number).tobytes(), np.float32(number).tobytes()]
    contents = {name: file.read_bytes() for name, file in files_of(folder).items()}
    return {(name, key) for name, data in contents.items() for key in needles if any(n in data for n in needles[key])}


def test_a_release_holds_nothing_of_one_patient(tmp_path, tiny_recipe):
    events().to_csv(tmp_path / "events.csv", index=False)
    recipe = load_recipe(tiny_recipe, ["distillation.epochs=0", "backbone.vocab_size=2000"])
    run = run_recipe(tmp_path / "events.csv", tmp_path / "run", recipe, "calibration")
    assert 0 in run.dataset.labels("long_stay", "train")["subject_id"].to_pylist(), "The patient must be trained on."
    gloc("publish", run.out, "--physionet", tmp_path / "bundle")
    numbers = [*RECORD_NUMBERS, OUTLIER, OWN_RANGE, OWN_HOURS, OWN_HOURS * 1.25]
    assert not leaks(tmp_path / "bundle", numbers) and not leaks(run.out / "model", numbers)
    vocabulary = load_pipeline(tmp_path / "bundle").processor.vocabulary
    assert np.isfinite(vocabulary.edges[vocabulary.concept_id("MRN", "", "", 1)]).all()
    assert {"Family updated", "Culture, negative"} <= set(vocabulary.findings)


def test_the_names_of_a_table_that_was_prepared_in_format_1_are_not_stored(tmp_path):
    events().to_csv(tmp_path / "events.csv", index=False)
    dataset = prepare(tmp_path / "events.csv", tmp_path / "data")
    assert storable_names(dataset)["NURSE_CALL"] == "Family updated"
    del dataset.manifest["names_min_patients"]
    (dataset.path / "metadata" / "gloc.json").write_text(json.dumps(dataset.manifest))
    assert storable_names(PreparedDataset(dataset.path))["NURSE_CALL"] == "Nurse call"


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_checkpoint_of_format_1_is_released_without_one_patients_name_and_numbers(tmp_path, pretrained):
    concepts = [Concept("NURSE_CALL", CALL), Concept("MRN", "MRN"), Concept("MRN", "MRN", scale="cohort", unit="")]
    vocabulary = EhrVocabulary(concepts, min_patients=None)
    vocabulary.quantiles[4] = np.sort(RECORD_NUMBERS)[np.arange(NUM_QUANTILES) * 14 // NUM_QUANTILES]
    vocabulary.edges[4] = np.sort(RECORD_NUMBERS)[[0, 2, 11, 13]]
    vocabulary.frequencies[[2, -5]] = 1, 14 / 300
    texts = [tiny.QUESTION, "Yes", "No"] + ([] if pretrained else vocabulary.typed_descriptions())
    tasks = tiny.processor().tasks
    tasks["mortality"].hours_range = [18, OWN_HOURS]
    processor = GlocEhrProcessor(train_tokenizer(texts * 5, 500), vocabulary, 3, tasks=tasks, open_questions=pretrained)
    old = saved(tmp_path / "model", [tiny.model(processor, description_backbone="a/backbone"), processor])
    edit_json(old / "config.json", format_version=1)
    assert len({key for _, key in leaks(old, [*RECORD_NUMBERS, OWN_HOURS])}) == 17

    gloc("publish", old, "--physionet", tmp_path / "bundle")
    assert not leaks(tmp_path / "bundle", [*RECORD_NUMBERS, OWN_HOURS])
    ask, record = load_pipeline(tmp_path / "bundle"), [tiny.event(1, "NURSE_CALL")]
    assert "142" not in ask.processor.tokenizer.decode(ask.model.model.selector.finding_text[2].clamp(min=0))
    assert ask.processor.vocabulary.findings[2] == "Nurse call"
    if not pretrained:
        before, after = (each(record=record, task="mortality", explain=False) for each in (load_pipeline(old), ask))
        assert after["probability"] == before["probability"]


def test_the_format_1_fixture_is_released_with_its_names_and_averaged_numbers(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format_1" / "gloc_ehr", tmp_path / "old")
    gloc("publish", old, "--physionet", tmp_path / "bundle")
    before, after = (EhrVocabulary.load(folder / VOCABULARY_FILE) for folder in (old, tmp_path / "bundle"))
    ages = before.quantiles[before.age_id, 0]
    assert after.findings == before.findings and not np.isin(ages, after.quantiles).any()
    np.testing.assert_allclose(after.quantiles[after.age_id, 0, 8:-8], ages[8:-8], atol=6)
