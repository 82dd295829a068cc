from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
import torch

from transformers_gloc.data import prepare
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models import RecordError
from transformers_gloc.models.ehr_events import Timeline
from transformers_gloc.models.forecast_questions import ForecastResolver
from transformers_gloc.models.forecast_targets import HORIZONS
from transformers_gloc.models.forecasting import forecast_log_odds
from transformers_gloc.models.question_parsing import Question
from transformers_gloc.training.forecasts.follow_up import Course, Source
from transformers_gloc.training.forecasts.labelling import _inclusion_chances
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages.forecasting import load_forecaster
from transformers_gloc.training.trainers.forecasts import exposure

INF = np.inf


def course(starts, ends, died=None, death=INF, times=(0, 10, 20), followed_until=1000):
    died = np.array(died or [False] * len(starts))
    return Course(*(np.array(each, float) for each in (times, starts, ends)), died, death, followed_until)


def outcome(patient, source, kind, moment):
    return tuple(part.item() for part in patient.outcomes(np.array([moment], float), source)[kind])


def test_the_end_of_recording_is_censoring_and_a_recorded_discharge_is_not():
    stay = course([0], [100])
    assert outcome(stay, Source(False, False), "events", 5) == (15, False, False)
    assert outcome(stay, Source(False, True), "events", 5) == (95, False, True)
    assert outcome(stay, Source(False, True), "discharge", 5) == (95, True, True)
    assert outcome(course([0], [INF]), Source(False, True), "death", 5) == (15, False, False)
    assert outcome(course([0], [100], [True]), Source(False, False), "discharge", 5) == (95, False, True)


def test_a_source_that_follows_patients_shows_later_admissions_and_deaths():
    source, twice = Source(True, True), course([0, 500], [100, 600], death=800)
    assert outcome(twice, source, "admission", 100) == (400, True, False)
    assert outcome(twice, source, "admission", 550) == (450, False, False)
    assert outcome(twice, source, "death", 100) == (700, True, False)
    assert outcome(course([0], [100], death=2000), source, "death", 100) == (900, False, False)
    assert np.isnan(outcome(twice, source, "discharge", 200)[0])


def test_exposure_counts_an_event_once_and_a_censored_interval_in_part():
    observed, came = exposure(torch.tensor([3, INF, INF, 50, 0, 4]), torch.tensor([INF, 4.5, INF, INF, INF, 4.5]), 3)
    assert observed.tolist() == [[1, 1, 0], [1, 1, 0.5], [1, 1, 1], [1, 1, 1], [1, 0, 0], [1, 1, 0.5]]
    assert came.nonzero().tolist() == [[0, 1], [4, 0], [5, 2]]


def test_a_moment_samples_as_many_codes_however_many_there_are():
    chances = _inclusion_chances(np.concatenate([[0, 1000], np.random.default_rng(0).random(30_000)]), 32)
    assert chances[:2].tolist() == [0, 1] and chances.sum() == pytest.approx(32)


def test_the_learned_risks_are_the_true_ones_although_records_end_early(tmp_path, tiny_recipe):
    """A drug comes at a constant rate that doubles with shock. A value is fresh noise. Recording stops at random."""
    random, rows, start = np.random.default_rng(0), [], datetime(2024, 1, 1, 8)
    for subject in range(500):
        is_shocked, hours = subject % 2, int(random.integers(4, 24))
        own = [(0, "HOSPITAL_ADMISSION", None), (0, "SHOCKED" if is_shocked else "WELL", None)]
        own += [(hour, "LAB//NOISE", round(random.uniform(0, 100))) for hour in range(hours + 1)]
        given = np.flatnonzero(random.random(hours) < 0.05 * (1 + is_shocked)) + 1
        own += [(hour, "MEDICATION//PRESSOR", None) for hour in given.tolist()]
        rows += [(subject, start + timedelta(hours=hour), code, value) for hour, code, value in own]
    pd.DataFrame(rows, columns=["subject_id", "time", "code", "numeric_value"]).to_csv(tmp_path / "e.csv", index=False)
    labels = pd.DataFrame({"subject_id": range(500), "prediction_time": start, "label": random.random(500) < 0.5})
    labels.to_csv(tmp_path / "labels.csv", index=False)
    prepare(tmp_path / "e.csv", tmp_path / "data", labels={"coin": tmp_path / "labels.csv"})
    steps = ["forecasting={max_steps: 300, epochs: 20, batch_size: 128, hidden_size: 16, learning_rate: 0.02}"]
    run = run_recipe(tmp_path / "data", tmp_path / "run", load_recipe(tiny_recipe, steps), "forecasting")

    targets, forecaster = load_forecaster(run)
    resolve, records = ForecastResolver(targets, run.vocabulary).resolve, dict(run.dataset.records())

    def mean_risk(question, subjects):
        events = [Timeline.of(records[s], run.vocabulary).at(start + timedelta(hours=3)).events for s in subjects]
        log_odds = forecast_log_odds(
            forecaster, targets, [resolve(question)] * len(events), events, [True] * len(events)
        )
        return float(torch.tensor(log_odds).sigmoid().mean())

    drug = Question("MEDICATION//PRESSOR", hours=12)
    assert mean_risk(drug, range(0, 500, 2)) == pytest.approx(1 - 0.95**12, abs=0.08)
    assert mean_risk(drug, range(1, 500, 2)) == pytest.approx(1 - 0.9**12, abs=0.08)
    assert mean_risk(Question("LAB//NOISE", -1, 10, hours=6), range(500)) == pytest.approx(1 - 0.905**6, abs=0.08)
    assert mean_risk(Question("LAB//NOISE", 1, 80, hours=3), range(500)) == pytest.approx(1 - 0.805**3, abs=0.08)
    with pytest.raises(RecordError, match="to 12 hours ahead"):
        resolve(Question("MEDICATION//PRESSOR", hours=24))


def test_a_run_forecasts_tests_codes_families_and_milestones(tiny_run):
    ask = load_pipeline(tiny_run.out)
    learned = [target for target in ask.processor.forecasts.targets if target.num_horizons]
    assert {"test", "drug", "condition", "discharge", "admission"} <= {target.kind for target in learned}
    family = max(learned, key=lambda target: len({tiny_run.vocabulary.concepts[c - 2].code for c in target.concepts}))
    assert len(family.concepts) > 1 and HORIZONS[family.num_horizons - 1] > 24 * 300
    case = tiny_run.store.labelled("held_out", "mortality")[0]
    record = dict(tiny_run.dataset.records([case.subject_id]))[case.subject_id]
    short, long = ask(record=record, prediction_time=case.prediction_time, event=family.code, within=["1d", "1y"])
    assert 0 < short["probability"] < long["probability"] < 1 and family.name in long["question"]
