from collections import Counter

import numpy as np
import pytest

from modeling_tests import tiny
from transformers_gloc.evaluation.evidence.drivers import find_drivers
from transformers_gloc.evaluation.evidence.interventions import count_deletions, count_slot_masking, probes
from transformers_gloc.evaluation.evidence.support import Tally, count_support
from transformers_gloc.inference.batching import Point
from transformers_gloc.models import EhrQuestionAnsweringPipeline
from transformers_gloc.models.answering import Reply
from transformers_gloc.models.evidence_effects import Effects
from transformers_gloc.models.grounded_decoding import Chain


@pytest.fixture
def ask(model, processor):
    return EhrQuestionAnsweringPipeline(model, processor=processor)


def test_support_is_counted_by_bullet_and_findings_once():
    bullets = ["Sepsis", "Sepsis", "Gout", "Elevated lactate"]
    assert count_support(bullets, ["Sepsis", "Serum lactate, high"], others=["Gout"]) == {
        "unsupported_share": (1, 4),
        "bullets": (4, 1),
        "distinct_findings": (2, 1),
        "distinct_findings_at_0.85": (1, 1),
        "distinct_findings_at_1": (1, 1),
        "own_minus_other_support": (2, 4),
    }


def test_a_figure_is_a_ratio_of_sums_for_each_task_and_for_all():
    tally, points = Tally(), [Point(1, tiny.CUT), Point(2, tiny.CUT)]
    tally.add("system", "a", points, [{"share": (1, 2)}, {"share": (0, 6)}])
    tally.add("system", "b", points[:1], [{"share": (2, 2)}])
    assert {row["task"]: row["value"] for row in tally.rows(10)} == {"a": 1 / 8, "b": 1, "all": 0.3}


def test_deletion_removes_the_events_of_the_cited_the_uncited_and_the_fixed_list(ask):
    record = [
        tiny.event(0, "HOSPITAL_ADMISSION"),
        tiny.event(1, "SEPSIS"),
        tiny.event(2, "SEPSIS"),
        tiny.event(3, "GOUT"),
    ]

    def query(without=None):
        rows = [row for row in record if row["code"] != without]
        return ask.preprocess({"record": rows, "prediction_time": tiny.CUT}, task="mortality")

    whole, *rest = (reply.log_odds for reply in ask.forward([query(), query("SEPSIS"), query("GOUT")], explain=False))
    sepsis, gout = (abs(value - whole) for value in rest)
    popularity = Counter({ask.processor.vocabulary.findings.index("Gout"): 1})
    (counts,) = count_deletions(
        ask, [Reply(query(), 0, chain=Chain(bullets=["Sepsis"]))], popularity, np.random.default_rng(0)
    )
    assert sepsis != pytest.approx(gout, abs=1e-3)
    assert counts["deletion_cited_over_uncited"] == pytest.approx((sepsis, gout), abs=1e-4)
    assert counts["deletion_cited_over_fixed_list"] == pytest.approx((sepsis, gout), abs=1e-4)


def test_masking_slots_moves_the_answer_only_where_something_was_cited(ask):
    ask.model.config.local_memory_size = 20
    replies = ask.answerer.after_chain([ask.preprocess({"record": tiny.record(4)}, task="mortality")] * 2, False)
    replies[0].chain.bullets, replies[0].matches = ["Gout"], ["Gout"]
    replies[1].chain.bullets, replies[1].matches = [], []
    masked, untouched = count_slot_masking(ask, replies)
    assert masked["slot_persistence_cited"][1] == 1 and abs(masked["slot_shift_cited_minus_control"][0]) > 1e-4
    assert untouched["slot_shift_cited"] == untouched["slot_shift_control"] == pytest.approx((0, 0), abs=1e-4)


def test_each_probe_changes_the_answer_and_then_restores_the_model(ask):
    case = {"record": tiny.record(4), "task": "mortality", "explain": False}
    before = ask(**case)
    for probe in probes(ask).values():
        with probe:
            assert ask(**case) != before
        assert ask(**case) == before


def test_the_drivers_are_the_strongest_findings_that_enough_patients_share(ask):
    query = ask.preprocess({"record": tiny.record(4)}, task="mortality")
    case = ask.answerer.evidence_case(Reply(query, 0))

    def effects(patient):
        rare = {"Asthma": 9.0} if patient < 10 else {}
        return (
            rare | ({"Sepsis": 2.0} if patient < 20 else {}) | {"Gout": 0.3 if patient == 0 else -0.3, "Anemia": 0.01}
        )

    replies = [Reply(query, 0, effects=Effects(case, effects(patient))) for patient in range(40)]
    sepsis, gout = find_drivers([Point(patient, tiny.CUT) for patient in range(40)], replies)
    assert sepsis == {
        "finding": "Sepsis",
        "share_of_cases": 1,
        "share_cited": 0.5,
        "mean_effect": 2,
        "share_raising": 1,
    }
    assert (gout["finding"], gout["share_raising"]) == ("Gout", 0) and gout["mean_effect"] < 0
