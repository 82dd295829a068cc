"""FHIR R4, on one hand-made export, and on the same export as people save it."""

import gzip
import json

import pytest

from modeling_tests.data.sources import (
    coded,
    descriptions,
    events,
    from_fhir,
    labels,
    prepared,
    resource,
    spans,
    times,
)
from transformers_gloc.errors import InputError

LOINC, RXNORM = "http://loinc.org", "http://www.nlm.nih.gov/research/umls/rxnorm"
SECRETS = ("Okonkwo", "Larch Lane", "5550142")


def stamp(day, hour=10):
    return f"2020-01-{day:02}T{hour:02}:00:00-05:00"


def utc(day, hour=10):
    return f"2020-01-{day:02} {hour + 5:02}:00:00"


def encounter(patient, name, first, last, kind="IMP", left="home", **more):
    fields = {"class": {"code": kind}, "period": {"start": stamp(first), "end": stamp(last)}}
    ending = {"hospitalization": {"dischargeDisposition": coded(left)}} if left else {}
    return resource("Encounter", patient, id=name, **fields, **ending, **more)


def observation(code, **more):
    return resource("Observation", 1, "a", code=coded(code, LOINC), **{"effectiveDateTime": stamp(2), **more})


def condition(code, **more):
    return resource("Condition", 1, "a", code=coded(code, "http://hl7.org/fhir/sid/icd-10-cm"), **more)


def drug(kind, code, **more):
    return resource(kind, 1, medicationCodeableConcept=coded(code, RXNORM), **more)


def quantity(value, **more):
    return {"valueQuantity": {"value": value, "unit": "mmol/L", **more}}


PATIENT = {"resourceType": "Patient", "gender": "female", "birthDate": "1950", "name": [{"family": SECRETS[0]}]}
EXPORT = [
    *({**PATIENT, "id": str(number), "address": [{"line": [SECRETS[1]]}]} for number in (1, 2, 3)),
    {**PATIENT, "id": "4", "deceasedBoolean": True},
    encounter(1, "a", 1, 9),
    encounter(1, "icu", 2, 10, "ACUTE", None, partOf={"reference": "Encounter/a"}),
    encounter(1, "called off", 20, 25, status="cancelled"),
    encounter(2, "b", 1, 4, "EMER", "exp"),
    encounter(3, "c", 1, 4, status="in-progress"),
    encounter(4, "d", 1, 4, left=None),
    observation("2951-2", issued=stamp(2, 12), referenceRange=[{"low": {"value": 135}}], **quantity(131)),
    observation("2524-7", **quantity(15, comparator=">")),
    observation("85354-9", component=[{"code": coded(code, LOINC), **quantity(80)} for code in ("8480-6", "8462-4")]),
    observation("wrong", status="entered-in-error", **quantity(1)),
    observation("taken-back", id="x", status="entered-in-error", meta={"lastUpdated": stamp(5)}),
    observation("taken-back", id="x", status="final", meta={"lastUpdated": stamp(3)}, **quantity(1)),
    observation("nitrite", valueString="Negative."),
    observation("remark", valueString=f"Ring {SECRETS[0]} on {SECRETS[2]}"),
    observation("56799-0", valueString=SECRETS[1]),
    observation("dated", effectiveDateTime="2020-01-03"),
    condition("A41.9"),
    condition("I50.9", onsetDateTime="2015-03"),
    condition("I10", recordedDate=stamp(1), category=[coded("problem-list-item")]),
    condition("I21.9", recordedDate=stamp(2), verificationStatus=coded("refuted")),
    resource(
        "Procedure", 1, "icu", code=coded("96.04", "http://hl7.org/fhir/sid/icd-9-cm"), performedDateTime=stamp(2)
    ),
    resource("Procedure", 1, code=coded("line"), performedPeriod={"start": stamp(3), "end": stamp(4)}),
    resource("MedicationRequest", 1, medicationReference={"reference": "Medication/m"}, authoredOn=stamp(2)),
    {"resourceType": "Medication", "id": "m", "code": coded("11289", RXNORM, "Warfarin")},
    drug("MedicationRequest", "never", doNotPerform=True, authoredOn=stamp(2)),
    drug("MedicationAdministration", "drip", effectivePeriod={"start": stamp(2), "end": stamp(3)}),
    drug("MedicationAdministration", "withheld", status="not-done", effectiveDateTime=stamp(2)),
    drug("MedicationStatement", "at-home", effectiveDateTime="2010", dateAsserted=stamp(3)),
    {"resourceType": "Practitioner", "id": "p", "name": [{"family": SECRETS[0]}]},
]


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    return from_fhir(tmp_path_factory.mktemp("fhir"), EXPORT)


