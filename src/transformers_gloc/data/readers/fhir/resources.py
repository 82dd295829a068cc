"""Each kind of resource as rows. Only the fields named here are read, so names, addresses and narratives stay out.

A function takes a resource and its bundle's links, and yields a dict of `staging.COLUMNS` for each event. The first
stands for the resource in the audit. Fields that are filled in later, such as a condition's abatement or the reason for
an encounter, would let the future in, and are not read.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from ...etl.outcomes import STAY_ENDING, discharge_outcome
from ...etl.timing import CANCELLED
from ...spelling import BIRTH, DEATH, FEMALE, MALE
from .datatypes import code_and_name, codes_of, moment, target, words_of
from .files import Resource

Row = dict[str, Any]
Links = dict[str, str]

# Statuses of what did not take place.
_VOID = {
    *("entered-in-error", "cancelled", "draft", "planned", "registered", "preparation", "intended"),
    *("not-done", "not-taken", "declined"),
}
_VISIT_CODES = {"IMP": "Visit/IP", "EMER": "Visit/ER", "AMB": "Visit/OP"}
_VISIT_NAMES = {
    **{"IMP": "Inpatient Visit", "EMER": "Emergency Room Visit", "AMB": "Outpatient Visit", "SS": "Short stay"},
    **{"ACUTE": "Acute inpatient care", "NONAC": "Non-acute inpatient care", "OBSENC": "Observation stay"},
}
# HL7's discharge dispositions, and the numbers of the UB-04 form.
_OUTCOMES = {
    **dict.fromkeys(["exp", "20", "40", "41", "42"], "died"),
    **dict.fromkeys(["alt-home", "other-hcf", "hosp", "long", "aadvice", "psy"], "survived"),
    **dict.fromkeys(["01", "02", "03", "04", "05", "06", "07", "50", "51", "61", "62", "63", "65"], "survived"),
    "30": "open",
}
# Discharge dispositions, and the cause of death.
_ENDINGS = {"LOINC/52523-8", "LOINC/55128-3", "LOINC/69453-9", "LOINC/79378-6", "SNOMED/397709008"}
_IDENTIFYING = re.compile(
    r"LOINC/(56799-0|54125-0|45401-7)\b|\b(address|name|(tele)?phone|e-?mail|zip|postal|(security|record) number)\b",
    re.I,
)
_CULTURE = re.compile(r"microbiology|\bculture\b|susceptib", re.IGNORECASE)


def void_status(resource: Resource) -> str | None:
    """Why a resource is dropped for its status, if it is."""
    status = str(resource.get("status", "")).strip().lower()
    return f"status is {status}" if status in _VOID else None


def _patient(resource: Resource, links: Links) -> Iterator[Row]:
    born = resource.get("birthDate")
    yield {"code": BIRTH, "time": born and str(moment(born, earliest=True).time.date())}
    if sex := {"female": FEMALE, "male": MALE}.get(str(resource.get("gender")).lower()):
        yield {"code": sex}
    if resource.get("deceasedDateTime") or resource.get("deceasedBoolean") is True:
        yield {"code": DEATH, "time": resource.get("deceasedDateTime")}
    for extension in resource.get("extension") or ():
        if extension.get("url", "").endswith("/us-core-race"):
            parts = [part for part in extension.get("extension") or () if part.get("url") == "ombCategory"]
            races = [words_of({"coding": [part.get("valueCoding") or {}]}) for part in parts]
            yield from ({"code": f"RACE//{race}"} for race in races if race)


def _encounter(resource: Resource, links: Links) -> Iterator[Row]:
    kind = str((resource.get("class") or {}).get("code") or "UNK").strip().upper()
    kind = {"INPATIENT": "IMP", "EMERGENCY": "EMER", "AMBULATORY": "AMB", "OUTPATIENT": "AMB"}.get(kind, kind)
    period, admission = resource.get("period") or {}, resource.get("hospitalization") or {}
    systems = [identifier.get("system", "") for identifier in resource.get("identifier") or ()]
    disposition = admission.get("dischargeDisposition") or {}
    coded = (_OUTCOMES[code] for code in sorted(codes_of(disposition)) if code in _OUTCOMES)
    said = [*sorted(codes_of(disposition)), words_of(disposition) or "", disposition.get("text") or ""]
    outcome = next(coded, None) or next(filter(None, map(discharge_outcome, said)), None)
    # The end of an encounter that is under way is only a plan.
    is_open = outcome == "open" or str(resource.get("status")).lower() in (
        "arrived",
        "triaged",
        "in-progress",
        "onleave",
    )
    yield {
        "code": _VISIT_CODES.get(kind, f"ENCOUNTER//{kind}"),
        "name": _VISIT_NAMES.get(kind),
        "time": period.get("start"),
        "end": None if is_open else period.get("end"),
        "part_of": target(resource.get("partOf"), "Encounter", links),
        # MIMIC gives its admissions the class by which they began, and tells them apart by their identifier.
        "inpatient": kind in ("IMP", "ACUTE", "NONAC") or any(url.endswith("/encounter-hosp") for url in systems),
        "inpatient_if_long": kind in ("EMER", "OBSENC", "SS") or bool(admission),
        "outcome": outcome,
    }
    if how := [words for words in map(words_of, (resource.get("priority"), admission.get("admitSource"))) if words]:
        yield {"code": "//".join(["ADMISSION", *how]), "time": period.get("start")}


def _condition(resource: Resource, links: Links) -> Iterator[Row]:
    row: Row = code_and_name(resource.get("code"), "CONDITION")
    verification, categories = codes_of(resource.get("verificationStatus")), codes_of(resource.get("category"))
    if verification & {"differential", "unconfirmed"} and row["code"]:
        row = {"code": f"SUSPECTED//{row['code']}", "name": row["name"] and f"Suspected: {row['name']}"}
    recorded = resource.get("recordedDate")
    yield row | {
        "time": recorded or resource.get("onsetDateTime") or (resource.get("onsetPeriod") or {}).get("start"),
        # An onset is dated in hindsight, so with no date of recording a condition waits for its encounter's end.
        "billed": "encounter-diagnosis" in categories or not recorded,
        "diagnosis": "problem-list-item" not in categories,
        "dropped": next(
            (f"status is {word}" for word in ("entered-in-error", "refuted") if word in verification), None
        ),
    }


def _observation(resource: Resource, links: Links) -> Iterator[Row]:
    period, issued = resource.get("effectivePeriod") or {}, resource.get("issued")
    taken = resource.get("effectiveDateTime") or resource.get("effectiveInstant") or period.get("start")
    times = {"time": taken or period.get("end") or issued, "stored": issued, "period_end": period.get("end")}
    components = resource.get("component") or []
    is_panel = components and not any(key.startswith("value") for key in resource)
    for part in components if is_panel else [resource, *components]:
        row: Row = code_and_name(part.get("code"), "OBSERVATION") | times | _result(part)
        label = f"{row['code']} {row['name']}"
        if row["code"] in _ENDINGS:
            row["dropped"] = STAY_ENDING
        elif _IDENTIFYING.search(label) and "text" not in row:
            row = {"dropped": "names or locates someone"}
        elif not issued and _CULTURE.search(label):  # A culture is read days after it is taken.
            row["dropped"] = "result with no stored time"
        elif part.get("dataAbsentReason") and not any(key.startswith("value") for key in part):
            row["dropped"] = "no result"
        yield row


def _result(part: Resource) -> Row:
    """The value of an observation or a component. Free text goes into `comment`, of which little is kept."""
    normal = (each for each in part.get("referenceRange") or () if codes_of(each.get("type")) <= {"normal"})
    bounds: Row = next(normal, {})
    row = {f"range_{side}": (bounds.get(side) or {}).get("value") for side in ("low", "high")}
    if quantity := part.get("valueQuantity"):
        number, sign = quantity.get("value"), quantity.get("comparator")
        unit = quantity.get("code") if "unitsofmeasure" in quantity.get("system", "") else None
        row |= {"number": number, "unit": unit or quantity.get("unit") or quantity.get("code")}
        return row | {"text": f"{sign}{number}"} if sign and number is not None else row
    if "valueInteger" in part:
        return row | {"number": part["valueInteger"]}
    if "valueBoolean" in part:
        return {"text": "yes" if part["valueBoolean"] else "no"}
    if ratio := part.get("valueRatio"):
        above, below = (ratio.get(side) or {} for side in ("numerator", "denominator"))
        return {"text": f"{above.get('comparator', '')}{above.get('value', '')}:{below.get('value', '')}"}
    if span := part.get("valueRange"):
        return {"text": " to ".join(str((span.get(side) or {}).get("value", "")) for side in ("low", "high"))}
    concept = part.get("valueCodeableConcept") or {}
    if words := words_of(concept):
        return {"text": words}
    return row | {"comment": part.get("valueString") or concept.get("text")}


def _procedure(resource: Resource, links: Links) -> Iterator[Row]:
    row: Row = code_and_name(resource.get("code"), "PROCEDURE")
    period = resource.get("performedPeriod") or {}
    time = resource.get("performedDateTime") or period.get("start") or period.get("end")
    system = (row["code"] or "").partition("/")[0]
    yield row | {"time": time, "billed": system.startswith("ICD") or not time, "diagnosis": system in ("CPT4", "HCPCS")}


def _medication(resource: Resource, links: Links) -> Iterator[Row]:
    """A drug that other resources refer to. A mixture with no code of its own is named by its first ingredient."""
    ingredient = (resource.get("ingredient") or [{}])[0]
    row: Row = code_and_name(resource.get("code") or ingredient.get("itemCodeableConcept"), "MEDICATION")
    aliases = [{"system": each.get("system", ""), "code": each.get("value")} for each in resource.get("identifier", ())]
    name = next((alias["code"] for alias in aliases if alias["system"].endswith("-name")), None)
    if name and not row["name"]:
        row = {"code": row["code"] or f"MEDICATION//{name}", "name": name}
    yield row | {"medication": target(ingredient.get("itemReference"), "Medication", links)}
    # In MIMIC these rows are the only dictionary of the formulary's codes.
    yield from (code_and_name({"coding": [alias], "text": name}, "MEDICATION") for alias in aliases if name)


def _drug(resource: Resource, links: Links) -> Row:
    """The code of a resource's drug, or the Medication that has it."""
    reference = resource.get("medicationReference") or {}
    for contained in resource.get("contained") or ():
        if reference.get("reference") == f"#{contained.get('id')}":
            return next(_medication(contained, links))
    concept = resource.get("medicationCodeableConcept") or {"text": reference.get("display")}
    return code_and_name(concept, "MEDICATION") | {"medication": target(reference, "Medication", links)}


