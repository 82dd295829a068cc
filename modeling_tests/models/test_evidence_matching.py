import csv
from pathlib import Path

import pytest

from transformers_gloc.evaluation.evidence.mentions import MentionChecker
from transformers_gloc.models.evidence_matching import match_bullets

FINDINGS = [
    "Serum potassium, high",
    "Serum lactate, very high for the cohort",
    "Non-invasive systolic blood pressure, low",
    "Invasive diastolic blood pressure, low",
    "Sepsis, unspecified organism",
]


def model_labelled_pairs() -> list[dict[str, str]]:
    files = sorted(Path(__file__).parent.glob("matching_pairs_*.tsv"))
    return [row for file in files for row in csv.DictReader(file.read_text().splitlines(), delimiter="\t")]


def test_precision_and_recall_on_model_labelled_pairs():
    pairs = model_labelled_pairs()
    matched = [pair["supported"] == "1" for pair in pairs if match_bullets([pair["bullet"]], [pair["finding"]]) == [0]]
    assert len(pairs) >= 150
    assert sum(matched) / len(matched) >= 0.98
    assert sum(matched) / sum(pair["supported"] == "1" for pair in pairs) >= 0.8


def test_a_findings_own_text_always_matches_it():
    findings = ["Lactate, high for the cohort", "Lactate, high", "High", "???", "Blood", "Lactate, high"]
    assert match_bullets(findings, findings, threshold=1.0) == [0, 1, 2, 3, 4, 1]


def test_each_bullet_gets_one_finding_and_may_repeat_another():
    bullets = ["Sepsis", "Elevated potassium", "Sepsis", "Serum lactate, high", "Invasive systolic blood pressure, low"]
    assert match_bullets(bullets, FINDINGS) == [4, 0, 4, None, None]


def test_the_closest_finding_wins():
    assert match_bullets(["heart failure"], ["Acute heart failure", "Heart failure, unspecified"]) == [1]


def test_nothing_matches_an_empty_bullet_or_record():
    assert match_bullets(["", "-", ", high"], FINDINGS) == [None, None, None]
    assert match_bullets(["Sepsis"], []) == [None]


def test_a_strict_threshold_asks_for_more_of_the_words():
    assert match_bullets(["Potassium, high"], FINDINGS, threshold=0.6) == [0]
    assert match_bullets(["Potassium, high"], FINDINGS, threshold=0.85) == [None]


def test_containment_credits_one_word_but_no_clash():
    bullets = ["Lactate", "Pressure", "Serum", "Potassium, low", "Lactate, high", "No sepsis", "Sepsis ruled out"]
    assert match_bullets(bullets, FINDINGS, containment=True) == [1, 2, None, None, None, None, None]
    assert match_bullets(bullets, FINDINGS) == [None] * len(bullets)


KNOWN = [
    *("Serum lactate", "Serum lactate dehydrogenase", "Glasgow Coma Scale", "Urine output", "Urine culture", "Risk"),
    *("Invasive systolic blood pressure", "Non-invasive systolic blood pressure", "Systolic blood pressure"),
    *("Sepsis, unspecified organism", "Creatinine", "Creatinine, Urine", "ICU type", "Low back pain", "Pain"),
    "Infection, gram-negative",
]
LACTATE, COMA = "Serum lactate, high for the cohort", "Glasgow Coma Scale, 3"


@pytest.mark.parametrize(
    ("sentence", "evidence", "expected"),
    [
        ("Serum lactate and Glasgow Coma Scale raise the risk.", [LACTATE, COMA], []),
        ("Serum lactate and Glasgow Coma Scale raise the risk.", [LACTATE], ["Glasgow Coma Scale"]),
        ("The lactate is worrying.", [COMA], ["Serum lactate"]),
        ("Serum lactate dehydrogenase raises the risk.", ["Serum lactate dehydrogenase, high"], []),
        ("Serum lactate dehydrogenase raises the risk.", [LACTATE], ["Serum lactate dehydrogenase"]),
        ("Serum lactate raises the risk.", ["Serum lactate dehydrogenase, high"], ["Serum lactate"]),
        ("Non-invasive systolic blood pressure matters.", ["Non-invasive systolic blood pressure, low"], []),
        (
            "Invasive systolic blood pressure matters.",
            ["Non-invasive systolic blood pressure, low"],
            ["Invasive systolic blood pressure"],
        ),
        ("Serum lactate, high for the cohort, raises the risk.", [LACTATE], []),
        ("Serum lactate is low.", [LACTATE], ["Serum lactate, low"]),
        ("A very high serum lactate raises the risk.", [LACTATE], ["Serum lactate, very high"]),
        ("Serum lactate reduced the risk.", [LACTATE], []),
        ("Serum lactate, low urine output and age matter.", [LACTATE, "Urine output, low"], []),
        ("Serum lactate, high, Urine output, low.", [LACTATE, "Urine output, low"], []),
        ("Serum lactate, Low back pain.", [LACTATE, "Low back pain"], []),
        ("Creatinine, Urine output and more matter.", ["Creatinine, high", "Urine output, low"], []),
        ("Glasgow Coma Scale of 15 lowers the risk.", [COMA], ["Glasgow Coma Scale, 15"]),
        ("Urine culture was negative.", ["Urine culture, positive"], ["Urine culture, negative"]),
        ("ICU type lowers the risk.", ["ICU type, cardiac surgery"], []),
        ("Sepsis, unspecified organism and Creatinine matter.", ["Sepsis, unspecified organism"], ["Creatinine"]),
        ("Sepsis raises the risk.", [LACTATE], ["Sepsis, unspecified organism"]),
        ("Pointing to Yes: Infection, gram-negative.", ["Infection, gram-negative"], []),
        ("Overall the risk is high.", [], []),
    ],
)
def test_mentions_that_the_evidence_lacks(sentence, evidence, expected):
    assert MentionChecker(KNOWN).unsupported(sentence, evidence) == expected
