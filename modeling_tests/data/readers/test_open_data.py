"""The open datasets, against counts made independently of this package."""

from datetime import date, timedelta

import meds
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from modeling_tests.data.sources import open_data, prepared


def counts(dataset, task):
    return dataset.audit["tasks"][task]["cases"], dataset.audit["tasks"][task]["positives"]


@pytest.mark.parametrize(
    ("name", "stays", "long_enough", "long", "discharges", "readmissions", "billed"),
    [
        ("mimic-iv-demo", 271, 218, 94, 256, 49, 4506),
        ("mimic-iv-demo-meds-rebuilt", 271, 218, 94, 256, 49, 4506),
        ("mimic-iv-demo-fhir", 271, 218, 94, 256, 49, 5051),
        ("mimic-iv-demo-omop", 245, 221, 97, 231, 46, 3833),
    ],
)
def test_the_four_forms_of_the_mimic_demo(tmp_path, name, stays, long_enough, long, discharges, readmissions, billed):
    dataset = prepared(tmp_path, open_data(name), end_of_source=date(2300, 1, 1))
    assert dataset.terms == "open" and "ODbL" in dataset.origin.credit
    assert len(dataset.stays()) == stays
    assert counts(dataset, "mortality") == (long_enough, 13)
    assert counts(dataset, "long_stay") == (long_enough, long)
    assert counts(dataset, "readmission") == (discharges, readmissions)

    events = pq.read_table(dataset.event_files)
    meds.DataSchema.validate(events)
    if "omop" in name:
        source = pc.field("source_table") == "condition_occurrence"
        lines = (open_data(name) / "1_omop_data_csv" / "condition_occurrence.csv").read_text().splitlines()
        diagnoses = events.filter(
            source & pc.field("source_row").isin([n for n, line in enumerate(lines) if ",32821," in line])
        )
    else:
        diagnoses = events.filter(pc.match_substring_regex(events["code"], r"^ICD\d+CM/"))
    assert len(diagnoses) == billed
    for found in diagnoses.select(["subject_id", "time"]).join(dataset.stays(), "subject_id").to_pylist():
        if found["end"] - found["start"] > timedelta(hours=24):
            assert not found["start"] <= found["time"] < found["end"]


def test_physionet_2012(tmp_path):
    dataset = prepared(tmp_path, open_data("physionet2012"))
    assert dataset.terms == "open" and "ODC-By" in dataset.origin.credit
    assert counts(dataset, "mortality") == (8000, 554 + 568)
    assert dataset.audit["tasks"]["mortality"]["splits"]["held_out"]["positives"] == 568
    assert dataset.audit["splits"]["subjects"]["tuning"] == pytest.approx(500, abs=60)
    assert len(set(dataset.codes()["description"].to_pylist())) == len(dataset.codes())


@pytest.mark.parametrize(
    ("name", "patients"), [("synthea27nj-omop", 28), ("synthea-fhir", 8), ("claims", 58460), ("mimic-iv-demo-meds", 20)]
)
def test_other_sources_need_no_options(tmp_path, name, patients):
    dataset = prepared(tmp_path, open_data(name))
    assert dataset.audit["subjects"] == patients
    assert dataset.terms == ("open" if "mimic" in name else "unknown")
    assert dataset.audit["rows"]["kept"] > 0.99 * dataset.audit["rows"]["read"]
    meds.DataSchema.validate(pq.read_table(dataset.event_files))
