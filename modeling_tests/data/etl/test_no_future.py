"""Whatever is added or changed after the prediction time, the events known by then stay the same."""

import random
from datetime import datetime, timedelta

import pytest

from modeling_tests.data.sources import coded, death, event, from_fhir, from_omop, from_table, resource, row, visit

ADMITTED = datetime(2021, 3, 1, 9, 30)
CUT = ADMITTED + timedelta(hours=24)
PATIENTS = range(40)


def moment(rng, start, end, dated=False):
    time = start + timedelta(minutes=rng.randrange(1, int((end - start).total_seconds() // 60)))
    return str(time.date() if dated and rng.random() < 0.4 else time)


def timeline(patient, seed, future):
    """Stays and rows. `future` draws everything that is not known at `CUT`, however early it is stamped."""
    past, rng = random.Random(f"{seed} {patient}"), random.Random(f"{seed} {patient} {future}")
    earlier = ADMITTED - timedelta(days=past.randrange(10, 90))
    end = None if rng.random() < 0.2 else CUT + timedelta(hours=rng.randrange(1, 300))
    stays = [(1, earlier, earlier + timedelta(days=4)), (2, ADMITTED, end)]
    if end and rng.random() < 0.6:
        back = end + timedelta(hours=rng.choice([-0.5, 2, 23, 25, 400]))
        stays.append((3, back, back + timedelta(days=3)))
    rows = [("billed", str(earlier), "earlier", 1, None)]
    for draw, start, stop in ((past, earlier, CUT), (rng, CUT, CUT + timedelta(days=30))):
        for kind in ("measurement", "procedure", "drug"):
            for _ in range(draw.randrange(1, 6)):
                time = moment(draw, start, stop, dated=kind != "measurement")
                rows.append((kind, time, f"item {draw.randrange(5)}", None, draw.random()))
    for _ in range(rng.randrange(4)):
        rows.append(("billed", moment(rng, ADMITTED, CUT, True), f"bill {rng.random()}", rng.choice([2, None]), None))
        stamp = rng.choice([ADMITTED, ADMITTED.date()])
        rows.append(("final", str(stamp), f"diagnosis {rng.random()}", rng.choice([2, None]), None))
    rng.shuffle(rows)
    return stays, rows, moment(rng, CUT, CUT + timedelta(days=9), True) if rng.random() < 0.4 else None


def as_omop(tmp_path, seed, future):
    names = {"measurement": "measurement", "procedure": "procedure_occurrence", "drug": "drug_exposure"}
    tables = {name: [] for name in (*names.values(), "visit_occurrence", "condition_occurrence", "death")}
    for patient in PATIENTS:
        stays, rows, died = timeline(patient, seed, future)
        for number, start, end in stays:
            left = {"visit_occurrence_id": number, "discharged_to_concept_id": 4216643 if died and number > 1 else 0}
            tables["visit_occurrence"].append(visit(patient, str(start), end and str(end), **left))
        for kind, time, name, number, value in rows:
            more = {"visit_occurrence_id": number, "value_as_number": value}
            if kind not in names:
                more["condition_type_concept_id"] = 32821 if kind == "billed" else 32817
            stem = kind if kind in names else "condition"
            tables[names.get(kind, "condition_occurrence")].append(row(stem, patient, time, name, **more))
        tables["death"] += [death(patient, died)] if died else []
    return from_omop(tmp_path, **tables)


def as_table(tmp_path, seed, future):
    table, prefixes = [], {"billed": "DRG", "final": "DIAGNOSIS"}
    for patient in PATIENTS:
        stays, rows, died = timeline(patient, seed, future)
        for number, start, end in stays:
            table.append(event(patient, str(start), "HOSPITAL_ADMISSION", visit_id=number))
            if end:
                left = "DIED" if died and number > 1 else "HOME"
                table.append(event(patient, str(end), f"HOSPITAL_DISCHARGE//{left}", visit_id=number))
        for kind, time, name, number, value in rows:
            table.append(event(patient, time, f"{prefixes.get(kind, kind.upper())}//{name}", value, visit_id=number))
        table += [event(patient, died, "MEDS_DEATH")] if died else []
    return from_table(tmp_path, table)


def as_fhir(tmp_path, seed, future):
    def zoned(time):
        text = time and str(time)
        return text if not text or len(text) == 10 else text.replace(" ", "T") + "Z"

    found = []
    for patient in PATIENTS:
        stays, rows, died = timeline(patient, seed, future)
        found.append({"resourceType": "Patient", "id": str(patient), "gender": "male", "deceasedDateTime": zoned(died)})
        rng = random.Random(f"{seed} {patient} {future} issued")
        for number, start, end in stays:
            left = {"dischargeDisposition": coded("exp" if died and number > 1 else "home")}
            more = {"class": {"code": "IMP"}, "period": {"start": zoned(start), "end": zoned(end)}}
            more |= {"hospitalization": left, "reasonCode": [coded(str(rng.random()))]}
            found.append(resource("Encounter", patient, id=f"{patient}-{number}", **more))
        for kind, time, name, number, value in rows:
            fields = {
                "measurement": ("Observation", {"effectiveDateTime": zoned(time), "valueQuantity": {"value": value}}),
                "procedure": ("Procedure", {"performedDateTime": zoned(time)}),
                "drug": ("MedicationRequest", {"authoredOn": zoned(time), "medicationCodeableConcept": coded(name)}),
                "billed": ("Condition", {"recordedDate": zoned(time), "category": [coded("encounter-diagnosis")]}),
                "final": ("Condition", {"recordedDate": zoned(time), "abatementString": str(rng.random())}),
            }
            visit_id = number and f"{patient}-{number}"
            found.append(resource(fields[kind][0], patient, visit_id, code=coded(name), **fields[kind][1]))
        # Taken before the cut, and reported after it.
        late = {"effectiveDateTime": zoned(ADMITTED), "issued": zoned(moment(rng, CUT, CUT + timedelta(days=3)))}
        found.append(resource("Observation", patient, code=coded("late"), valueInteger=rng.randrange(99), **late))
        onset = {"onsetDateTime": zoned(ADMITTED - timedelta(days=rng.randrange(400)))}
        found.append(resource("Condition", patient, f"{patient}-2", code=coded(str(rng.random())), **onset))
    return from_fhir(tmp_path, found)


def split_at_cut(dataset):
    before, after = [], []
    for _, record in dataset.records():
        for found in record.drop_columns(["source_row"]).to_pylist():
            (after if found["time"] and found["time"] > CUT else before).append(str(found))
    return sorted(before), sorted(after)


@pytest.mark.parametrize("write", [as_omop, as_table, as_fhir])
@pytest.mark.parametrize("seed", [0, 1])
def test_another_future_leaves_the_past_alone(tmp_path, write, seed):
    (before, after), (other_before, other_after) = (split_at_cut(write(tmp_path, seed, future)) for future in "ab")
    assert before == other_before
    assert len(before) > 10 * len(PATIENTS)
    assert after != other_after
