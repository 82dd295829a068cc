import pytest

from transformers_gloc.training.trainers.leakage import leaks_outcome


@pytest.mark.parametrize(
    "text",
    [
        "The patient died on day 4.",
        "Lactate was very high and she ultimately expired.",
        "He passed away despite treatment.",
        "The patient did not survive.",
        "The patient survived the hospital stay.",
        "Septic shock led to the patient's death.",
        "With a history of heart failure, the patient died.",
        "The patient died prior to discharge.",
        "The patient was readmitted within 30 days.",
        "She was not readmitted.",
        "The stay lasted 12 days.",
        "He remained in the hospital for more than seven days.",
        "The patient was discharged after 3 days.",
        "The label is Yes.",
        "Given the known outcome, the lactate matters.",
        "This agrees with the ground truth.",
        "We are told that the answer is No.",
        "- Serum lactate, high\nOutcome: death",
    ],
)
def test_a_given_label_or_a_past_outcome_leaks(text):
    assert leaks_outcome(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "The risk of death is high.",
        "A previous readmission raises the risk.",
        "The patient was readmitted twice last year.",
        "The patient is likely to die in hospital.",
        "The patient will probably survive and is unlikely to be readmitted.",
        "A stay of 7 days or more is likely.",
        "A poor outcome is likely, so the answer is Yes.",
        "Yes is the likelier answer given the lactate.",
        "Her father died of a stroke.",
        "- Brain death\n- Do not resuscitate\n- Sudden cardiac death\n- Family history of sudden cardiac death",
        "- Expired tidal volume, low\n- Dead space fraction, high\n- Encounter for palliative care",
        "Serum lactate and Glasgow Coma Scale raise the risk.",
    ],
)
def test_forecasts_history_and_code_titles_pass(text):
    assert not leaks_outcome(text)
