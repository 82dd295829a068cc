"""AUROC by sex and age, with the groups hidden that are small enough to single someone out."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from ...data import PreparedDataset
from ...data.spelling import BIRTH, FEMALE, MALE
from .scores import score_predictions

SMALLEST_CELL = 11
RESAMPLES = 200
AGE_EDGES = (45, 65, 80)
AGE_BANDS = ("under 45", "45 to 64", "65 to 79", "80 and over")
UNKNOWN = "unknown"


@dataclass
class Subgroup:
    """A hidden group has only its name."""

    name: str
    cases: int | None = None
    positives: int | None = None
    auroc: dict[str, dict] | None = None  # a row of metrics for each system


def read_demographics(dataset: PreparedDataset) -> pa.Table:
    """`subject_id`, `sex` and `birth` of the held-out patients."""
    files = [str(file) for file in dataset.event_files_of("held_out") or dataset.event_files]
    is_fact = pc.field("code").isin([BIRTH, FEMALE, MALE])
    events = ds.dataset(files).to_table(["subject_id", "time", "code"], filter=is_fact)
    is_birth = pc.equal(events["code"], BIRTH)
    facts = pa.table(
        {
            "subject_id": events["subject_id"],
            "sex": pc.if_else(is_birth, None, pc.utf8_slice_codeunits(events["code"], -1)),
            "birth": pc.if_else(is_birth, events["time"], None),
        }
    )
    grouped = facts.group_by("subject_id").aggregate([("sex", "min"), ("birth", "min")])
    return grouped.rename_columns({"sex_min": "sex", "birth_min": "birth"})


def score_subgroups(tables: dict[str, pa.Table], demographics: pa.Table) -> list[Subgroup]:
    """One task's subgroups, from each system's predictions of the same cases."""
    groups = {system: _groups(table, demographics) for system, table in tables.items()}
    first, subgroups = next(iter(tables)), []
    for dimension, masks in groups[first].items():
        members = {name: tables[first].filter(mask) for name, mask in masks.items()}
        hidden = _hidden(members)
        for name, cases in members.items():
            subgroups.append(subgroup := Subgroup(f"{dimension}: {name}"))
            if name not in hidden:
                parts = {
                    system: {name: table.filter(groups[system][dimension][name])}
                    for system, table in tables.items()
                    if name in groups[system][dimension]
                }
                rows = [row for row in score_predictions(parts, RESAMPLES) if row["task"] == name]
                subgroup.cases, subgroup.positives = len(cases), pc.sum(cases["boolean_value"]).as_py()
                subgroup.auroc = {row["system"]: row for row in rows if row["metric"] == "auroc"}
    return subgroups


def _groups(table: pa.Table, demographics: pa.Table) -> dict[str, dict[str, np.ndarray]]:
    """For each dimension that is known for anyone, the rows of each group that has any."""
    people = demographics.take(pc.index_in(table["subject_id"], demographics["subject_id"].cast(pa.int64())))
    sex = people["sex"].cast(pa.string()).fill_null(UNKNOWN).to_numpy()
    birth = people["birth"].cast(pa.timestamp("us"), safe=False).to_numpy()
    age = (table["prediction_time"].to_numpy() - birth) / np.timedelta64(1, "D") / 365.2425
    band = np.where(np.isnan(age), UNKNOWN, np.array(AGE_BANDS)[np.digitize(age, AGE_EDGES)])
    dimensions = {"Sex": (sex, sorted(set(sex) - {UNKNOWN})), "Age": (band, AGE_BANDS)}
    return {
        dimension: _absorb_unknown({name: values == name for name in (*names, UNKNOWN) if name in values})
        for dimension, (values, names) in dimensions.items()
        if (values != UNKNOWN).any()
    }


def _absorb_unknown(groups: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A few unknown cases join the largest group. Apart they would be hidden, and take a whole group with them."""
    if UNKNOWN not in groups or groups[UNKNOWN].sum() >= SMALLEST_CELL:
        return groups
    unknown = groups.pop(UNKNOWN)
    largest = max(groups, key=lambda name: groups[name].sum())
    return groups | {f"{largest} or {UNKNOWN}": groups.pop(largest) | unknown}


def _is_small(cases: pa.Table) -> bool:
    patients = cases.group_by("boolean_value").aggregate([("subject_id", "count_distinct")])
    return min(patients["subject_id_count_distinct"].to_pylist()) < SMALLEST_CELL


def _hidden(groups: dict[str, pa.Table]) -> set[str]:
    """The small groups, and as many more as keep their sum from being worked out from the totals."""
    hidden = {name for name, cases in groups.items() if _is_small(cases)}
    for name in sorted(set(groups) - hidden, key=lambda name: (len(groups[name]), name)):
        if hidden and _is_small(pa.concat_tables(groups[other] for other in hidden)):
            hidden.add(name)
    return hidden
