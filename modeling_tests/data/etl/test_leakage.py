"""An input that gives a label away stops training, and one patient's words name nothing."""

import random

import pytest

from modeling_tests.data.sources import descriptions, event, from_omop, from_table, prepared, row, stay, times
from transformers_gloc.data import refuse_leakage
from transformers_gloc.errors import InputError

TIME = "2020-01-01 11:00"
LEAKS = {"flag": "is 1", "STATUS": 'is "palliative"', "SCORE": "is above 74", "SURVEY": "is missing"}


def crowd():
    rng, rows = random.Random(0), []
    for subject in range(100):
        died, half = subject >= 75, subject >= 85
        admission, discharge = stay(subject, "2020-01-01 10:00", "2020-01-05 10:00")
        rows += [admission, discharge | {"text_value": "died" if died else "home"}]
        rows += [event(subject, None, code, int(died)) for code in ("hospital_expire_flag", "flag")]
        rows += [event(subject, TIME, "STATUS", text_value="palliative" if half else "full code")]
        rows += [event(subject, TIME, "SCORE", subject), event(subject, TIME, "LACTATE", rng.gauss(2 + 1.5 * died, 1))]
        rows += [] if half else [event(subject, TIME, "SURVEY")]
        rows += [event(subject, "2020-01-04 11:00", "LATER", int(died))]
    return rows


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    return from_table(tmp_path_factory.mktemp("leaky"), crowd())


def test_values_that_give_a_label_away_stop_training(leaky):
    assert {leak["code"]: leak["finding"] for leak in leaky.audit["tasks"]["mortality"]["leakage"]} == LEAKS
    with pytest.raises(InputError, match=r"(?s)\(flag\) is 1 in 100% of positive and 0% .*data\.ignore.*data\.allow"):
        refuse_leakage(leaky)
    refuse_leakage(leaky, tasks=["long_stay"])


def test_untimed_rows_are_listed_and_an_outcome_among_them_is_no_input(leaky):
    assert leaky.audit["untimed"] == {"flag": 100}
    assert leaky.audit["rows"]["dropped"] == {"has no time, and is named like an outcome": 100}


def test_the_user_leaves_a_leak_out_or_allows_it(tmp_path, leaky):
    dataset = from_table(
        tmp_path, crowd(), ignore=["FLAG", "status"], allow=["score", "survey", "hospital_expire_flag"]
    )
    refuse_leakage(dataset)
    assert times(dataset).keys() & {*LEAKS, "hospital_expire_flag"} == {"SCORE", "SURVEY", "hospital_expire_flag"}
    refuse_leakage(prepared(tmp_path, leaky.path, allow=list(LEAKS)))
    with pytest.raises(InputError, match="prepare its raw source again"):
        prepared(tmp_path, leaky.path, ignore=list(LEAKS))


def test_a_name_from_rows_needs_five_patients(tmp_path):
    private = "Call the daughter on 555-0142"
    rows = [event(n, TIME, "CALL", description="Family updated" if n else private) for n in range(6)]
    rows += [event(n, TIME, "NOTE", description=None if n else private) for n in range(6)]
    rows += [event(n, TIME, "WORD" if n else "word", description=None if n else private) for n in range(6)]
    assert descriptions(from_table(tmp_path, rows)) == {"CALL": "Family updated", "NOTE": "NOTE", "WORD": "WORD"}
    found = [row("observation", n, TIME, f"{private} {n}", observation_concept_id=7) for n in range(6)]
    assert descriptions(from_omop(tmp_path, observation=found))["OMOP/7"] == "OMOP 7"
