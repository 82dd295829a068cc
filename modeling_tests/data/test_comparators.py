import numpy as np
import pandas as pd
import pytest

from modeling_tests.data.sources import open_data
from transformers_gloc.data import DataSettings, prepare
from transformers_gloc.data.comparators import read_scores, without_scores
from transformers_gloc.data.settings import Comparator
from transformers_gloc.errors import InputError

WIDE = DataSettings(id_column="id", target="died")


@pytest.fixture(scope="module")
def frame():
    """Every fifth patient has no score."""
    random, number = np.random.default_rng(0), np.arange(60)
    columns = {"id": [f"p{n}" for n in number], "pulse": random.normal(80, 9, 60), "died": number % 4 == 0}
    return pd.DataFrame(columns | {"Risk Score": np.where(number % 5, number % 7, np.nan)})


@pytest.fixture(scope="module")
def unscored(frame, tmp_path_factory):
    return prepare(frame[["id", "pulse", "died"]], tmp_path_factory.mktemp("wide") / "data", WIDE)


def read(given, source, folder, settings=WIDE):
    comparator = Comparator.model_validate(given)
    settings = without_scores(settings, {"old": comparator}, source)
    dataset = prepare(source, folder / "data", settings)
    (folder / "scratch").mkdir()
    return dataset, read_scores("old", comparator, source, dataset, settings, folder / "scratch")


def by_id(dataset, table):
    return dict(zip(dataset.source_ids(table["subject_id"].to_pylist()), table["score"].to_pylist(), strict=True))


@pytest.mark.parametrize("given", ["risk score", "FILE:Risk Score"])
def test_a_column_of_the_source_is_a_score_and_no_input(frame, tmp_path, given):
    frame.to_csv(file := tmp_path / "patients.csv", index=False)
    dataset, scores = read(given.replace("FILE", str(file)), file if "FILE" in given else frame, tmp_path)
    assert by_id(dataset, scores["died"]) == dict(frame.dropna()[["id", "Risk Score"]].values)
    assert not [code for code in dataset.codes()["code"].to_pylist() if "risk" in code.lower()]


def test_a_row_without_the_score_does_not_take_that_of_an_earlier_row(frame, tmp_path):
    rows = pd.concat([frame.assign(day=0), frame.assign(day=3, **{"Risk Score": [9.0] + [np.nan] * 59})])
    dataset, scores = read("Risk Score", rows, tmp_path, WIDE.model_copy(update={"time_column": "day:days"}))
    assert len(dataset.labels("died")) == 120
    assert sorted(scores["died"]["score"].to_pylist()) == sorted(rows["Risk Score"].dropna())


def test_a_timed_score_counts_from_its_time_on(unscored, tmp_path):
    case, hour = unscored.labels("died").to_pylist()[0], pd.Timedelta(hours=1)
    times = [case["prediction_time"] + shift * hour for shift in (-2, -1, 1)]
    rows = pd.DataFrame({"subject_id": case["subject_id"], "time": times, "news": [1, 2, 3]})
    rows.to_csv(tmp_path / "news.csv", index=False)
    scores = read_scores("news", Comparator(file=tmp_path / "news.csv"), None, unscored, WIDE, tmp_path)
    assert scores["died"].to_pylist() == [case | {"score": 2}]


@pytest.mark.parametrize(
    ("text", "settings", "problem"),
    [
        ("id,a,b\np1,1,2", {}, "which column"),
        ("name,a\np1,1", {}, "names the patient"),
        ("id,a\np1,1\np1,2", {}, "several scores"),
        ("id,a\np1,high", {}, "no number"),
        ("id,a\nq1,1", {}, "for no case"),
        ("id,a\np1,-1", {"missing": -1}, "for no case"),
        ("id,pulse\np1,1", {}, "the model reads pulse too"),
        ("id,a\np1,1", {"tasks": "sepsis"}, "the tasks are died"),
        ("id,a\np1,1", {"file": None, "column": "a"}, "needs the raw source"),
    ],
)
def test_a_score_that_would_be_a_guess_is_refused(unscored, tmp_path, text, settings, problem):
    (file := tmp_path / "scores.csv").write_text(text + "\n")
    with pytest.raises(InputError, match=problem):
        read_scores("old", Comparator(**{"file": file} | settings), None, unscored, WIDE, tmp_path)


def test_apache_iv_is_found_in_eicu_by_its_column_alone(tmp_path):
    source = open_data("eicu-demo")
    dataset, scores = read("predictedhospitalmortality", source, tmp_path, DataSettings())
    results = pd.read_csv(source / "apachePatientResult.csv.gz", dtype={"patientunitstayid": str})
    results = results.query("apacheversion == 'IV' and predictedhospitalmortality >= 0")
    expected = dict(results[["patientunitstayid", "predictedhospitalmortality"]].values)
    cases = set(dataset.source_ids(dataset.labels("mortality")["subject_id"].to_pylist()))
    assert list(scores) == ["mortality"] and not dataset.manifest["settings"]["ignore"]
    assert by_id(dataset, scores["mortality"]) == pytest.approx({n: expected[n] for n in cases & expected.keys()})
