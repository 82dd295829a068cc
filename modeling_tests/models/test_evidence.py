"""Measured effects, the choice of bullets, and their words."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
from scipy.special import logit

from modeling_tests import tiny
from transformers_gloc.models import EhrQuestionAnsweringPipeline
from transformers_gloc.models.ehr_vocabulary import STATISTICS
from transformers_gloc.models.evidence_effects import MIN_EFFECT, Effects, EvidenceCase, measure_effects
from transformers_gloc.models.evidence_wording import explain

CODES = ["LACTATE", "SODIUM", "HEPARIN", "SEPSIS", "GOUT", "ANEMIA", "ASTHMA", "UNKNOWN"]


def random_record(seed):
    """Up to three stays, and perhaps a lone finding or an unknown event after the last discharge."""
    random = np.random.default_rng(seed)
    record = [{"time": datetime(1950, 1, 1), "code": "MEDS_BIRTH"}, {"time": None, "code": "ASTHMA"}]
    for start in range(0, -200 * (1 + seed % 3), -200):
        record += [tiny.event(start - 60, "HOSPITAL_ADMISSION"), tiny.event(start + 10, "HOSPITAL_DISCHARGE")]
        for code in random.choice(CODES, 6).tolist():
            value = round(random.uniform(0, 10), 1) if code in CODES[:2] else None
            record.append(tiny.event(start - int(random.integers(60)), code, value))
    return record + [tiny.event(20, "GOUT"), tiny.event(21, "UNKNOWN")][: seed % 4]


def case_of(processor, record, log_odds=0.0, **fields):
    snapshot = processor.cut(record, tiny.CUT)
    positions = processor.positions(snapshot.events)
    findings = positions.findings(processor.vocabulary)
    return EvidenceCase(processor, snapshot.events, positions, findings, log_odds, snapshot=snapshot, **fields)


def said(processor, record, effects, probability=0.5, threshold=0.25, usual=0.1, by_statistic=None, **options):
    case = case_of(processor, record, logit(probability), usual=usual)
    named = {
        next(name for name in case.findings if name.startswith(start)): effect for start, effect in effects.items()
    }
    return explain(Effects(case, named, by_statistic), case.snapshot.timeline.reading.record, threshold, **options)


@pytest.mark.parametrize(
    "settings", [{}, {"max_positions": 5}, {"pool_events": False, "max_positions": 7}, {"current_stay_only": True}]
)
def test_removing_a_finding_gives_the_input_of_the_record_without_its_rows(processor, settings):
    processor = tiny.processor(processor.tokenizer, **settings)
    for seed in range(24):
        case = case_of(processor, record := random_record(seed))
        for finding, places in case.findings.items():
            rows = case.positions.record_rows(places)
            again = case_of(processor, [row for index, row in enumerate(record) if index not in rows])
            for rest in (case.positions_without(finding), processor.positions(case.events_without(finding))):
                np.testing.assert_equal(rest.inputs, again.positions.inputs)


@pytest.mark.parametrize("after_chain", [False, True])
@pytest.mark.parametrize("options", [{}, {"seed": 1}])
def test_each_effect_is_that_of_asking_again_without_the_bullets_events(processor, after_chain, options):
    ask = EhrQuestionAnsweringPipeline(tiny.model(processor, answer_after_chain=after_chain), processor=processor)
    options = {"task": "mortality", "prediction_time": tiny.CUT, "max_chain_tokens": 20, **options}
    for record in map(random_record, range(3)):
        answer = ask(record=record, **options)
        rests = [
            [row for index, row in enumerate(record) if index not in item["events"]] for item in answer["evidence"]
        ]
        again = ask([{"record": rest} for rest in rests], explain=False, **options)
        assert rests and answer["probability"] == ask(record=record, explain=False, **options)["probability"]
        for item, without in zip(answer["evidence"], again, strict=True):
            assert item["probability_without"] == pytest.approx(without["probability"], abs=1e-4)
            assert item["effect"] == pytest.approx(
                logit(answer["probability"]) - logit(without["probability"]), abs=1e-3
            )
        strengths = [abs(item["effect"]) for item in answer["evidence"]]
        assert strengths == sorted(strengths, reverse=True) and (after_chain or min(strengths) >= MIN_EFFECT)


def test_a_scorer_of_events_needs_no_model_and_the_asked_test_is_cited_however_idle(processor):
    sepsis, sodium = processor.vocabulary.findings.index("Sepsis"), processor.vocabulary.tests["Sodium"]
    case = case_of(processor, tiny.record(4), 1.0, about=sodium, usual=0.1)
    (measured,) = measure_effects([case], lambda _, records: [float(sepsis in events.concept) for events in records])
    answer = explain(measured, case.snapshot.timeline.reading.record, 0.8)
    assert [(item["text"].split()[0], item["effect"]) for item in answer["evidence"]] == [("Sepsis", 1), ("Sodium", 0)]
    assert "7.3 times the usual 10%. It is raised by sepsis. It hardly depends on the sodium" in answer["reasoning"]


def test_a_records_only_finding_is_measured_against_the_usual_probability(processor):
    case = case_of(processor, [tiny.event(1, "SEPSIS")], usual=0.2)
    assert measure_effects([case], lambda *_: pytest.fail("Nothing is left."))[0].effects == {
        "Sepsis": pytest.approx(-logit(0.2))
    }


@pytest.mark.parametrize(
    ("effects", "cited"),
    [
        ([0.9, 0.04], [0]),
        ([0.04], []),
        ([0.9, 0.3, 0.3, 0.3, 0.3, 0.2, -0.1, -0.06], [0, 1, 2, 3, 4, 6]),
        ([0.5] * 10, list(range(8))),
    ],
)
def test_as_many_bullets_as_deserve_it_with_the_main_one_against(processor, effects, cited):
    measured = Effects(case_of(processor, tiny.record()), {str(index): effect for index, effect in enumerate(effects)})
    assert measured.cited() == list(map(str, cited))


@pytest.mark.parametrize(
    ("events", "text"),
    [
        (
            [tiny.event(12, "LACTATE", 9.9), tiny.event(24, "LACTATE", 9.7)],
            "Lactate 9.7 mmol/L, down from 9.9 over 12 hours; higher than in 95% of patients",
        ),
        ([tiny.event(21, "LACTATE", 1 / 3)], "Lactate 0.3333 mmol/L (3 hours ago); lower than in 90% of patients"),
        (
            [tiny.event(24, "LACTATE", text_value="<0.5", unit="mmol/L")],
            "Lactate <0.5 mmol/L; lower than in 90% of patients",
        ),
        ([tiny.event(24, "SODIUM", 5)], "Sodium 5 mmol/L; below the reference range"),
        ([tiny.event(hours, "SEPSIS") for hours in (1, 22)], "Sepsis, recorded 2 times (last 2 hours ago)"),
        ([tiny.event(-96, "GOUT"), tiny.event(0, "HOSPITAL_ADMISSION")], "Gout (5 days ago, before the latest stay)"),
        ([{"time": datetime(2016, 1, 1), "code": "MEDS_BIRTH"}], "Age 8; older than 80% of patients"),
    ],
)
def test_a_bullet_says_what_was_found(processor, events, text):
    assert said(processor, events, {text[:3]: 1})["evidence"][0]["text"] == text


def test_a_bullet_has_the_latest_value_and_names_the_statistic_that_matters(processor):
    record = [tiny.event(hours, "LACTATE", value) for hours, value in ((2, 5), (4, 0.4), (23, 5.1))]

    def bullet(statistic):
        answer = said(
            processor, record, {"Lactate": 1}, by_statistic=np.eye(len(STATISTICS))[[STATISTICS.index(statistic)]]
        )
        return answer["evidence"][0], answer["reasoning"]

    item, reasoning = bullet("least")
    assert (item["value"], item["unit"], item["time"]) == (5.1, "mmol/L", "2024-03-02T07:00:00")
    assert (
        "what matters is the lowest value: 0.4 mmol/L (20 hours ago)" in item["text"] and "lowest lactate" in reasoning
    )
    assert "how often it was measured: 3 times" in bullet("count")[0]["text"]
    assert "what matters" not in bullet("last")[0]["text"]


def test_the_reasoning_places_the_risk_and_gives_each_finding_its_direction(processor):
    effects = {"Sepsis": 0.9, "Gout": -0.5, "Anemia": 0.3, "Asthma": 0.2}
    assert said(processor, tiny.record(4), effects)["reasoning"] == (
        "The probability is 50%, 5.0 times the usual 10%. It is raised most by sepsis, then by anemia and asthma. "
        "It is lowered by gout. The threshold is 25%, so the answer is Yes."
    )
    assert said(processor, tiny.record(4), {"Gout": 0.01}, 0.03, is_usual_exact=False) == {
        "reasoning": "The probability is 3.0%, lower than usual. No single finding stands out. "
        "The threshold is 25%, so the answer is No.",
        "evidence": [],
    }


def test_a_free_chain_keeps_its_unsupported_bullets_without_events(model, processor):
    ask = EhrQuestionAnsweringPipeline(model, processor=processor)
    (reply,) = ask.forward([ask.preprocess({"record": tiny.record(1), "task": "mortality"})], seed=1)
    chain = replace(reply.chain, bullets=["Sepsis", "Gout", "Gout"])
    sepsis, gout = ask.postprocess(replace(reply, chain=chain, matches=["Sepsis", None, None]))["evidence"]
    assert (sepsis["events"], gout["events"], gout["probability_without"]) == (
        [7],
        [],
        None,
    ) and gout.keys() == sepsis.keys()
