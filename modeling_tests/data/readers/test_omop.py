import gzip

import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq
import pytest

from modeling_tests.data.sources import (
    descriptions,
    events,
    from_omop,
    person,
    prepared,
    row,
    spans,
    visit,
    write_csv,
    write_tables,
)
from transformers_gloc.errors import InputError

TIME = "2020-01-02 08:00"
VISITS = [visit(1, "2020-01-01 10:00", "2020-01-05 10:00", visit_occurrence_id=1)]
ATHENA = """concept_id\tconcept_name\tdomain_id\tvocabulary_id\tconcept_code\tvalid_start_date
1\t"Needle 1 inch\tDevice\tLocal\tN1\t19700101
2\tSodium [Moles/volume] in Serum\tMeasurement\tLocal\tNA\t19700101
2\tListed again\tMeasurement\tLocal\tNA\t19700101
3\tmillimole per liter\tUnit\tUCUM\tmmol/L\t19700101
4\tTubing 2" long\tDevice\tLocal\tT2\t19700101
5\tPsychiatric ward\tVisit\tLocal\tPSY\t19700101
6\tElectrolyte\tMeasurement\tLocal\tEL\t19700101
7\tPositive\tMeas Value\tLocal\tPOS\t19700101
8\tSepsis with MCC\tObservation\tDRG\t871\t19700101
"""


def test_an_athena_vocabulary_in_another_folder(tmp_path):
    (tmp_path / "athena").mkdir()
    (tmp_path / "athena" / "CONCEPT.csv").write_text(ATHENA)
    ancestry = "ancestor_concept_id\tdescendant_concept_id\tmin_levels_of_separation\n9201\t5\t1\n6\t2\t1\n"
    (tmp_path / "athena" / "CONCEPT_ANCESTOR.csv").write_text(ancestry)
    result = {"value_as_number": 131, "unit_concept_id": 3, "range_low": 135, "range_high": 145}
    dataset = from_omop(
        tmp_path,
        {"vocabulary": tmp_path / "athena"},
        visit_occurrence=[visit(1, "2020-01-01 10:00", "2020-01-05 10:00", 5)],
        measurement=[
            row("measurement", 1, TIME, "x", measurement_concept_id=2, **result),
            row("measurement", 1, TIME, "x", measurement_concept_id=1, value_as_concept_id=7),
            row("measurement", 1, TIME, "x", measurement_source_concept_id=4),
        ],
        observation=[row("observation", 1, TIME, "x", observation_concept_id=8)],
    )
    named = descriptions(dataset)
    assert [named[f"Local/{code}"] for code in ("N1", "NA", "T2")] == [
        '"Needle 1 inch',
        "Sodium in Serum",
        'Tubing 2" long',
    ]
    (sodium,) = events(dataset, "Local/NA")
    assert [sodium[name] for name in ("numeric_value", "unit", "range_low", "range_high")] == [131, "mmol/L", 135, 145]
    assert events(dataset, "Local/N1")[0]["text_value"] == "Positive"
    assert str(events(dataset, "DRG/871")[0]["time"]) == spans(dataset, 1)[0][1]
    assert {code["code"]: code["parent_codes"] for code in dataset.codes().to_pylist()}["Local/NA"] == ["Local/EL"]


