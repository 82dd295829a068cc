"""One wide table, described by flags alone."""

import random
import zipfile

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from modeling_tests.data.sources import at, descriptions, events, labels, open_data, prepared, write_csv
from transformers_gloc.cli import app
from transformers_gloc.data import DataSettings, PreparedDataset, Task, prepare, source_fingerprint
from transformers_gloc.data.readers.mapping.cells import Condition
from transformers_gloc.data.readers.mapping.profiles import icd_codes, split_unit
from transformers_gloc.data.readers.mapping.targets import question_about
from transformers_gloc.errors import InputError

HEADER = ["Patient", "Age (years)", "Sex", "Sodium (mmol/L)", "smoker", "diag_1", "Seen", "died"]
ROWS = [
    [1, 61, "F", 131.5, "never", "250.83", "2020-01-13", 1],
    [2, 45, "M", "?", "NA", "V57", "2020-01-14", 0],
    [3, 70, "F", "<120", "None", "38", "2020-01-15", 0],
    *([n, 50, "M", 140, "former", "428", "2020-01-16", n % 2] for n in range(4, 9)),
]
FLAGS = {"id_column": "patient", "target": "died"}


def table(tmp_path, rows):
    return write_csv(tmp_path / "cohort.csv", rows)


def content(dataset):
    found = [{k: v for k, v in row.items() if not k.startswith("source_")} for row in events(dataset)]
    return found, {task: labels(dataset, task) for task in dataset.tasks}


