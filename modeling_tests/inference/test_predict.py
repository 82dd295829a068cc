import csv
import json
import shutil
from datetime import timedelta

import pyarrow.parquet as pq
import pytest

from modeling_tests.command import gloc
from transformers_gloc.data.case_lists import cases_through_stays
from transformers_gloc.inference import batching
from transformers_gloc.inference.loading import load_pipeline


@pytest.fixture
def predict(tiny_run, tmp_path):
    def run(*options, fails=False):
        out = tmp_path / "answers.parquet"
        message = gloc("predict", tiny_run.out, tiny_run.out / "data", "--out", out, *options, fails=fails)
        return message if fails else pq.read_table(out).to_pylist()

    return run


def assert_the_pipelines_answers(tiny_run, rows, **question):
    ask, records = load_pipeline(tiny_run.out), dict(tiny_run.dataset.records())
    cases = [{"record": records[row["subject_id"]], "prediction_time": row["prediction_time"]} for row in rows]
    expected = [answer["probability"] for answer in ask(cases, explain=False, **question)]
    assert [row["predicted_boolean_probability"] for row in rows] == pytest.approx(expected, abs=1e-4) != []


def test_every_goes_through_each_stay(tiny_run, predict):
    rows = predict("--task", "mortality", "--every", "2d")
    asked = {(row["subject_id"], row["prediction_time"]) for row in rows}
    for stay in tiny_run.dataset.stays().to_pylist():
        times = [stay["start"] + timedelta(days=days) for days in range(0, 400, 2)]
        inside = {(stay["subject_id"], time) for time in times if time < stay["end"]}
        assert inside <= asked
        asked -= inside | {(stay["subject_id"], stay["end"])}
    assert not asked
    assert_the_pipelines_answers(tiny_run, rows[::20], task="mortality")


def test_a_forecast_gets_a_row_for_each_horizon_and_says_how_it_was_understood(tiny_run, predict):
    forecast = ["--event", "serum sodium", "--below", 135, "--within", "12h", "--within", "1d"]
    rows = predict(*forecast, "--every", "3d", "--explain")
    for horizon, own in (("12h", rows[::2]), ("1d", rows[1::2])):
        assert len({row["question"] for row in own}) == 1 and "135" in own[0]["question"]
        answered = [row for row in own if row["answer"]]
        assert_the_pipelines_answers(tiny_run, answered[::20], event="serum sodium", below=135, within=horizon)
    assert "--every" in predict(*forecast, fails=True) and "unit" in predict(*forecast[:5], 12, fails=True)
    case = ["--subject", rows[0]["source_id"], "--at", rows[0]["prediction_time"] + timedelta(hours=9)]
    shown = " ".join(gloc("explain", tiny_run.out, tiny_run.out / "data", *case, *forecast).split())
    assert rows[0]["question"] in shown and rows[1]["question"] in shown


def test_embed_writes_the_pipelines_vector_for_each_case(tiny_run, tmp_path):
    arguments = ["embed", tiny_run.out, tiny_run.out / "data", "--out"]
    gloc(*arguments, tmp_path / "all.parquet")
    rows = pq.read_table(tmp_path / "all.parquet").to_pylist()
    vectors = {(row["subject_id"], str(row["prediction_time"])): row["embedding"] for row in rows}
    labels = [case for task in tiny_run.dataset.tasks for case in tiny_run.dataset.labels(task).to_pylist()]
    assert len(vectors) == len(rows) and {(c["subject_id"], str(c["prediction_time"])) for c in labels} <= set(vectors)
    _, record = next(tiny_run.dataset.records([rows[0]["subject_id"]]))
    expected = load_pipeline(tiny_run.out).embed(record=record, prediction_time=rows[0]["prediction_time"])
    assert rows[0]["embedding"] == pytest.approx(expected, abs=1e-4)
    gloc(*arguments, tmp_path / "one.csv", "--task", "mortality")
    subject, _, time, *numbers = (tmp_path / "one.csv").read_text().splitlines()[1].split(",")
    assert list(map(float, numbers)) == pytest.approx(vectors[int(subject), time], abs=1e-4)


