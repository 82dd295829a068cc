"""A model meets other units, and patients that it has never seen. The model is tiny and untrained."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from modeling_tests import tiny
from modeling_tests.data.sources import from_table
from transformers_gloc.data import prepare
from transformers_gloc.errors import InputError
from transformers_gloc.evaluation.external_validation import evaluate_model
from transformers_gloc.evaluation.seen_patients import seen_subjects, splits_digest
from transformers_gloc.inference.adaptation import adapt, site_of
from transformers_gloc.inference.units import learn_source_units, learn_units
from transformers_gloc.models import EhrQuestionAnsweringPipeline
from transformers_gloc.models.ehr_events import Timeline
from transformers_gloc.models.ehr_vocabulary import VOCABULARY_FILE, EhrVocabulary


@pytest.fixture
def ask():
    processor = tiny.processor()
    model = tiny.model(processor, site_fingerprint="elsewhere")
    return EhrQuestionAnsweringPipeline(model=model, processor=processor)


def in_micromoles(record):
    def converted(row):
        return row | {"numeric_value": round(row["numeric_value"] * 1000), "unit": "µmol/L"}

    return [converted(row) if row["code"] == "LACTATE" else row for row in record]


def rounded(record):
    return [row | {"numeric_value": round(row["numeric_value"], 1)} if "unit" in row else row for row in record]


def hospital(tmp_path, converted, **settings):
    rows = []
    for n in range(30):
        record = [*rounded(tiny.record(n)), tiny.event(100, "HOSPITAL_DISCHARGE" + "//DIED" * (n % 3 == 0))]
        rows += [{"subject_id": n} | row for row in (in_micromoles(record) if n in converted else record)]
    return from_table(tmp_path, rows, **settings)


def test_a_converted_row_is_read_as_the_same_row_in_the_known_unit():
    vocabulary = tiny.vocabulary()
    learn_units(vocabulary, [("sodium", "umol/L", 5), ("SODIUM", "mg/dL", 5)])

    def read(*results):
        rows = [tiny.event(hour, "SODIUM", *result[:1], **result[1]) for hour, result in enumerate(results)]
        snapshot = Timeline.of(rows, vocabulary).at()
        return snapshot.events.value.tolist(), snapshot.events.side.tolist(), snapshot.unread

    micro = {"unit": "µmol/L"}
    given = read((131_000, micro | {"range_low": 130_000}), ("<135000", micro), (150, {}), (146_500, micro))
    assert given == read((131, {"range_low": 130}), ("<135", {}), (150, {}), (146.5, {}))
    assert given[1:] == ([0, -1, 1, 1], [])
    assert [read((310, {"unit": unit}))[2][0]["reason"] for unit in ("mg/dL", None)] == ["unknown unit"] * 2


def test_another_hospitals_unit_is_converted_and_evidence_keeps_its_numbers(ask, tmp_path):
    own = rounded(tiny.record())
    expected = ask(own, task="mortality", explain=False)["probability"]
    assert ask(in_micromoles(own), task="mortality", explain=False)["unread"]
    assert adapt(ask, hospital(tmp_path, converted=range(30))).unread == 0

    lactates = in_micromoles([row for row in own if row["code"] == "LACTATE"])
    answer = ask(in_micromoles(own), task="mortality", explain=False)
    assert not answer["unread"] and answer["probability"] == pytest.approx(expected, abs=1e-6)
    [cited] = ask(lactates, task="mortality")["evidence"]
    assert (cited["value"], cited["unit"]) == (lactates[-1]["numeric_value"], "µmol/L")
    mixed = [tiny.event(1, "LACTATE", 2500, unit="µmol/L"), tiny.event(5, "LACTATE", 2.6)]
    assert "2.6 mmol/L, up from 2500 µmol/L" in ask(mixed, task="mortality")["evidence"][0]["text"]


@pytest.mark.parametrize(("converted", "is_saved"), [(range(10), True), (range(3), False)])
def test_a_unit_of_the_training_source_is_saved_unless_it_is_rare(tmp_path, converted, is_saved):
    learn_source_units(vocabulary := tiny.vocabulary(), hospital(tmp_path, converted))
    vocabulary.save(tmp_path)
    loaded = EhrVocabulary.load(tmp_path / VOCABULARY_FILE)
    values = Timeline.of([tiny.event(0, "LACTATE", 2500, unit="umol/l")], loaded).at().events.value
    np.testing.assert_equal(values, [2.5 if is_saved else np.nan])


@pytest.mark.parametrize("source", ["new", "new, held out", "trained", "calibrated"])
def test_every_patient_of_a_new_source_is_scored(ask, tmp_path, source):
    dataset = hospital(tmp_path, ())
    if source == "trained":
        ask.model.config.site_fingerprint = site_of(dataset)
    elif source == "calibrated":
        ask.processor.tasks["mortality"] = replace(ask.processor.tasks["mortality"], site=site_of(dataset))
    options = {"chain_cases": 0, "resamples": 10, "held_out": source == "new, held out"}
    evaluate_model(ask, dataset, adapt(ask, dataset), tmp_path, **options)
    scored = pd.read_parquet(tmp_path / "predictions" / "direct" / "mortality.parquet")
    expected = dataset.labels("mortality", None if source == "new" else "held_out")
    assert sorted(scored["subject_id"]) == expected["subject_id"].to_pylist()
    assert json.loads((tmp_path / "metrics.json").read_text())


def test_a_later_export_of_a_wide_table_shares_its_patients_and_other_rows_with_those_ids_do_not(ask, tmp_path):
    def table(folder, rows, shift=0):
        columns = {"id": [f"p{n}" for n in rows], "weight": [60 + shift + n % 7 for n in rows]}
        frame = pd.DataFrame(columns | {"died": [n % 2 for n in rows]})
        return prepare(frame, tmp_path / folder, id_column="id", target="died")

    def seen(model, dataset):
        return set(dataset.source_ids(seen_subjects(model, ask.model.config, dataset)))

    own = table("run/data", range(40))
    trained = set(own.source_ids(own.splits().to_pandas().query("split != 'held_out'")["subject_id"]))
    assert seen(tmp_path / "run", later := table("later", range(20, 90))) == {n for n in trained if int(n[1:]) >= 20}
    assert seen(tmp_path / "run" / "model", later) and not seen("someone/model", later)
    assert not seen(tmp_path / "run", table("other", range(40), shift=1))
    assert not seen(tmp_path / "run", table("new", range(40, 80)))


def test_with_other_splits_a_run_scores_the_patients_that_it_held_out_and_a_checkpoint_alone_refuses(ask, tmp_path):
    own, config = prepare(hospital(tmp_path, ()), tmp_path / "run" / "data"), ask.model.config
    config.site_fingerprint, config.training_splits = site_of(own), {site_of(own): splits_digest(own)}
    reseeded, options = hospital(tmp_path, (), seed=1), {"chain_cases": 0, "resamples": 10}
    with pytest.raises(InputError, match="with other splits"):
        evaluate_model(ask, reseeded, adapt(ask, reseeded), tmp_path, **options)
    evaluate_model(ask, reseeded, adapt(ask, reseeded), tmp_path, model=tmp_path / "run", **options)
    scored = pd.read_parquet(tmp_path / "predictions" / "direct" / "mortality.parquet")
    assert sorted(scored["subject_id"]) == own.labels("mortality", "held_out")["subject_id"].to_pylist()
