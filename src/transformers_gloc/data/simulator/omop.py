"""The simulated hospital as OMOP 5.4 tables."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from .catalog import Catalog
from .events import Exposures, Measurements
from .stays import DAY, Patients, Stays

MALE, FEMALE, INPATIENT, DIED, HOME = 8507, 8532, 9201, 4216643, 8536
EHR, BILLING, PROBLEM_LIST, DISCHARGE_SUMMARY, ADMITTING = 32817, 32821, 32840, 32824, 32890
# id, name, domain, vocabulary, code
_STANDARD_CONCEPTS = [
    (0, "No matching concept", "Metadata", "None", "No matching concept"),
    (MALE, "MALE", "Gender", "Gender", "M"),
    (FEMALE, "FEMALE", "Gender", "Gender", "F"),
    (INPATIENT, "Inpatient Visit", "Visit", "Visit", "IP"),
    (DIED, "Patient died", "Observation", "SNOMED", "419099009"),
    (HOME, "Home", "Visit", "CMS Place of Service", "12"),
    (EHR, "EHR", "Type Concept", "Type Concept", str(EHR)),
    (BILLING, "EHR billing record", "Type Concept", "Type Concept", str(BILLING)),
    (DISCHARGE_SUMMARY, "EHR discharge summary", "Type Concept", "Type Concept", str(DISCHARGE_SUMMARY)),
    (PROBLEM_LIST, "EHR problem list", "Type Concept", "Type Concept", str(PROBLEM_LIST)),
    (ADMITTING, "Admission diagnosis", "Condition Status", "Condition Status", str(ADMITTING)),
]

# Every column of the specification, in its order.
COLUMNS = {
    "person": """person_id gender_concept_id year_of_birth month_of_birth day_of_birth birth_datetime race_concept_id
        ethnicity_concept_id location_id provider_id care_site_id person_source_value gender_source_value
        gender_source_concept_id race_source_value race_source_concept_id ethnicity_source_value
        ethnicity_source_concept_id""",
    "observation_period": """observation_period_id person_id observation_period_start_date observation_period_end_date
        period_type_concept_id""",
    "visit_occurrence": """visit_occurrence_id person_id visit_concept_id visit_start_date visit_start_datetime
        visit_end_date visit_end_datetime visit_type_concept_id provider_id care_site_id visit_source_value
        visit_source_concept_id admitted_from_concept_id admitted_from_source_value discharged_to_concept_id
        discharged_to_source_value preceding_visit_occurrence_id""",
    "condition_occurrence": """condition_occurrence_id person_id condition_concept_id condition_start_date
        condition_start_datetime condition_end_date condition_end_datetime condition_type_concept_id
        condition_status_concept_id stop_reason provider_id visit_occurrence_id visit_detail_id condition_source_value
        condition_source_concept_id condition_status_source_value""",
    "drug_exposure": """drug_exposure_id person_id drug_concept_id drug_exposure_start_date drug_exposure_start_datetime
        drug_exposure_end_date drug_exposure_end_datetime verbatim_end_date drug_type_concept_id stop_reason refills
        quantity days_supply sig route_concept_id lot_number provider_id visit_occurrence_id visit_detail_id
        drug_source_value drug_source_concept_id route_source_value dose_unit_source_value""",
    "measurement": """measurement_id person_id measurement_concept_id measurement_date measurement_datetime
        measurement_time measurement_type_concept_id operator_concept_id value_as_number value_as_concept_id
        unit_concept_id range_low range_high provider_id visit_occurrence_id visit_detail_id measurement_source_value
        measurement_source_concept_id unit_source_value unit_source_concept_id value_source_value measurement_event_id
        meas_event_field_concept_id""",
    "note": """note_id person_id note_date note_datetime note_type_concept_id note_class_concept_id note_title note_text
        encoding_concept_id language_concept_id provider_id visit_occurrence_id visit_detail_id note_source_value
        note_event_id note_event_field_concept_id""",
    "death": """person_id death_date death_datetime death_type_concept_id cause_concept_id cause_source_value
        cause_source_concept_id""",
    "concept": """concept_id concept_name domain_id vocabulary_id concept_class_id standard_concept concept_code
        valid_start_date valid_end_date invalid_reason""",
    "concept_relationship": "concept_id_1 concept_id_2 relationship_id valid_start_date valid_end_date invalid_reason",
}


def _table(name: str, rows: int, **given: Any) -> pa.Table:
    """Table `name` with all its columns. A single value fills its column, and a column not given is empty."""

    def column(values: Any) -> pa.Array:
        return pa.repeat(values, rows) if values is None or np.isscalar(values) else pa.array(values)

    table = pa.table({column_name: column(given.pop(column_name, None)) for column_name in COLUMNS[name].split()})
    assert not given, f"{name} has no columns {list(given)}"
    return table


def _dates(seconds: np.ndarray) -> pa.Array:
    return pa.array((seconds // DAY).astype(np.int32), pa.date32())


def _when(prefix: str, seconds: np.ndarray) -> dict[str, pa.Array]:
    return {f"{prefix}_date": _dates(seconds), f"{prefix}_datetime": pa.array(seconds, pa.timestamp("s"))}


def _take(table: pd.DataFrame, column: str, rows: np.ndarray) -> pa.Array:
    return pa.array(table[column].tolist()).take(rows)


def _coded(prefix: str, table: pd.DataFrame, rows: np.ndarray) -> dict[str, pa.Array]:
    ids, codes = _take(table, "concept_id", rows), _take(table, "code", rows)
    return {f"{prefix}_concept_id": ids, f"{prefix}_source_concept_id": ids, f"{prefix}_source_value": codes}


def vocabulary_tables(catalog: Catalog) -> dict[str, pa.Table]:
    rows = _STANDARD_CONCEPTS + [
        (row.concept_id, row.name, domain, vocabulary, row.code)
        for table, domain, vocabulary in [
            (catalog.conditions, "Condition", "ICD10CM"),
            (catalog.tests, "Measurement", "LOINC"),
            (catalog.drugs, "Drug", "ATC"),
            (catalog.units, "Unit", "UCUM"),
        ]
        for row in table.itertuples()
    ]
    ids, names, domains, vocabularies, codes = zip(*rows, strict=True)
    concept = _table(
        "concept",
        len(rows),
        concept_id=ids,
        concept_name=names,
        domain_id=domains,
        vocabulary_id=vocabularies,
        concept_class_id=domains,
        standard_concept=["S" if concept_id else None for concept_id in ids],
        concept_code=codes,
        valid_start_date="1970-01-01",
        valid_end_date="2099-12-31",
    )
    return {"concept": concept, "concept_relationship": _table("concept_relationship", 0)}


class Block:
    """The clinical tables of a block of patients. Row ids go on from `written`, the rows that each table has so far."""

    def __init__(self, catalog: Catalog, patients: Patients, stays: Stays, written: dict[str, int]) -> None:
        self.catalog, self.patients, self.stays, self.written = catalog, patients, stays, written
        self.person_ids = patients.id[stays.patient]
        self.visit_ids = self._row_ids("visit_occurrence", len(stays.start))

    def tables(self, measurements: Measurements, exposures: Exposures, notes: pa.Array) -> dict[str, pa.Table]:
        return {
            "person": self._person(),
            "observation_period": self._observation_period(),
            "visit_occurrence": self._visits(),
            "condition_occurrence": self._conditions(),
            "drug_exposure": self._drugs(exposures),
            "measurement": self._measurements(measurements),
            "note": self._notes(notes),
            "death": self._deaths(),
        }

    def _row_ids(self, name: str, rows: int) -> np.ndarray:
        return self.written.get(name, 0) + 1 + np.arange(rows)

    def _of_stays(self, name: str, stay: np.ndarray, **given: Any) -> pa.Table:
        keys = {f"{name}_id": self._row_ids(name, len(stay)), "visit_occurrence_id": self.visit_ids[stay]}
        return _table(name, len(stay), person_id=self.person_ids[stay], **keys, **given)

    def _person(self) -> pa.Table:
        birth = pd.DatetimeIndex(self.patients.birth.astype("datetime64[s]"))
        return _table(
            "person",
            len(birth),
            person_id=self.patients.id,
            gender_concept_id=np.where(self.patients.female, FEMALE, MALE),
            gender_source_value=np.where(self.patients.female, "F", "M"),
            year_of_birth=birth.year,
            month_of_birth=birth.month,
            day_of_birth=birth.day,
            birth_datetime=birth,
            race_concept_id=0,
            ethnicity_concept_id=0,
        )

    def _observation_period(self) -> pa.Table:
        stays, first = self.stays, np.flatnonzero(np.diff(self.stays.patient, prepend=-1))
        followed_to = stays.end + np.where(stays.label("mortality"), 0, 30 * DAY)
        return _table(
            "observation_period",
            len(first),
            observation_period_id=self.patients.id,
            person_id=self.patients.id,
            observation_period_start_date=_dates(stays.start[first]),
            observation_period_end_date=_dates(followed_to[np.append(first[1:], len(followed_to)) - 1]),
            period_type_concept_id=EHR,
        )

    def _visits(self) -> pa.Table:
        return self._of_stays(
            "visit_occurrence",
            np.arange(len(self.visit_ids)),
            visit_concept_id=INPATIENT,
            visit_type_concept_id=EHR,
            discharged_to_concept_id=np.where(self.stays.label("mortality"), DIED, HOME),
            **_when("visit_start", self.stays.start),
            **_when("visit_end", self.stays.end),
        )

    def _conditions(self) -> pa.Table:
        """Every condition is billed, and the bill is stamped at admission, as in real exports."""
        kind = self.catalog.conditions["kind"].to_numpy()
        entries = np.stack([kind == "admitting", kind == "chronic", np.ones(len(kind), dtype=bool)])
        stay, entry, condition = np.nonzero(self.stays.conditions[:, None, :] & entries)
        return self._of_stays(
            "condition_occurrence",
            stay,
            condition_type_concept_id=np.array([EHR, PROBLEM_LIST, BILLING])[entry],
            condition_status_concept_id=pa.array([ADMITTING, None, None]).take(entry),
            **_coded("condition", self.catalog.conditions, condition),
            **_when("condition_start", self.stays.start[stay]),
        )

    def _drugs(self, exposures: Exposures) -> pa.Table:
        return self._of_stays(
            "drug_exposure",
            exposures.stay,
            drug_type_concept_id=EHR,
            **_coded("drug", self.catalog.drugs, exposures.drug),
            **_when("drug_exposure_start", exposures.start),
            **_when("drug_exposure_end", exposures.end),
        )

    def _measurements(self, measurements: Measurements) -> pa.Table:
        tests, test = self.catalog.tests, measurements.test
        return self._of_stays(
            "measurement",
            measurements.stay,
            measurement_type_concept_id=EHR,
            value_as_number=measurements.value,
            unit_concept_id=_take(tests, "unit_concept_id", test),
            unit_source_value=_take(tests, "unit", test),
            range_low=_take(tests, "low", test),
            range_high=_take(tests, "high", test),
            **_coded("measurement", tests, test),
            **_when("measurement", measurements.time),
        )

    def _notes(self, notes: pa.Array) -> pa.Table:
        return self._of_stays(
            "note",
            np.arange(len(notes)),
            note_type_concept_id=DISCHARGE_SUMMARY,
            note_class_concept_id=0,
            note_title="Discharge summary",
            note_text=notes,
            encoding_concept_id=0,
            language_concept_id=0,
            **_when("note", self.stays.end),
        )

    def _deaths(self) -> pa.Table:
        died = self.stays.label("mortality")
        when = _when("death", self.stays.end[died])
        return _table("death", died.sum(), person_id=self.person_ids[died], death_type_concept_id=EHR, **when)