def record(dataset, patient):
    [(_, rows)] = dataset.records([dataset.subject_id(patient)])
    return {row["code"]: (row["numeric_value"], row["text_value"], row["unit"]) for row in rows.to_pylist()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    return prepared(folder, table(folder, [dict(zip(HEADER, row, strict=True)) for row in ROWS]), **FLAGS)


def test_each_kind_of_column_is_told_apart(clean):
    nothing = (None, None, None)
    assert record(clean, 1) == {
        **dict.fromkeys(["MEDS_BIRTH", "GENDER//F", "ICD9CM/250.83"], nothing),
        "Sodium": (131.5, None, "mmol/L"),
        "smoker": (None, "never", None),
    }
    assert set(record(clean, 2)) == {"MEDS_BIRTH", "GENDER//M", "ICD9CM/V57"}
    assert record(clean, 3).items() >= {"Sodium": (120, "<120", "mmol/L"), "smoker": (None, "None", None)}.items()
    assert "ICD9CM/038" in record(clean, 3)
    assert descriptions(clean)["smoker"] == "Smoker"
    assert list(clean.audit["columns"]["cohort"].values()) == [
        *("an id", "the age", "the sex", "numbers in mmol/L", "categories", "ICD diagnosis codes"),
        *("not read: dates", "the target"),
    ]
    assert clean.tasks == {"died": Task("died", "Will this patient die?")}
    assert [labels(clean, "died")[n] for n in (1, 2)] == [[True], [False]]
    assert clean.audit["rows"]["read"] == clean.audit["rows"]["kept"] == len(ROWS)


def test_every_container_gives_the_same_dataset(tmp_path, clean):
    frame = pd.DataFrame(ROWS, columns=HEADER)
    with pd.ExcelWriter(tmp_path / "cohort.xlsx", engine="xlsxwriter") as book:
        pd.DataFrame({"Read me": ["A title page"]}).to_excel(book, sheet_name="About")
        frame.assign(Seen=pd.to_datetime(frame["Seen"])).to_excel(book, sheet_name="Data", startrow=2)
    with zipfile.ZipFile(tmp_path / "cohort.zip", "w") as archive:
        archive.writestr("download/names.csv", "code,name\n1,one\n")
        european = frame.to_csv(sep=";", index=False).replace("131.5", "131,5")
        archive.writestr("download/cohort.csv", f"Our cohort\n\n{european};;;;;;;\n")
    for source in (frame.set_index("Patient"), tmp_path / "cohort.xlsx", tmp_path / "cohort.zip"):
        assert content(prepare(source, tmp_path / "out", **FLAGS)) == content(clean)


def test_new_rows_are_read_as_the_models_source_was(tmp_path, clean, caplog):
    """Judged alone, this row's `38` would be a number and its `<120` a category."""
    row = dict(zip(HEADER, ROWS[2], strict=True))
    inputs = {header: value for header, value in row.items() if header not in ("Patient", "died")}
    new = prepare(inputs, tmp_path / "out", trained_reading=clean.reading)
    assert (record(new, 1), new.tasks, new.source_format) == (record(clean, 3), {}, "wide")
    assert len(new.prediction_points(clean.tasks["died"])) == 1
    again = prepare(pd.DataFrame(ROWS, columns=HEADER), tmp_path / "out", trained_reading=clean.reading)
    assert (content(again), again.tasks) == (content(clean), clean.tasks)
    del inputs["smoker"]
    assert "smoker" not in record(prepare(pd.Series(inputs), tmp_path / "out", trained_reading=clean.reading), 1)
    assert "not measured: smoker" in caplog.text
    with pytest.raises(InputError, match=r"reads \(smoker\), and has others that it does not know \(smokes\)"):
        prepare(inputs | {"smokes": "never"}, tmp_path / "out", trained_reading=clean.reading)


def test_a_frames_fingerprint_follows_its_content():
    frame = pd.DataFrame(ROWS, columns=HEADER)
    assert source_fingerprint(frame) == source_fingerprint(frame.copy()) != source_fingerprint(frame.assign(died=0))


def test_with_no_times_a_row_sees_no_other_row_and_a_patient_has_one_split(tmp_path):
    rows = [{"id": n // 3, "dose (mg)": n, "event": n % 2} for n in range(90)]
    dataset = prepared(tmp_path, table(tmp_path, rows), id_column="id", target="event")
    assert all(len(rows) == 1 for _, rows in dataset.records())
    assert record(dataset, "4#2") == {"dose": (13, None, "mg")}
    assert labels(dataset, "event")[dataset.subject_id("4#2")] == [True]
    splits = dataset.patients().join(dataset.splits(), "subject_id").to_pandas().groupby("patient_id")["split"]
    assert (set(splits.size()), set(splits.nunique()), splits.first().nunique()) == ({3}, {1}, 3)


@pytest.mark.parametrize(
    ("column", "times", "asked"),
    [
        ("seen", ["13/01/2020", "20/02/2020"], ["2020-01-13 23:59:59", "2020-02-20 23:59:59"]),
        ("seen:days", [0, 2], ["2000-01-01 08:00", "2000-01-03 08:00"]),
    ],
)
def test_a_timed_row_is_asked_about_when_it_is_known(tmp_path, column, times, asked):
    rows = [{"id": 1, "seen": time, "pulse": 80 + n, "shock": n} for n, time in enumerate(times)]
    dataset = prepared(tmp_path, table(tmp_path, rows), id_column="id", target="shock", time_column=column)
    assert dataset.labels("shock")["prediction_time"].to_pylist() == [at(time) for time in asked]
    assert [(row["time"], row["numeric_value"]) for row in events(dataset)] == [(at(asked[0]), 80), (at(asked[1]), 81)]


def test_targets_of_every_kind_and_a_split_column(tmp_path):
    stages, stays = ["<30", ">30", "NO", "?"], [2, 7, 8, None]
    rows = [
        {"id": n, "x": 5, "back": stages[n], "LOS (days)": stays[n], "state": "ab"[n % 2], "site": "AABB"[n]}
        for n in range(4)
    ]
    flags = ["--id-column=id", "--target=back", "--target=LOS (days)>7", "--target=state=A", "--split-column=site=B"]
    CliRunner().invoke(app, ["prepare", str(table(tmp_path, rows)), f"--out={tmp_path / 'out'}", *flags])
    dataset = PreparedDataset(tmp_path / "out")
    assert {task: sum(labels(dataset, task).values(), []) for task in dataset.tasks} == {
        "back_under_30": [True, False, False],
        "back_over_30": [False, True, False],
        "back_NO": [False, False, True],
        "LOS": [False, False, True],
        "state": [True, False, True, False],
    }
    assert dataset.tasks["LOS"].question == "Will this patient's LOS be above 7 days?"
    assert set(descriptions(dataset)) == {"x"}
    assert dataset.labels("state", "held_out")["subject_id"].to_pylist() == [2, 3]
    assert len(dataset.prediction_points(dataset.tasks["LOS"])) == 4


def test_a_duration_keeps_its_censoring(tmp_path):
    follow_up = [(10, 1), (60, 1), (61, 1), (60, 0), (60, 0), (90, 0), (None, 0)]
    rows = [{"id": n, "x": 5, "months": months, "died": died} for n, (months, died) in enumerate(follow_up)]
    dataset = prepared(tmp_path, table(tmp_path, rows), id_column="id", target="died", duration="months:months")
    assert dataset.tasks["died"] == Task("died", "Will this patient die within 5 years?", horizon_hours=5 * 8766)
    assert labels(dataset, "died") == {0: [True], 1: [True], 2: [False], 3: [False], 4: [False], 5: [False]}
    stored = dataset.durations("died").to_pydict()
    assert list(zip(stored["hours"], stored["observed"], strict=True)) == [(m * 730.5, d) for m, d in follow_up[:6]]
    few = prepared(tmp_path, table(tmp_path, rows[:1]), trained_reading=dataset.reading)
    assert few.audit["tasks"]["died"]["skipped"]
    assert prepared(tmp_path, table(tmp_path, rows[:3]), trained_reading=dataset.reading).tasks == dataset.tasks
    extended = prepare(dataset, tmp_path / "extended", DataSettings(seed=1), questions={"died": "Dead in 5 years?"})
    assert extended.durations("died") == dataset.durations("died")


def test_censoring_does_not_inflate_the_share_of_yes(tmp_path):
    rng = np.random.default_rng(0)
    event, censored = rng.exponential(10, 20_000), rng.uniform(0, 8, 20_000)
    frame = pd.DataFrame({"x": 5, "years": np.minimum(event, censored), "died": event <= censored})
    flags = {"id_column": "row", "target": "died", "duration": "years:years"}
    dataset = prepare(frame, tmp_path / "out", **flags, horizon="5:years")
    counted = dataset.audit["tasks"]["died"]
    assert counted["positives"] / counted["cases"] == pytest.approx(1 - np.exp(-0.5), abs=0.015)
    assert counted["cases"] + sum(dataset.audit["remarks"].values()) == len(dataset.durations("died")) == len(frame)
    with pytest.raises(InputError, match="No case of died was followed for 10 years"):
        prepare(frame, tmp_path / "out", **flags, horizon="10:years")


def test_ids_and_leaks_are_named_together_until_they_are_dropped_or_allowed(tmp_path):
    rng = random.Random(0)
    rows = [
        {
            **{"id": n, "encounter_id": 7000 + 13 * n, "comment": f"note {n}", "followup_days": rng.randrange(9)},
            **{"cause": "heart" if n % 4 == 0 else "", "Score (points)": rng.random() + 2 * (n % 4 == 0)},
            **{"platelets": rng.randrange(100_000, 400_000), "died": n % 4 == 0},
        }
        for n in range(120)
    ]
    source, flags = table(tmp_path, rows), {"id_column": "id", "target": "died"}
    with pytest.raises(InputError) as refusal:
        prepare(source, tmp_path / "out", **flags)
    named = {line.split(":")[0].strip() for line in str(refusal.value).splitlines() if line.startswith("  ")}
    assert named == {"encounter_id", "comment", "followup_days", "cause", "Score (points)"}
    assert not (tmp_path / "out").exists()
    kept = ["Score (points)", "followup_days"]
    dataset = prepare(source, tmp_path / "out", **flags, ignore=sorted(named - set(kept)), allow=kept)
    assert set(descriptions(dataset)) == {"Score", "followup_days", "platelets"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"target": "dead"}, "has no column dead"),
        ({"ignore": "smokr"}, "no column smokr. Is it smoker"),
        ({"id_column": None}, "Give --id-column"),
        ({"target": "smoker=always"}, "needs two classes.*It holds: None, former, never"),
        ({"target": "smoker>2"}, "data row 1: smoker is 'never', which is no number"),
        ({"duration": "Age (years)"}, "with its unit"),
        ({"split_column": "smoker"}, "names the split 'former'"),
        ({"time_column": "smoker"}, "smoker is 'never', which is not a date"),
    ],
)
def test_a_wrong_flag_is_named(tmp_path, flags, message):
    with pytest.raises(InputError, match=message):
        prepare(pd.DataFrame(ROWS, columns=HEADER), tmp_path / "out", **FLAGS | flags)