def test_encounters_make_stays(hospital):
    assert hospital.source_format == "fhir"
    assert (spans(hospital, 1), spans(hospital, 3)) == ([(utc(1), utc(9))], [(utc(1), "None")])
    assert labels(hospital, "mortality") == {1: [False], 2: [True]}
    assert hospital.audit["tasks"]["mortality"]["flow"]["excluded"] == {
        "stay still open": 1,
        "not known whether the patient left alive": 1,
    }


def test_events_are_known_when_they_could_be(hospital):
    expected = {
        "LOINC/2951-2": utc(2, 12),
        "LOINC/dated": "2020-01-04 04:59:59",
        **dict.fromkeys(["ICD10CM/A41.9", "ICD10CM/I50.9", "ICD9Proc/96.04"], utc(9)),
        "ICD10CM/I10": utc(1),
        **dict.fromkeys(["LOINC/8480-6", "LOINC/8462-4", "RxNorm/11289", "RxNorm/drip"], utc(2)),
        **dict.fromkeys(["local/line", "RxNorm/at-home"], utc(3)),
    }
    assert {code: times(hospital)[code] for code in expected} == expected


def test_results_and_names(hospital):
    def result(code):
        return [events(hospital, code)[0][name] for name in ("numeric_value", "text_value", "unit", "range_low")]

    assert result("LOINC/2951-2") == [131, None, "mmol/L", 135]
    assert result("LOINC/2524-7") == [15, ">15", "mmol/L", None]
    assert result("LOINC/nitrite")[1] == "NEGATIVE"
    assert descriptions(hospital)["RxNorm/11289"] == "Warfarin"


def test_what_did_not_happen_is_dropped_and_counted(hospital):
    assert hospital.audit["rows"]["dropped"] == {
        "status is cancelled": 1,
        "status is entered-in-error": 2,
        "status is refuted": 1,
        "status is not-done": 1,
        "not an order to give a drug": 1,
        "listed again, or in a later version": 1,
        "names or locates someone": 1,
    }
    assert hospital.audit["remarks"]["resources not read (Practitioner)"] == 1


def test_names_and_addresses_stay_out(hospital):
    written = f"{events(hospital)} {descriptions(hospital)} {hospital.audit}".lower()
    assert "loinc/remark" in written
    assert not [secret for secret in SECRETS if secret.lower() in written]


def as_bundle():
    """References go by `fullUrl`, as in a transaction."""
    text = json.dumps(
        [
            {"fullUrl": f"urn:uuid:{each['resourceType']}-{each.get('id', f'new{number}')}", "resource": each}
            for number, each in enumerate(EXPORT)
        ]
    )
    for kind in ("Patient", "Encounter", "Medication"):
        text = text.replace(f'"{kind}/', f'"urn:uuid:{kind}-')
    return json.dumps({"resourceType": "Bundle", "entry": json.loads(text)}, indent=2)


LINES = "\n".join(map(json.dumps, EXPORT))


@pytest.mark.parametrize(
    "files",
    [
        {"patients.json.gz": gzip.compress(as_bundle().encode())},
        {
            "EXPORT.NDJSON": (
                "\ufeff\n" + LINES.replace("\n", "\r\n\r\n").replace('"Condition"', '"condition "')
            ).encode(),
            "manifest.json": b'{"output": []}',
            "again.ndjson": LINES.replace('"Patient/1"', '"https://host/fhir/Patient/1/_history/2"')
            .splitlines()[4]
            .encode(),
        },
    ],
)
def test_ways_of_saving_an_export(tmp_path, hospital, files):
    (tmp_path / "export").mkdir()
    for name, content in files.items():
        (tmp_path / "export" / name).write_bytes(content)

    def found(dataset):
        return sorted(str(row | {"source_row": 0}) for row in events(dataset))

    assert found(prepared(tmp_path, tmp_path / "export")) == found(hospital)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINES[:-9], f"line {len(EXPORT)}: this is not JSON"),
        (LINES.replace("2015-03", "03/04/2015"), "Condition: '03/04/2015' is not a time"),
        (LINES.replace('{"code": "IMP"}', '[{"code": "IMP"}]'), "line 5: a field of this Encounter has another type"),
        (LINES.replace(stamp(3), stamp(3)[:19]), "setting time_zone"),
        ('{"resourceType": "Organization"}', "none of the resources that are read"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "export.ndjson").write_text(text)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path, tmp_path / "export.ndjson")