def test_without_a_vocabulary_rows_are_named_by_their_source_code(tmp_path):
    icd = ["01882", "1882", "4019   ", "401.9", "I10", "E88.09", "E880.9"]
    dataset = from_omop(
        tmp_path,
        condition_occurrence=[
            *(row("condition", 1, TIME, code) for code in icd),
            row("condition", 1, TIME, "E8809", condition_source_concept_id=44820000),
            row("condition", 1, TIME, "E8809", condition_source_concept_id=35207000),
        ],
        measurement=[
            row("measurement", 1, TIME, "NA"),
            row("measurement", 1, TIME, "Temp", value_as_number=37, unit_source_value="°C"),
            row("measurement", 1, TIME, "Temp", value_as_number=99, unit_source_value="°F"),
            row("measurement", 1, TIME, "Potassium", measurement_concept_id=3023103),
        ],
    )
    conditions = [found["code"] for found in events(dataset) if found["source_table"] == "condition_occurrence"]
    twice = ["ICD10CM/E88.09", "ICD9CM/401.9", "ICD9CM/E880.9"]
    assert conditions == sorted(["ICD10CM/I10", "ICD9CM/018.82", "ICD9CM/188.2", *twice, *twice])
    named = descriptions(dataset)
    assert named["ICD10CM/I10"] == "Essential (primary) hypertension"
    assert (named["MEASUREMENT//NA"], named["OMOP/3023103"]) == ("NA", "Potassium")
    assert [found["unit"] for found in events(dataset, "MEASUREMENT//Temp")] == ["°C", "°C"]
    assert dataset.audit["rows"]["dropped"] == {}


def test_a_person_listed_twice(tmp_path):
    people = [person(1), person("1.0", 1960, 8507), person(2), person(2)]
    dataset = from_omop(tmp_path, person=people, visit_occurrence=VISITS)
    codes = [found["code"] for found in events(dataset) if found["subject_id"] == 1]
    assert codes == ["GENDER//F", "MEDS_BIRTH", "HOSPITAL_ADMISSION", "Visit/IP", "HOSPITAL_DISCHARGE"]
    assert dataset.audit["tables"]["person"]["dropped"] == {
        "birth, sex or death listed twice": 1,
        "birth, sex or death listed twice, in conflict": 1,
    }
    assert dataset.audit["remarks"]["patients listed twice with a different sex"] == 1


def test_notes_give_the_hospital_course_and_no_events(tmp_path):
    text = 'History: "old".\nBrief Hospital Course:\nSeptic.\nACTIVE ISSUES:\n# AKI\n\nMedications on Admission:\nNone'
    note = {"person_id": 1, "note_date": "2020-01-05", "note_title": "Discharge summary", "note_text": text}
    dataset = from_omop(tmp_path, visit_occurrence=VISITS, note=[note, {**note, "note_title": "Progress"}])
    assert dataset.stays()["hospital_course"].to_pylist() == ["Septic.\nACTIVE ISSUES:\n# AKI"]
    assert dataset.audit["tables"]["note"]["dropped"] == {"not a discharge summary": 1}
    assert "note" not in {found["source_table"] for found in events(dataset)}


def test_a_table_may_be_any_kind_of_file_or_a_folder(tmp_path):
    labs = [row("measurement", 1, TIME, name, value_as_number=number) for number, name in enumerate("abc")]
    plain = write_tables(tmp_path / "plain", person=[person(1)], visit_occurrence=VISITS, measurement=labs)
    mixed = tmp_path / "mixed"
    write_csv(mixed / "Measurement" / "part-0.csv", labs[:2])
    write_csv(mixed / "Measurement" / "part-1.csv", [dict(reversed(labs[2].items()))])
    (mixed / "Measurement" / "_SUCCESS").touch()
    (mixed / "PERSON.CSV.GZ").write_bytes(gzip.compress((plain / "person.csv").read_bytes().upper()))
    pq.write_table(arrow_csv.read_csv(plain / "visit_occurrence.csv"), mixed / "visit_occurrence.parquet")
    assert events(prepared(tmp_path, mixed)) == events(prepared(tmp_path, plain))
    write_csv(mixed / "old" / "person.csv", [person(1)])
    with pytest.raises(InputError, match="Table person is in both"):
        prepared(tmp_path, mixed)


def test_what_an_incomplete_export_lacks_is_said(tmp_path):
    people = [person(1), person("Total", 23568, 0)]
    billed = row("condition", 1, TIME, "I10", condition_type_concept_id=32821)
    dataset = from_omop(tmp_path, person=people, condition_occurrence=[billed])
    assert dataset.splits()["subject_id"].to_pylist() == [1]
    assert dataset.audit["remarks"] == {
        "billed codes that may be known too early, as the source has no visits to time them by": 1,
        "patients with no event left": 1,
    }
