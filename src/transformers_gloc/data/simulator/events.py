"""What is measured, given and written down during the stays."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from .catalog import Catalog
from .stays import DAY, HOUR, YEAR, Patients, Stays, to_minutes

# Hours after admission. The first day is the same for everyone, so its timing says nothing of the outcome.
SCHEDULES = {"vital": [0.2, 8, 16, *range(30, 1_440, 24)], "lab": [1, 13, *range(37, 1_440, 24)], "once": [2]}


@dataclass(frozen=True)
class Measurements:
    stay: np.ndarray
    test: np.ndarray
    time: np.ndarray
    value: np.ndarray


@dataclass(frozen=True)
class Exposures:
    stay: np.ndarray
    drug: np.ndarray
    start: np.ndarray
    end: np.ndarray


def _indicated(catalog: Catalog, stays: Stays, table: pd.DataFrame) -> np.ndarray:
    """[stay, row of `table`]: whether the stay has the row's `given` condition."""
    return stays.conditions[:, catalog.condition_index(table["given"])] & table["given"].notna().to_numpy()


def draw_measurements(rng: np.random.Generator, catalog: Catalog, stays: Stays) -> Measurements:
    tests = {name: column.to_numpy() for name, column in catalog.tests.items()}
    indicated = _indicated(catalog, stays, catalog.tests)
    # A series is one test in one stay. An indication makes a test three times as likely.
    stay, test = np.nonzero(rng.random(indicated.shape) < tests["share"] * np.where(indicated, 3, 1))
    hours = np.full((len(SCHEDULES), max(map(len, SCHEDULES.values()))), np.inf)
    for row, schedule_hours in zip(hours, SCHEDULES.values(), strict=True):
        row[: len(schedule_hours)] = schedule_hours
    schedule = pd.Index(list(SCHEDULES)).get_indexer(catalog.tests["schedule"])[test]
    series, turn = np.nonzero(hours[schedule] + 1 < ((stays.end - stays.start) / HOUR)[stay, None])

    baseline = rng.standard_normal(len(stay))[series]
    stay, test, hour = stay[series], test[series], hours[schedule[series], turn]
    recovering = tests["recovers"][test] & ~stays.label("mortality")[stay]
    illness = indicated[stay, test] * np.where(recovering, np.exp(-np.maximum(hour - 24, 0) / 48), 1)
    mean, sd = ((1 - illness) * tests[name][test] + illness * tests[f"{name}_given"][test] for name in ("mean", "sd"))
    value = mean + sd * (0.8 * baseline + 0.6 * rng.standard_normal(len(series)))
    precision = (10.0 ** tests["decimals"])[test]
    value = np.round(np.clip(value, tests["least"][test], tests["most"][test]) * precision) / precision
    delay = rng.uniform(0, 0.75, (len(stays.start), hours.shape[1]))[stay, turn]
    return Measurements(stay, test, stays.start[stay] + to_minutes((hour + delay) * HOUR), value)


def draw_exposures(rng: np.random.Generator, catalog: Catalog, stays: Stays) -> Exposures:
    drugs = catalog.drugs
    share = np.where(_indicated(catalog, stays, drugs), drugs["share_given"], drugs["share"])
    stay, drug = np.nonzero(rng.random(share.shape) < share)
    start = stays.start[stay] + to_minutes(rng.uniform(0.5, 18, len(stay)) * HOUR)
    in_hospital = np.minimum(start + to_minutes(rng.uniform(1, 7, len(stay)) * DAY), stays.end[stay])
    taken_home = drugs["continued"].to_numpy()[drug] & ~stays.label("mortality")[stay]
    return Exposures(stay, drug, start, np.where(taken_home, stays.end[stay] + 30 * DAY, in_hospital))


def write_notes(catalog: Catalog, patients: Patients, stays: Stays, exposures: Exposures) -> pa.Array:
    """A discharge summary for each stay."""

    def listing(opening: str, stay: np.ndarray, names: np.ndarray) -> pa.Array:
        offsets = np.searchsorted(stay, np.arange(len(stays.start) + 1))
        joined = pc.binary_join(pa.ListArray.from_arrays(offsets, pa.array(names, pa.string())), "; ")
        return pc.if_else(np.diff(offsets) > 0, pc.binary_join_element_wise(opening, joined, ". ", ""), "")

    def conditions(opening: str, kind: str) -> pa.Array:
        stay, condition = np.nonzero(stays.conditions & (catalog.conditions["kind"] == kind).to_numpy())
        return listing(opening, stay, catalog.conditions["name"].to_numpy()[condition])

    died = stays.label("mortality")
    parts = [
        "Service: Medicine\n\nBrief Hospital Course:\n",
        pa.array((stays.start - patients.birth[stays.patient]) // YEAR).cast(pa.string()),
        pc.if_else(patients.female[stays.patient], "-year-old woman. ", "-year-old man. "),
        conditions("Admitted with ", "admitting"),
        conditions("History of ", "chronic"),
        conditions("Found to have ", "acute"),
        listing("Given ", exposures.stay, catalog.drugs["name"].to_numpy()[exposures.drug]),
        conditions("Later ", "complication"),
        pc.if_else(died, "Died in hospital.", "Improved and went home."),
        "\n\nMedications on Admission:\nSee the medication list.\n\nDischarge Disposition:\n",
        pc.if_else(died, "Expired", "Home"),
    ]
    return pc.binary_join_element_wise(*parts, "")