def _request(resource: Resource, links: Links) -> Iterator[Row]:
    timing = (resource.get("dosageInstruction") or [{}])[0].get("timing") or {}
    period = (timing.get("repeat") or {}).get("boundsPeriod") or (resource.get("dispenseRequest") or {}).get(
        "validityPeriod", {}
    )
    authored, start, end = resource.get("authoredOn"), period.get("start"), period.get("end")
    row = _drug(resource, links) | {"time": start or authored, "stored": authored, "end": end}
    if resource.get("doNotPerform") is True or resource.get("intent") in ("proposal", "option"):
        row["dropped"] = "not an order to give a drug"
    elif start and end and not moment(end).is_day and moment(end).offset == moment(start).offset:
        row["dropped"] = CANCELLED if moment(end).time < moment(start, earliest=True).time else None
    yield row


def _administration(resource: Resource, links: Links) -> Iterator[Row]:
    period = resource.get("effectivePeriod") or {}
    method = words_of((resource.get("dosage") or {}).get("method")) or ""
    yield _drug(resource, links) | {
        "time": resource.get("effectiveDateTime") or period.get("start") or period.get("end"),
        "end": period.get("end"),
        # MIMIC calls every entry of its medication record completed, and says here if the dose was withheld.
        "dropped": "status is not-done" if re.match(r"(?i)not |hold\b|held\b", method) else None,
    }


