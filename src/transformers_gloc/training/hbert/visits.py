"""A dataset as visits, each a set of codes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.compute as pc
from scipy import sparse
from sklearn.preprocessing import MultiLabelBinarizer

from ...data import PreparedDataset
from ...data.aggregates import patient_numbers
from ...data.hierarchies import Hierarchy
from ...errors import InputError

# An event belongs to the stay whose days it falls in. Any other event belongs to its own day.
_VISITS = """
    WITH coded AS (
        SELECT DISTINCT subject_id, CAST(time AS DATE) AS day, number FROM events JOIN numbered USING (code)
    ), spans AS (
        SELECT subject_id, CAST(start AS DATE) AS first_day, max(CAST(coalesce("end", until) AS DATE)) AS last_day
        FROM stays GROUP BY ALL
    )
    SELECT coded.subject_id, if(day <= last_day, first_day, day) AS visit, any_value(split) AS split,
           list(DISTINCT number ORDER BY number) AS numbers
    FROM coded ASOF LEFT JOIN spans ON coded.subject_id = spans.subject_id AND day >= first_day
    JOIN splits ON splits.subject_id = coded.subject_id
    GROUP BY 1, 2 ORDER BY 1, 2
"""


@dataclass
class Visits:
    """`has_code` is `(visits, codes)`. `patient` is each visit's row in `subject_ids` and `splits`.

    `sizes` counts each visit's codes and their ancestors. `people` numbers the person behind each of `subject_ids`,
    since one person can be several subjects. `stand_ins` gives the ancestors that some codes are read as.
    """

    codes: list[str]
    has_code: sparse.csr_array
    patient: np.ndarray
    subject_ids: np.ndarray
    splits: np.ndarray
    sizes: np.ndarray
    people: np.ndarray
    stand_ins: dict[str, list[str]] = field(default_factory=dict)

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits[self.patient] == split)

    def codes_of(self, row: int) -> list[str]:
        start, end = self.has_code.indptr[row : row + 2]
        numbers = self.has_code.indices[start:end].tolist()
        return list(dict.fromkeys(code for number in numbers for code in self.read_as(self.codes[number])))

    def read_as(self, code: str) -> list[str]:
        return self.stand_ins.get(code, [code])

    @cached_property
    def of_patients(self) -> sparse.csr_array:
        """`(patients, visits)`: 1 where the visit is the patient's."""
        rows = np.arange(len(self.patient))
        return sparse.csr_array((np.ones(len(rows), np.float32), (self.patient, rows)))

    @cached_property
    def of_people(self) -> sparse.csr_array:
        """`(people, subjects)`: 1 where the subject is that person."""
        rows = np.arange(len(self.people))
        return sparse.csr_array((np.ones(len(rows), np.float32), (self.people, rows)))

    def training_people(self, has: sparse.csr_array) -> np.ndarray:
        """For each column of `has (subjects, columns)`, how many distinct people of the training split have it."""
        return self.of_training_people(has).sum(axis=0)

    def of_training_people(self, has: sparse.csr_array) -> sparse.csr_array:
        """`has (subjects, columns)` as `(people, columns)`: 1 where a person of the training split has the column."""
        rows = np.flatnonzero(self.splits == "train")
        return ((self.of_people[:, rows] @ has[rows]) > 0).astype(np.int64)

    def training_codes(self, min_patients: int) -> list[str]:
        patients = self.training_people(self.of_patients @ self.has_code)
        return [self.codes[number] for number in np.flatnonzero(patients >= min_patients)]

    def training_nodes(self, hierarchy: Hierarchy, min_patients: int) -> list[str]:
        """The codes and ancestors at or below which `min_patients` training patients have a code."""
        paths = MultiLabelBinarizer(sparse_output=True)
        on_path = paths.fit_transform(map(hierarchy.with_ancestors, self.codes))
        patients = self.training_people(self.of_patients @ self.has_code @ on_path)
        return paths.classes_[patients >= min_patients].tolist()


def read_visits(dataset: PreparedDataset, hierarchy: Hierarchy, types: Sequence[str], scratch: Path) -> Visits:
    """The visits that hold an event of one of `types`."""
    table = dataset.codes().filter(pc.field("type").isin(list(types))).select(["code"])
    if not len(table):
        raise InputError(f"{dataset.name} has no {' or '.join(types)} codes, and H-BERT reads nothing else.")
    with duckdb.connect(config={"temp_directory": str(scratch)}) as db:
        db.execute("SET enable_progress_bar = false")
        db.register("numbered", table.append_column("number", [np.arange(len(table), dtype=np.int32)]))
        db.register("splits", dataset.splits())
        db.read_parquet(list(map(str, dataset.event_files))).create_view("events")
        db.read_parquet(str(dataset.path / "metadata" / "stays.parquet")).create_view("stays")
        found = db.sql(_VISITS).to_arrow_table()
    numbers = pc.list_flatten(found["numbers"]).to_numpy()
    ends = np.append(0, pc.list_value_length(found["numbers"]).to_numpy().cumsum()).astype(np.int32)
    has_code = sparse.csr_array((np.ones(len(numbers), np.float32), numbers, ends), shape=(len(found), len(table)))
    subject_ids, first, patient = np.unique(found["subject_id"].to_numpy(), return_index=True, return_inverse=True)
    codes = table["code"].to_pylist()
    nodes = MultiLabelBinarizer(sparse_output=True).fit_transform(map(hierarchy.with_ancestors, codes))
    sizes = np.diff((has_code @ nodes).indptr)
    splits, people = found["split"].to_numpy()[first], patient_numbers(dataset, subject_ids)
    visits = Visits(codes, has_code, patient, subject_ids, splits, sizes, people)
    if not len(visits.rows("train")):
        raise InputError(f"No training patient of {dataset.name} has a {' or '.join(types)} code.")
    return visits
