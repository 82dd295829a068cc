"""Label files, threshold tasks, splits, and the check for codes that give a label away."""

from io import StringIO

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import ValidationError
from rich.console import Console

from modeling_tests.data.sources import at, event, events, from_table, labels, prepared, stay, write_csv
from transformers_gloc.data import DataSettings, Task, print_audit
from transformers_gloc.errors import InputError

CUT = "2020-01-02 10:00"
# Sodium on the first day, and on the second.
SODIUM = {1: (140, 130), 2: (140, 135), 3: (130, 130), 4: (140, None), "x-5": (None, 134)}


@pytest.fixture(scope="module")
def ward(tmp_path_factory):
    rows = []
    for subject, values in SODIUM.items():
        rows += stay(subject, "2020-01-01 10:00", "2020-01-05 10:00")
        for time, value in zip((CUT, "2020-01-03 10:00", "2020-01-03 10:01"), (*values, 100), strict=True):
            rows += [event(subject, time, "LOINC/2951-2", value, unit="mmol/L")] if value else []
        rows.append(event(subject, "2020-01-02 20:00", "TEMP", 39 if subject == 1 else 37, unit="C"))
        rows.append(event(subject, "2020-01-02 21:00", "TEMP", 99, unit="F"))
    return from_table(tmp_path_factory.mktemp("ward"), rows)


def label_file(tmp_path, *rows):
    names = ("subject_id", "prediction_time", "boolean_value")
    return write_csv(tmp_path / "labels.csv", [dict(zip(names, row, strict=True)) for row in rows])


def test_a_label_file_adds_a_task_to_a_prepared_dataset(tmp_path, ward):
    rows = [("1.0", CUT, "TRUE"), (1, CUT, 1), ("x-5", CUT, 0), (9, CUT, 1), (2, CUT, ""), (3, "2019-01-01", 1)]
    settings = {"labels": {"sepsis": label_file(tmp_path, *rows)}, "questions": {"sepsis": "Sepsis  today?"}}
    dataset = prepared(tmp_path, ward.path, current_stay_only=True, **settings)
    assert labels(dataset, "sepsis") == {1: [True], dataset.subject_id("x-5"): [False]}
    assert dataset.tasks["sepsis"] == Task("sepsis", "Sepsis today?")
    assert dataset.audit["tasks"]["sepsis"]["flow"]["excluded"] == dict.fromkeys(
        ["patient not in the source", "no label", "listed twice", "no event by the prediction time"], 1
    )
    assert len(dataset.prediction_points(dataset.tasks["sepsis"])) == 2
    assert events(dataset) == events(ward)
    assert dataset.current_stay_only
    assert "sepsis" not in type(ward)(ward.path).tasks


def test_labels_as_aces_writes_them(tmp_path, ward):
    (tmp_path / "aces").mkdir()
    for subject in (1, 2):
        shard = {"subject_id": [subject], "prediction_time": [at(CUT)], "boolean_value": [subject == 1]}
        pq.write_table(
            pa.table({**shard, "float_value": pa.nulls(1, pa.float32())}), tmp_path / "aces" / f"{subject}.parquet"
        )
    assert labels(prepared(tmp_path, ward.path, labels={"a": tmp_path / "aces"}), "a") == {1: [True], 2: [False]}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(1, CUT, 1), (2, CUT, 1)], "one class.*all 2 labels are true"),
        ([(8, CUT, 1), (9, CUT, 0)], "2 .patient not in the source"),
        ([(1, CUT, 1), (1, CUT, 0)], "patient 1 .* both true and false"),
        ([("9.2233E+18", CUT, 1)], "rounded"),
    ],
)
def test_bad_labels(tmp_path, ward, rows, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, ward.path, labels={"mine": label_file(tmp_path, *rows)})


def test_threshold_tasks(tmp_path, ward):
    fever = {"codes": ["TEMP"], "above": 38, "units": ["C"]}
    dataset = prepared(tmp_path, ward.path, lab_tasks=["low_sodium"], thresholds={"fever": fever})
    assert labels(dataset, "low_sodium") == {1: [True], 2: [False], dataset.subject_id("x-5"): [True]}
    assert dataset.tasks["low_sodium"].question == "Will this patient's sodium be low in the next 24 hours?"
    assert [subject for subject, found in labels(dataset, "fever").items() if found[0]] == [1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thresholds": {"fever": {"codes": ["TEMP"], "above": 38}}}, "recorded in C, F"),
        ({"thresholds": {"odd": {"codes": ["it's"], "above": 1}}}, "none of the codes it's"),
        ({"questions": {"typo": "Why?"}}, "no such task"),
        ({"merge_gap_hours": 2}, "prepare its raw source again"),
    ],
)
def test_settings_that_cannot_be_met(tmp_path, ward, settings, message):
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, ward.path, **settings)


@pytest.mark.parametrize(
    "settings", [{"labels": {"../x": "a.csv"}}, {"seeds": 1}, {"thresholds": {"t": {"codes": ["a"]}}}]
)
def test_impossible_settings(settings):
    with pytest.raises(ValidationError):
        DataSettings(**settings)


def crowd(subjects):
    rows = []
    for subject in subjects:
        day = f"{2000 + subject // 12}-{subject % 12 + 1:02}"
        rows += stay(subject, f"{day}-01 10:00", f"{day}-{'04' if subject % 4 else '12'} 10:00")
        rows += (
            []
            if subject % 4
            else [event(subject, f"{day}-01 11:00", "[red]LEAK"), event(subject, f"{day}-03 11:00", "LATE")]
        )
        rows += [] if subject % 2 else [event(subject, f"{day}-01 11:00", "HINT")]
    return rows


def splits(dataset):
    return {row["subject_id"]: row["split"] for row in dataset.splits().to_pylist()}


def test_splits(tmp_path):
    hashed = splits(from_table(tmp_path, crowd(range(1000))))
    shares = [list(hashed.values()).count(split) / 1000 for split in ("train", "tuning", "held_out")]
    assert shares == pytest.approx([0.7, 0.1, 0.2], abs=0.04)
    assert splits(from_table(tmp_path, crowd(range(50)))).items() <= hashed.items()
    assert not splits(from_table(tmp_path, crowd(range(50)), seed=1)).items() <= hashed.items()
    dated = splits(from_table(tmp_path, crowd(range(10)), split_by_date=True))
    assert list(dated.values()) == ["train"] * 7 + ["tuning"] + ["held_out"] * 2


def test_a_code_that_gives_away_a_label_is_reported(tmp_path):
    dataset = from_table(tmp_path, crowd(range(80)))
    assert [found["code"] for found in dataset.audit["tasks"]["long_stay"]["leakage"]] == ["[red]LEAK"]
    console = Console(file=StringIO(), width=200)
    print_audit(dataset, console)
    assert "([red]LEAK) is present in 100% of positive and 0% of negative" in console.file.getvalue()