def test_workers_give_the_answers_of_one_process_in_its_order(tiny_run, predict, monkeypatch):
    def answers():
        labelled = batching.answer_labels(
            load_pipeline(tiny_run.out), tiny_run.dataset, "mortality", "train", ("direct",)
        )
        return labelled, predict("--task", "mortality"), predict("--event", "death", "--within", "1d", "--every", "5d")

    monkeypatch.setattr(batching, "batch_size", lambda _: 16)
    alone = answers()
    monkeypatch.setattr(batching, "count_workers", lambda *_: 2)
    shared = answers()
    assert shared[0][0] == alone[0][0] and shared[0][1]["direct"] == pytest.approx(alone[0][1]["direct"], abs=1e-4)
    for rows, expected in zip(shared[1:], alone[1:], strict=True):
        probabilities = [[row.pop("predicted_boolean_probability") for row in each] for each in (rows, expected)]
        assert rows == expected and probabilities[0] == pytest.approx(probabilities[1], abs=1e-4)


def test_an_open_stay_is_followed_to_the_end_of_the_source_unless_it_has_fallen_silent(tmp_path):
    from transformers_gloc import prepare

    rows = ["subject_id,time,code", "1,2020-01-01 08:00,HOSPITAL_ADMISSION", "1,2020-01-01 10:30,LACTATE"]
    rows += ["9,2020-03-01 07:00,HOSPITAL_ADMISSION", "9,2020-03-01 07:30,LACTATE"]
    for patient in range(2, 9):
        rows += [f"{patient},2020-03-01 08:00,HOSPITAL_ADMISSION", f"{patient},2020-03-01 09:00,HOSPITAL_DISCHARGE"]
    (tmp_path / "events.csv").write_text("\n".join(rows))
    cases = cases_through_stays(prepare(tmp_path / "events.csv", tmp_path / "data"), timedelta(hours=1)).to_pylist()
    assert [case["prediction_time"].hour for case in cases if case["subject_id"] == 1] == [8, 9, 10]
    assert {7, 8, 9} <= {case["prediction_time"].hour for case in cases if case["subject_id"] == 9}


def test_cases_come_from_a_file_as_people_save_it(tiny_run, predict, tmp_path):
    cases = tiny_run.dataset.labels("mortality").to_pylist()[:4]
    lines = [f"{case['subject_id']};{case['prediction_time'] - timedelta(hours=3)};x" for case in cases]
    (tmp_path / "cases.csv").write_text("\n".join(["Patient_ID;Prediction Time;note", *lines, ";;"]))
    rows = predict("--task", "long_stay", "--cases", tmp_path / "cases.csv")
    assert sorted(f"{row['source_id']};{row['prediction_time']};x" for row in rows) == sorted(lines)
    assert_the_pipelines_answers(tiny_run, rows, task="long_stay")


@pytest.mark.parametrize(
    ("options", "text", "cause"),
    [
        (["--every", "1"], "", "with its unit"),
        (["--every", "often"], "", "with its unit"),
        (["--every", "1h", "--at", "2020-01-01"], "", "at most one"),
        (["--cases"], "subject_id,prediction_time\nnobody,2020-01-01 08:00", "such as nobody"),
        (["--cases"], "subject_id,prediction_time\n1,", "lacks a patient or a prediction time"),
        (["--cases"], "subject_id,when\n1,2020-01-01 08:00", "prediction_time"),
    ],
)
def test_wrong_times_get_a_message_and_no_file(predict, tmp_path, options, text, cause):
    (file := tmp_path / "cases.csv").write_text(text)
    assert cause in predict("--task", "mortality", *options, *[file] * bool(text), fails=True)
    assert list(tmp_path.iterdir()) == [file]


def test_a_threshold_that_is_set_decides_the_answers(tiny_run, tmp_path):
    model = shutil.copytree(tiny_run.out / "model", tmp_path / "model")
    before = (model / "processor_config.json").read_text()
    for task, value, cause in [("gout", "0.2", "no task"), ("mortality", "20", "between"), ("mortality", "x", "20%")]:
        assert cause in gloc("threshold", model, "--task", task, "--to", value, fails=True)
    assert json.loads((model / "processor_config.json").read_text()) == json.loads(before)
    for value, threshold, answer in [("0.01%", 0.0001, "Yes"), ("0.9999", 0.9999, "No")]:
        gloc("threshold", tmp_path, "--task", "mortality", "--to", value)
        gloc("predict", model, tiny_run.out / "data", "--task", "mortality", "--out", tmp_path / "a.csv")
        with (tmp_path / "a.csv").open() as file:
            assert {(row["answer"], float(row["threshold"])) for row in csv.DictReader(file)} == {(answer, threshold)}
