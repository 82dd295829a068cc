"""What the simulated hospital knows: its conditions, tests and drugs, and the causes of its outcomes.

In the three tables, a row applies to `share` of the stays, or to `share_given` of those that have the condition or
outcome named in `given`. A test is instead shifted to `mean_given` by its condition. A condition's kind says how it
shows: *chronic* on the problem list, *admitting* as the stay's one admitting diagnosis, *acute* only through tests and
drugs, *complication* not at all. All four are billed.
"""

from dataclasses import dataclass
from functools import cache
from importlib.resources import files

import pandas as pd

# OMOP leaves the concept ids above two billion to each site.
FIRST_LOCAL_CONCEPT = 2_000_000_001


@dataclass(frozen=True)
class Cause:
    name: str
    condition: str
    log_odds: float
    codes: tuple[str, ...]  # what shows the cause at the task's prediction time


@dataclass(frozen=True)
class Outcome:
    base_log_odds: float
    causes: tuple[Cause, ...]


OUTCOMES = {
    "mortality": Outcome(
        -3.8,
        (
            Cause("shock", "R57.9", 3.0, ("LOINC/2524-7",)),
            Cause("coma", "R40.20", 3.0, ("LOINC/9269-2",)),
            Cause("liver metastases", "C78.7", 2.6, ("ICD10CM/C78.7",)),
        ),
    ),
    "long_stay": Outcome(
        -2.4,
        (
            Cause("sepsis", "A41.9", 2.7, ("ICD10CM/A41.9",)),
            Cause("ventilation", "J96.00", 2.7, ("ATC/N01AX10",)),
            Cause("malnutrition", "E43", 2.5, ("LOINC/1751-7",)),
        ),
    ),
    "readmission": Outcome(
        -2.9,
        (
            Cause("heart failure", "I50.22", 2.6, ("ICD10CM/I50.22",)),
            Cause("cirrhosis", "K70.30", 2.6, ("ICD10CM/K70.30",)),
            Cause("anemia", "D64.9", 2.5, ("LOINC/718-7", "ICD10CM/D64.9")),
        ),
    ),
}


@dataclass(frozen=True)
class Catalog:
    """Each table has `code`, `name` and `concept_id`."""

    conditions: pd.DataFrame
    tests: pd.DataFrame
    drugs: pd.DataFrame
    units: pd.DataFrame

    def condition_index(self, codes: "pd.Series | list[str]") -> list[int]:
        """Rows of `conditions`, with -1 for a missing code."""
        return pd.Index(self.conditions["code"]).get_indexer(pd.Index(codes)).tolist()


@cache
def load_catalog() -> Catalog:
    import simple_icd_10_cm  # parses the whole classification on import

    def read(name: str) -> pd.DataFrame:
        with (files(__package__) / f"{name}.csv").open("rb") as file:
            return pd.read_csv(file, dtype={"code": str, "given": str})

    conditions, tests, drugs = read("conditions"), read("tests"), read("drugs")
    conditions["name"] = conditions["code"].map(simple_icd_10_cm.get_description)
    units = pd.DataFrame({"code": tests["unit"].unique(), "name": tests["unit"].unique()})
    for block, table in enumerate((conditions, tests, drugs, units)):
        table["concept_id"] = FIRST_LOCAL_CONCEPT + 10_000 * block + table.index
    tests["unit_concept_id"] = tests["unit"].map(units.set_index("code")["concept_id"])
    return Catalog(conditions, tests, drugs, units)