def test_a_table_with_no_ids_and_then_with_a_row_of_totals(tmp_path):
    rows = [{"sex_male": n % 3 % 2, "died": n % 2} for n in range(12)]
    dataset = prepared(tmp_path, table(tmp_path, rows), id_column="row", target="died")
    assert record(dataset, 1) == {"COLUMN//sex_male": (0, None, None)}
    assert labels(dataset, "died") == {n + 1: [bool(n % 2)] for n in range(12)}
    with pytest.raises(InputError, match="It holds: 0, 1, 6"):
        prepared(tmp_path, table(tmp_path, [*rows, {"sex_male": 4, "died": 6}]), id_column="row", target="died")


@pytest.mark.parametrize(("count", "level"), [("150.250", "0,75"), ("150,250", "0.75")])
def test_one_columns_decimal_mark_settles_anothers_thousands(tmp_path, count, level):
    (tmp_path / "t.csv").write_text(f"id;count;level（g/L）;smoker\n1;{count};{level};ｎｅｖｅｒ.\n")
    read = record(prepared(tmp_path, tmp_path / "t.csv", id_column="id"), 1)
    assert read == {"count": (150_250, None, None), "level": (0.75, None, "g/L"), "smoker": (None, "never", None)}


def test_more_columns_than_are_judged_at_once(tmp_path):
    rows = [{"id": 1} | {f"g{n}": f"{n},5" if n % 100 == 1 else n for n in range(120)}]
    read = record(prepared(tmp_path, table(tmp_path, rows), id_column="id"), 1)
    assert read == {f"g{n}": (n + 0.5 * (n % 100 == 1), None, None) for n in range(120)}


