"""Any set of tables, by a mapping file, and the draft that `gloc map` makes of one."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modeling_tests.data.sources import (
    at,
    descriptions,
    events,
    labels,
    prepared,
    spans,
    times,
    write_csv,
    write_tables,
)
from transformers_gloc.data.drafting import draft_mapping
from transformers_gloc.errors import InputError

WAREHOUSE = """
id: mrn
tables:
  people: {birth: dob, sex: {column: sex, female: 2, male: 1}, split: part}
  encounters:
    visit: encounter_id
    time: admitted
    stay: {start: admitted, end: discharged, died: disposition=Expired}
    columns: {route: {name: Admission route, values: {1: emergency}}}
  labs:
    visit: encounter_id
    time: minutes:minutes
    known: result_time
    where: status!=cancelled
    code: item_id
    dictionary: {table: items, code: item_id, name: label}
    value: value
    unit: unit
  diagnoses: {visit: encounter_id, code: icd_code, system: ICD, billed: true}
  drugs: {time: given, end: days:days, code: drug, type: drug}
"""


@pytest.fixture
def warehouse(tmp_path):
    def stay(number, mrn, end, disposition):
        times = {"admitted": "2024-03-01 09:00", "discharged": end}
        return {"encounter_id": number, "mrn": mrn, **times, "disposition": disposition, "route": 1}

    def lab(number, value, status="final"):
        timed = {"minutes": 60, "result_time": "2024-03-01 12:30"}
        return {"encounter_id": number, **timed, "item_id": 7, "value": value, "unit": "mmol/L", "status": status}

    return write_tables(
        tmp_path / "warehouse",
        people=[
            {"mrn": n, "dob": "1950-02-13", "sex": 1 + n % 2, "part": "Test" if n == 3 else "train"} for n in (1, 2, 3)
        ],
        encounters=[
            stay(10, 1, "2024-03-09 10:00", "Home"),
            stay(20, 2, "2024-03-04 10:00", "Expired"),
            stay(30, 3, "2024-03-04 10:00", ""),
        ],
        labs=[lab(10, 4.5), lab(20, 9, "cancelled"), lab(99, 1), lab(30, 2.5)],
        items=[{"item_id": 7, "label": "Lactate"}],
        diagnoses=[{"encounter_id": 10, "icd_code": "I509"}],
        drugs=[{"mrn": 1, "given": "2024-03-02", "days": 3, "drug": "Furosemide"}],
    )


def mapped(source, text):
    (file := source.with_name("mapping.yaml")).write_text(text)
    return prepared(source.parent, source, mapping=file)


def test_a_warehouse_feeds_the_common_rules(warehouse):
    dataset = mapped(warehouse, WAREHOUSE)
    assert spans(dataset, 1) == [("2024-03-01 09:00:00", "2024-03-09 10:00:00")]
    assert labels(dataset, "mortality") == {1: [False], 2: [True]}
    known = times(dataset)
    assert known["LABS//7"] == "2024-03-01 12:30:00"
    assert known["ICD10CM/I50.9"] == "2024-03-09 10:00:00"
    [drug] = events(dataset, "DRUGS//Furosemide")
    assert (drug["time"], drug["end"]) == (at("2024-03-02 23:59:59"), at("2024-03-05 23:59:59"))
    assert [(row["subject_id"], row["numeric_value"]) for row in events(dataset, "LABS//7")] == [(1, 4.5), (3, 2.5)]
    assert [row["subject_id"] for row in events(dataset, "GENDER//F")] == [1, 3]
    assert {row["text_value"] for row in events(dataset, "Admission route")} == {"emergency"}
    assert descriptions(dataset).items() >= {"LABS//7": "Lactate", "DRUGS//Furosemide": "Furosemide"}.items()
    assert dataset.audit["tables"]["labs"] == {
        "read": 4,
        "kept": 2,
        "moved": {"result, to the time that it was stored": 2},
        "dropped": {"not status!=cancelled": 1, "visit not among the stays": 1},
    }
    assert dataset.labels("long_stay", "held_out")["subject_id"].to_pylist() == [3]


def test_the_mapping_that_a_model_keeps_reads_the_same_and_names_no_patient(warehouse):
    dataset = mapped(warehouse, WAREHOUSE.replace("split: part", "split: part, where: mrn!=987654"))
    assert "987654" not in str(dataset.reading)
    assert events(prepared(warehouse.parent, warehouse, trained_reading=dataset.reading)) == events(dataset)
    with pytest.raises(InputError, match="that the model was trained on .people, encounters"):
        prepared(warehouse.parent, warehouse / "people.csv", trained_reading=dataset.reading)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("value: value", "value: valeu", "Table labs has no column valeu. Is it value"),
        ("value: value", "valeu: value", "tables.labs.valeu: there is no such key"),
        ("unit: unit", "value: unit", "value is given twice"),
        ("table: items", "table: item", "names table item, which the source does not have"),
        ("name: label", "name: title", "Table items has no column title"),
        ("time: given, end: days:days, ", "", "table drugs needs `time`"),
        ("time: given", "time: days:days", "table drugs has an offset or an age, but no date"),
        ("time: given", "time: drug", r"drugs.csv, data row 1: drug is 'Furosemide', which is not a date"),
        ("{column: sex, female: 2, male: 1}", "sex", "Table people: sex holds no F or M"),
    ],
)
def test_a_mistake_names_its_table_and_column(warehouse, right, wrong, message):
    with pytest.raises(InputError, match=message):
        mapped(warehouse, WAREHOUSE.replace(right, wrong))


def test_a_draft_reads_the_warehouse_and_leaves_out_outcomes(warehouse):
    draft_mapping(warehouse, file := warehouse.with_name("draft.yaml"))
    dataset = prepared(warehouse.parent, warehouse, mapping=file)
    assert spans(dataset, 1) == [("2024-03-01 09:00:00", "2024-03-09 10:00:00")]
    assert times(dataset).items() >= {"LABS//7": "2024-03-01 12:30:00", "ICD10CM/I50.9": "2024-03-09 10:00:00"}.items()
    assert descriptions(dataset)["LABS//7"] == "Lactate"
    assert dataset.audit["columns"]["encounters"]["disposition"] == "ignored"
    with pytest.raises(InputError, match="exists"):
        draft_mapping(warehouse, file)


def test_a_column_of_lists_in_parquet_is_drafted_and_read(tmp_path):
    (source := tmp_path / "source").mkdir()
    rows = [{"id": n, "icd_codes": ["I50.9", "E11.9"][: n % 3], "extra": {"a": n}} for n in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), source / "people.parquet")
    draft_mapping(source, tmp_path / "draft.yaml")
    (file := tmp_path / "m.yaml").write_text("id: id\ntables:\n  people: {code: icd_codes, system: ICD10CM}")
    codes = [row["code"] for row in events(prepared(tmp_path, source, mapping=file))]
    assert sorted(codes) == ["ICD10CM/E11.9"] * 3 + ["ICD10CM/I50.9"] * 6


def test_tables_with_no_times_and_the_users_own_splits(tmp_path):
    people = [{"id": n, "Weight (kg)": 70, "died": n % 2} for n in range(6)]
    drugs = [{"id": n, "ndc": 5, "drug": "Aspirin" if n else "call 555 0100"} for n in range(6)]
    (file := tmp_path / "m.yaml").write_text(
        "id: id\ntables:\n  people: {columns: all, labels: {died: died}}\n  drugs: {code: ndc, name: drug}"
    )
    splits = write_csv(
        tmp_path / "splits.csv", [{"subject_id": 1, "split": "held-out"}, {"subject_id": 2, "split": "val"}]
    )
    dataset = prepared(tmp_path, write_tables(tmp_path / "s", people=people, drugs=drugs), mapping=file, splits=splits)
    assert descriptions(dataset) == {"DRUGS//5": "Aspirin", "Weight": "Weight"}
    assert {row["time"] for row in events(dataset)} == set(dataset.labels("died")["prediction_time"].to_pylist())
    assert dataset.splits()["split"].to_pylist() == ["train", "held_out", "tuning", "train", "train", "train"]
