"""A source is open only on proof, and the user's word cannot open a credentialed one."""

import shutil

import pytest

from modeling_tests.data.sources import from_omop, from_table, open_data, prepared, stay, visit, write_csv, write_tables
from transformers_gloc.data.provenance import strictest
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError

STAY = stay(1, "2024-01-01 08:00", "2024-01-05 08:00")
SHIFTED = stay(1, "2150-01-01 08:00", "2150-01-05 08:00")


def test_the_strictest_terms_win():
    assert strictest("simulated", "open") == "open"
    assert strictest("open", "public domain") == "unknown"
    assert strictest("credentialed", "unknown") == "credentialed"


def test_a_simulation_is_simulated_until_a_table_is_exchanged(tmp_path):
    simulate(hospital := tmp_path / "hospital", 20)
    assert prepared(tmp_path, hospital).terms == "simulated"
    write_tables(hospital, visit_occurrence=[visit(1, "2024-01-01", "2024-01-05")])
    assert prepared(tmp_path, hospital).terms == "unknown"


def test_the_user_settles_unknown_terms_also_for_a_prepared_dataset(tmp_path):
    dataset = from_table(tmp_path, STAY)
    assert dataset.terms == "unknown"
    stated = prepared(tmp_path, dataset.path, terms="open", credit="A registry, CC BY 4.0.")
    assert (stated.terms, stated.origin.credit) == ("open", "A registry, CC BY 4.0.")
    assert prepared(tmp_path, stated.path, terms="simulated").terms == "open"


def test_mimic_is_known_by_its_dates_in_any_format_and_cannot_be_declared_open(tmp_path):
    assert from_omop(tmp_path, visit_occurrence=[visit(1, "2150-01-01", "2150-01-05")]).terms == "credentialed"
    dataset = from_table(tmp_path, SHIFTED)
    assert (dataset.origin.title, dataset.terms) == ("MIMIC", "credentialed")
    with pytest.raises(InputError, match="cannot be set to open"):
        from_table(tmp_path, SHIFTED, terms="open")
    with pytest.raises(InputError, match="cannot be set to simulated"):
        prepared(tmp_path, dataset.path, terms="simulated")


@pytest.mark.parametrize(
    ("name", "terms"),
    [("mimic-iv-demo", "credentialed"), ("EHRSHOT_MEDS", "credentialed"), ("physionet2012", "unknown")],
)
def test_a_name_never_opens_a_source(tmp_path, name, terms):
    assert prepared(tmp_path, write_tables(tmp_path / name, events=STAY)).terms == terms


def test_records_in_the_layout_of_the_challenge_are_not_the_challenge(tmp_path):
    (folder := tmp_path / "physionet2012" / "set-a").mkdir(parents=True)
    (folder / "1.txt").write_text("Time,Parameter,Value\n00:00,RecordID,1\n00:10,HR,80\n")
    assert prepared(tmp_path, folder.parent).terms == "unknown"


def test_the_demo_is_open_under_any_name_but_not_with_one_more_patient_a_note_or_outside_labels(tmp_path):
    (folder := tmp_path / "records").mkdir()
    for table in ("patients", "admissions"):
        shutil.copyfile(open_data("mimic-iv-demo") / "hosp" / f"{table}.csv.gz", folder / f"{table}.csv.gz")
    demo = prepared(tmp_path, folder)
    assert demo.terms == "open" and "ODbL" in demo.origin.credit

    labels = write_csv(tmp_path / "labels.csv", demo.labels("long_stay").to_pylist())
    assert prepared(tmp_path, demo.path, labels={"own": labels}).terms == "unknown"
    assert prepared(tmp_path, demo.path, labels={"own": labels}, terms="open").origin == demo.origin

    note = {"subject_id": demo.splits()["subject_id"][0], "charttime": "2150-01-01 08:00", "text": "Went home."}
    assert prepared(tmp_path, folder, notes=write_csv(tmp_path / "discharge.csv", [note])).terms == "credentialed"
    patient = {"subject_id": 1, "gender": "F", "anchor_age": 50, "anchor_year": 2150, "dod": None}
    write_tables(folder, patients_2=[patient])
    assert prepared(tmp_path, folder).terms == "credentialed"