def _dispense(resource: Resource, links: Links) -> Iterator[Row]:
    time = resource.get("whenHandedOver") or resource.get("whenPrepared")
    yield _drug(resource, links) | {"time": time, "billed": not time}


def _statement(resource: Resource, links: Links) -> Iterator[Row]:
    """What a patient is said to take is known when it is said, however long they have taken it."""
    period, asserted = resource.get("effectivePeriod") or {}, resource.get("dateAsserted")
    time = resource.get("effectiveDateTime") or period.get("start") or asserted
    yield _drug(resource, links) | {"time": time, "stored": asserted, "end": period.get("end"), "billed": not asserted}


def _immunization(resource: Resource, links: Links) -> Iterator[Row]:
    times = {"time": resource.get("occurrenceDateTime") or resource.get("recorded"), "stored": resource.get("recorded")}
    yield code_and_name(resource.get("vaccineCode"), "VACCINE") | times


#: The kinds of resource that are read, each with its function and the type of its events. Encounters set the clock.
KINDS: dict[str, tuple[Callable[[Resource, Links], Iterator[Row]], str]] = {
    "Encounter": (_encounter, "visit"),
    "Patient": (_patient, "demographic"),
    "Condition": (_condition, "condition"),
    "Observation": (_observation, "measurement"),
    "Procedure": (_procedure, "procedure"),
    "Medication": (_medication, "drug"),
    "MedicationRequest": (_request, "drug"),
    "MedicationAdministration": (_administration, "drug"),
    "MedicationDispense": (_dispense, "drug"),
    "MedicationStatement": (_statement, "drug"),
    "Immunization": (_immunization, "drug"),
}
