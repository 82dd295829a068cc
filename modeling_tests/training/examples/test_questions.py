from datetime import timedelta

import pytest

from transformers_gloc.errors import InputError
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models.ehr_questions import fit_template
from transformers_gloc.training.recipe import load_recipe


def test_no_question_is_about_a_held_out_patient_or_a_barred_test(tiny_run):
    store = tiny_run.store
    tests = {case.test for case in store.questions("train") + store.questions("tuning")}
    assert len(tests) > 5 and not store.questions("held_out")
    assert {"Serum sodium", "Platelet count"} <= tiny_run.vocabulary.tests.keys() - tests


def test_each_label_is_what_the_source_shows_after_the_moment(tiny_run):
    records, cases = dict(tiny_run.dataset.records()), tiny_run.store.questions("train")
    names = {row["code"]: row["description"] for row in tiny_run.dataset.codes().to_pylist()}
    for case in cases:
        _, _, direction, hours = fit_template(case.question, tiny_run.processor.templates)
        seen = [
            row["numeric_value"] < row["range_low"] if direction == "low" else row["numeric_value"] > row["range_high"]
            for row in records[case.subject_id].to_pylist()
            if names[row["code"]] == case.test
            and case.prediction_time < row["time"] <= case.prediction_time + timedelta(hours=hours)
        ]
        assert seen and case.label == any(seen)
    assert {case.label for case in cases} == {True, False}


def test_training_and_the_pipeline_see_the_same_input(tiny_run):
    ask, records = load_pipeline(tiny_run.folder("grpo")), dict(tiny_run.dataset.records())
    for case in tiny_run.store.questions("train")[:40]:
        query = ask.preprocess(
            {"record": records[case.subject_id], "question": case.question, "prediction_time": case.prediction_time}
        )
        trained = tiny_run.positions(case)
        assert query.prompt == tiny_run.prompt(case)
        assert (query.positions.asked, query.positions.direction) == (trained.asked, trained.direction)
        assert (query.positions.inputs["ehr_values"] == trained.inputs["ehr_values"]).all()


def test_a_template_needs_each_slot():
    with pytest.raises(InputError, match="once each"):
        load_recipe("cpu", ["questions.templates=['Will {test} be {direction}?']"])