def test_headers_and_cells_stay_text(tmp_path):
    odd = "a'); DROP TABLE dictionary; -- \"|{0}"
    rows = [{"id": n, odd: f"it's {odd}", "7": n, "Age > 65": n} for n in range(2)]
    dataset = prepared(tmp_path, table(tmp_path, rows), id_column="id", target="Age > 65")
    assert record(dataset, 1) == {odd: (None, f"it's {odd}", None), "7": (1, None, None)}


def test_units_questions_and_icd_codes_from_their_spelling():
    headers = ["Temp [°C]", "Urea, mmol/L", "creatinine_mg_dl", "Pressure (systolic)", "Smoker (yes/no)", "Sex (1=m)"]
    assert [split_unit(header)[1] for header in headers] == ["°C", "mmol/L", "mg/dL", None, None, None]
    names = ["In-hospital_death", "readmitted", "heart_failure", "y"]
    assert [question_about(Condition(name), name).removeprefix("Will this patient ") for name in names] == [
        *("die in hospital", "be readmitted", "have heart failure", "have the outcome")
    ]
    assert icd_codes(["I10; e11.9", "E880.9", "401.9, I10", "none"], "ICD") == {
        "I10; e11.9": ["ICD10CM/I10", "ICD10CM/E11.9"],
        "E880.9": ["ICD9CM/E880.9"],
        "401.9, I10": ["ICD9CM/401.9", "ICD10CM/I10"],
        "none": [],
    }


def test_nhanes_with_flags_alone(tmp_path):
    source = open_data("nhanes") / "participants.csv.gz"
    flags = {"id_column": "participant_id", "target": "died", "duration": "followup_months:months"}
    dataset, raw = prepared(tmp_path, source, **flags, ignore=["survey", "cause_of_death"]), pd.read_csv(source)
    assert dataset.tasks["died"].question == "Will this patient die within 5 years?"
    early = ((raw["died"] == 1) & (raw["followup_months"] <= 60)).set_axis(raw["participant_id"])
    given = dataset.labels("died").to_pandas().set_index("subject_id")["boolean_value"]
    assert (given == early[given.index]).all()
    followed = early[(raw["survey"] <= 2013).to_numpy()]
    assert given.mean() == pytest.approx(followed.mean(), abs=0.003)
    inputs = raw.drop(columns=["participant_id", "survey", "followup_months", "died", "cause_of_death"])
    assert dataset.audit["events"] == inputs.notna().sum().sum()
    assert len(dataset.durations("died")) == len(raw)
