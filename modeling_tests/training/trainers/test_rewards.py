import pytest

from transformers_gloc.training.trainers.rewards import (
    correctness_reward,
    evidence_reward,
    format_reward,
    gloc_ehr_reward,
)

CREDITS = {"Serum lactate, high": 0.8, "Sepsis": 0.6, "Serum sodium, low": 0.4, "Anemia": 0.2, "Patient died twice": 1}


def response(*bullets, reasoning="It looks grave.", answer="<answer>Yes</answer>"):
    listed = "".join(f"- {bullet}\n" for bullet in bullets)
    return f"<evidence>\n{listed}</evidence>\n<reasoning>{reasoning}</reasoning>\n{answer}"


def test_correctness():
    assert correctness_reward([response("Sepsis")] * 2, [True, False]) == [1, -1]
    assert correctness_reward(["<answer> No </answer>"] * 2, [True, False]) == [-1, 1]


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        (response("Sepsis"), 1),
        (response(), 2 / 3),
        (response("Sepsis", reasoning=" "), 2 / 3),
        (response("Sepsis") + " And more.", 2 / 3),
        ("<answer>No</answer>", 1 / 3),
        (response("Sepsis (event 12)"), 0.5),
        (response("Sepsis", reasoning="See [3]."), 0.5),
        ("Yes", 0),
    ],
)
def test_format(completion, score):
    assert format_reward([completion])[0] == score


@pytest.mark.parametrize(
    ("bullets", "score"),
    [
        (["Serum lactate, high", "Sepsis", "Serum sodium, low", "Anemia"], 0.5),
        (["Serum lactate, high", "Sepsis", "Serum sodium, low", "Anemia", "Gout"], 0.4),
        (["Serum lactate, high"], 0.2),
        (["Serum lactate, high", "Elevated lactate"], 0.2),
        (["Serum lactate, low", "Serum sodium, high", "No sepsis"], 0),
        (["Lactate"], 0),
        (["Hospital admission"], 0),
        ([], 0),
    ],
)
def test_evidence(bullets, score):
    assert evidence_reward([response(*bullets)], [CREDITS])[0] == pytest.approx(score)


def test_an_unsupported_bullet_can_cost_credit():
    assert evidence_reward([response("Sepsis", "Gout")], [CREDITS], unsupported_penalty=2)[0] == pytest.approx(-0.35)


def test_only_the_papers_rule_credits_a_one_word_bullet():
    assert evidence_reward([response("Lactate")], [CREDITS], containment=True)[0] == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("completion", "label", "score"),
    [
        (response("Serum lactate, high"), True, 1.3),
        (response("Serum lactate, high"), False, -0.7),
        (response("Sepsis", reasoning="The risk of death is high after a previous readmission."), True, 1.275),
        (response("Patient died twice"), True, 1.325),
        (response("Sepsis", reasoning="The patient died on day 3."), True, -1.5),
        (response("Sepsis", reasoning="The given label is Yes."), True, -1.5),
        (response("Sepsis", answer="<answer>Maybe</answer>"), True, -1.5),
        (response("Sepsis", answer="<answer>Yes</answer><answer>Yes</answer>"), True, -1.5),
        (response("Sepsis", answer=""), False, -1.5),
    ],
)
def test_total(completion, label, score):
    assert gloc_ehr_reward([completion], [label], [CREDITS])[0] == pytest.approx(score)
