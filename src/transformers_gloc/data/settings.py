"""The `data:` and `comparators:` sections of a recipe."""

import os
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from zoneinfo import available_timezones

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

Format = Literal[
    "omop", "mimic-iv", "meds", "ehrshot", "physionet2012", "physionet2019", "eicu", "fhir", "mapping", "wide", "table"
]
# A task's name becomes a file name.
TaskName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,99}$")]
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".zst", ".parquet", ".xlsx")


class Threshold(BaseModel):
    """A task that asks whether a measurement will cross a limit, of patients whose last value had not."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    codes: list[str] = Field(min_length=1, description="Codes of the test. `LAB//1` also matches `LAB//1//unit`.")
    below: float | None = None
    above: float | None = None
    units: list[str] = Field(default=[], description="Units that the limit holds in; needed if the test has several.")
    plausible: tuple[float, float] | None = Field(default=None, description="Results outside this range make no label.")
    hours: float = Field(default=24, ge=0, le=1e5, description="Prediction time, in hours after admission.")
    horizon_hours: float = Field(default=24, gt=0, le=1e5)
    test: str | None = Field(default=None, description="The test's name in the question; by default its description.")

    @model_validator(mode="after")
    def _one_limit(self) -> Self:
        if (self.below is None) == (self.above is None):
            raise ValueError("give either `below` or `above`")
        return self


def _mimic_lab(item: int) -> list[str]:
    """A laboratory item as this package, MIMIC_IV_MEDS and meds_etl write it."""
    return [f"LAB//{item}", f"LAB//RESULT//{item}", f"MIMIC_IV_LABITEM/{item}"]


LAB_TASKS = {
    "low_sodium": Threshold(
        test="sodium",
        codes=["LOINC/2951-2", "LOINC/2947-0", "OMOP/3019550", "OMOP/3000285", "PHYSIONET//Na", *_mimic_lab(50983)],
        below=135,
        plausible=(50, 250),
        units=["mmol/L", "mEq/L"],
    ),
    "low_platelets": Threshold(
        test="platelet count",
        codes=["LOINC/777-3", "LOINC/26515-7", "OMOP/3024929", "OMOP/3007461", "PHYSIONET//Platelets"]
        + _mimic_lab(51265),
        below=150,
        plausible=(0.1, 5000),
        units=["10*9/L"],
    ),
}


class Comparator(BaseModel):
    """Where an existing score is found. The texts `FILE`, `COLUMN` and `FILE:COLUMN` stand for the first two fields."""

    model_config = ConfigDict(extra="forbid")

    file: Path | None = Field(default=None, description="A table of patients and scores. By default, the source.")
    column: str | None = Field(default=None, description="Or a code of the source. By default, the file's only score.")
    where: OneOrMore = Field(default=[], description="Conditions on the file's rows, as in `version=IVa`.")
    missing: OneOrMore = Field(default=[], description="The file's cells that stand for no score, such as '-1'.")
    tasks: OneOrMore = Field(default=[], description="The tasks to compare on. By default, all.")
    reverse: bool = Field(default=False, description="Whether a lower score means a higher risk.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        given = locate_score(given) if isinstance(given, str | os.PathLike) else given
        if isinstance(given, dict) and not (given.get("file") or given.get("column")):
            raise ValueError("a comparator needs a file or a column")
        if isinstance(given, dict) and isinstance(given.get("missing"), int | float):
            return given | {"missing": str(given["missing"])}
        return given


def locate_score(given: str | os.PathLike) -> dict[str, str | None]:
    """The fields `file` and `column` from `FILE`, `COLUMN` or `FILE:COLUMN`."""
    text = os.fspath(given)
    start, _, end = text.rpartition(":")
    for file, column in ((text, None), (start, end)):
        if file.lower().endswith(_TABLE_SUFFIXES):
            return {"file": file, "column": column}
    return {"file": None, "column": text}


class DataSettings(BaseModel):
    """How a source becomes a prepared dataset. The timing rules are not among the settings: they always apply."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    format: Format | None = Field(default=None, description="Recognised from the source if not given.")
    vocabulary: Path | None = Field(default=None, description="Folder of OMOP's vocabulary, if it lies elsewhere.")
    notes: Path | None = Field(default=None, description="Folder of MIMIC-IV-Note, if it lies elsewhere.")
    date_order: Literal["day-first", "month-first"] | None = Field(default=None, description="For 01/02/2024.")
    time_zone: str | None = Field(default=None, description="The hospital's, such as Asia/Tokyo. Times are put in it.")
    inpatient_concepts: list[int] = Field(default=[], description="Further OMOP visit concepts that are stays.")
    chart_hours: int = Field(default=4, ge=0, le=24, description="Thins MIMIC-IV's ICU chart; 0 keeps all of it.")
    convert_units: bool = Field(default=True, description="Convert each test to one unit, where that is safe.")

    merge_gap_hours: float = Field(default=24, ge=0, le=1e5, description="Visits this close together are one stay.")
    minimum_age: int = Field(default=18, ge=0, le=150, description="Younger patients' stays get no built-in labels.")
    end_of_source: date | None = Field(default=None, description="The last day that the source covers.")

    seed: int = Field(default=0, description="Of the hash that splits patients.")
    keep_source_splits: bool = Field(default=True, description="Use the source's own splits, if it has any.")
    split_by_date: bool = Field(default=False, description="Split 70/10/20 by the date of each patient's first stay.")

    tasks: OneOrMore = Field(default=[], description="The tasks to train and score. By default, all.")
    labels: dict[TaskName, Path] = Field(default={}, description="Your own tasks: a label file for each.")
    questions: dict[TaskName, str] = Field(default={}, description="The question to ask, by task.")
    lab_tasks: list[Literal["low_sodium", "low_platelets"]] = Field(default=[], description="The paper's lab tasks.")
    thresholds: dict[TaskName, Threshold] = Field(default={}, description="Tasks like those, for any code.")
    current_stay_only: bool = Field(default=False, description="Show the model only the stay that it is asked about.")

    terms: Literal["simulated", "open", "credentialed"] | None = Field(default=None, description="If not recognised.")
    credit: str = Field(default="", description="The source's makers and licence, for the model card.")

    id_column: str | None = Field(default=None, description="Of a wide table: the column that names the patient.")
    target: OneOrMore = Field(default=[], description="The outcome: `COL`, `COL=VALUE` or `COL>7`.")
    duration: str | None = Field(default=None, description="The time to that outcome or to censoring: `COL:months`.")
    horizon: str | None = Field(default=None, description="Within which it counts as Yes: `5:years`.")
    time_column: str | None = Field(default=None, description="When each row was known: `COL`, or `COL:days`.")
    split_column: str | None = Field(default=None, description="`COL` of splits, or `COL=VALUE` for those held out.")
    ignore: OneOrMore = Field(default=[], description="Columns or codes that are no input.")
    allow: OneOrMore = Field(default=[], description="Columns or codes that are input, though they look like leaks.")
    mapping: Path | None = Field(default=None, description="A YAML file that describes the source's tables.")
    splits: Path | None = Field(default=None, description="A file of `subject_id, split`, in place of the source's.")
    db_schema: str | None = Field(default=None, description="The database's schema, where several hold a table.")

    trained_reading: dict[str, Any] | None = Field(
        default=None, exclude=True, description="A model's `source_reading`. It is used if the source has those tables."
    )

    memory_gb: float = Field(default=4, ge=1, description="Preparation spills to disk to stay within this.")

    @property
    def threshold_tasks(self) -> dict[str, Threshold]:
        return {**{name: LAB_TASKS[name] for name in self.lab_tasks}, **self.thresholds}

    @model_validator(mode="after")
    def _known_time_zone(self) -> Self:
        if self.time_zone is not None and self.time_zone not in available_timezones():
            raise ValueError(f"{self.time_zone} is not the name of a time zone, such as Asia/Tokyo or UTC")
        return self

    @model_validator(mode="after")
    def _one_way_to_read(self) -> Self:
        given = [key for key in ("target", "duration", "time_column", "split_column") if getattr(self, key)]
        if self.mapping and (given or self.id_column):
            raise ValueError(f"with a mapping, {(given or ['id_column'])[0]} belongs in the mapping file")
        if self.duration and len(self.target) != 1:
            raise ValueError("a duration needs one target, which says whether the event was observed")
        if (self.splits or self.split_column) and (self.split_by_date or not self.keep_source_splits):
            raise ValueError("your own splits cannot go with split_by_date, or with keep_source_splits off")
        if self.horizon and not self.duration:
            raise ValueError("a horizon needs a duration")
        return self

    @model_validator(mode="after")
    def _distinct_tasks(self) -> Self:
        if both := sorted(self.labels.keys() & self.threshold_tasks.keys()):
            raise ValueError(f"{both[0]} names both a label file and a threshold task")
        if empty := [name for name, question in self.questions.items() if not question.strip()]:
            raise ValueError(f"the question for {empty[0]} is empty")
        return self
