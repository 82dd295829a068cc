import csv
import re
from datetime import timedelta
from pathlib import Path

import pytest

from modeling_tests.models import forecasting
from transformers_gloc.models import RecordError
from transformers_gloc.models.question_parsing import parse_horizon

with (Path(__file__).parent / "question_wordings.tsv").open(encoding="utf-8") as file:
    WORDINGS = {row["question"]: row["meaning"] for row in csv.DictReader(file, delimiter="\t")}


@pytest.fixture(scope="module")
def reader(processor):
    return forecasting.pipeline(processor.tokenizer).processor


def meaning_of(reader, question):
    try:
        task = reader.find_task(question=question)
    except RecordError:
        return "refused"
    if task.forecast is None:
        return next(name for name, known in reader.tasks.items() if known is task)
    limit = re.search(r"(at or )?(below|above) (\S+)", task.question)
    limit = f" {'<>'[limit[2] == 'above']}{'=' * bool(limit[1])}{limit[3]}" if limit else ""
    return f"{reader.forecasts.targets[task.forecast.target].name}{limit} {task.forecast.hours:g}h"


def test_ordinary_wordings_are_understood_and_none_is_misread(reader):
    read = {question: meaning_of(reader, question) for question in WORDINGS}
    assert {question: got for question, got in read.items() if got not in (WORDINGS[question], "refused")} == {}
    missed = [question for question, got in read.items() if got != WORDINGS[question]]
    assert len(missed) <= 2, missed


def test_a_question_as_understood_is_understood_again(reader, processor):
    in_stay = forecasting.pipeline(processor.tokenizer, in_stay=True).processor
    for each in (reader, in_stay):
        tasks = [each.find_task(question=q) for q in WORDINGS if meaning_of(each, q) != "refused"]
        assert all(each.find_task(question=task.question) == task for task in tasks)


@pytest.mark.parametrize(
    ("question", "meaning"),
    [
        ("Will she have low back pain within a month?", "Low back pain 730.5h"),
        ("Will sodium fall to 125 within 12 hours?", "Serum sodium <=125 12h"),
        ("Will lactate be at least 4 within 12 hours?", "Serum lactate >=4 12h"),
        ("Will lactate be 4 or higher within 12 hours?", "Serum lactate >=4 12h"),
        ("Will LOINC/8867-4 be above 120 within 2h?", "Heart rate >120 2h"),
        ("Will sodium rise to below 130 within 12 hours?", "refused"),
        ("Will sodium be below 130 within 12 hours or 24 hours?", "refused"),
        ("Will sodium be below 130 all the time in the next 12 hours?", "refused"),
        ("Will he die in hospital within 7 days?", "refused"),
        ("Have they received heparin within 24 hours?", "refused"),
        ("Was she admitted within 30 days?", "refused"),
        ("Will sodium be measured within 6 hours?", "refused"),
        ("Will high sodium fall below 150 within 6 hours?", "refused"),
        ("Will she be treated with more insulin within a day?", "refused"),
        ("Will heparin end within a day?", "refused"),
        ("Will he be diagnosed with pneumonia 3 times within a year?", "refused"),
        ("", "refused"),
        ("sodium " * 10_000, "refused"),
    ],
    ids=lambda text: text[:40],
)
def test_further_wordings(reader, question, meaning):
    assert meaning_of(reader, question) == meaning


def test_an_ambiguous_name_lists_the_choices(reader):
    with pytest.raises(RecordError, match="Glucose in serum.*Glucose in urine"):
        reader.find_task(event="glucose", above=200, within="6h")


def test_horizons():
    assert [parse_horizon(each) for each in ("12h", "7 days", "1.5 H", "6mo", timedelta(days=2))] == [
        12,
        168,
        1.5,
        4383,
        48,
    ]
    for unclear in (12, "12", "6m", "-1h", "soon"):
        with pytest.raises(RecordError, match="with its unit"):
            parse_horizon(unclear)
