"""Patients, their stays and outcomes. Times are seconds since 1970, in whole minutes."""

from dataclasses import dataclass, fields

import numpy as np
import pandas as pd

from .catalog import OUTCOMES, Catalog

MINUTE, HOUR, DAY, YEAR = 60, 3_600, 86_400, 31_557_600
OPENING, CLOSING = (int(np.datetime64(day, "s").astype(np.int64)) for day in ("2015-01-01", "2023-01-01"))
BRIEF_SHARE = 0.06  # stays under 48 hours, which the admission tasks leave out
RETURN_SHARE = 0.3  # of those not readmitted within 30 days, the share who come back later


@dataclass(frozen=True)
class Patients:
    id: np.ndarray
    birth: np.ndarray
    female: np.ndarray


@dataclass(frozen=True)
class Stays:
    patient: np.ndarray  # a row of `Patients`
    start: np.ndarray
    end: np.ndarray
    conditions: np.ndarray  # [stay, condition]
    risks: np.ndarray  # [stay, task], in the order of `OUTCOMES`
    labels: np.ndarray  # [stay, task]

    def label(self, task: str) -> np.ndarray:
        return self.labels[:, list(OUTCOMES).index(task)]


def to_minutes(seconds: np.ndarray) -> np.ndarray:
    return (seconds // MINUTE).astype(np.int64) * MINUTE


def draw_stays(rng: np.random.Generator, catalog: Catalog, ids: np.ndarray) -> tuple[Patients, Stays]:
    """Admit every patient, then admit again those who come back, until none does."""
    start = to_minutes(rng.uniform(OPENING, CLOSING, len(ids)))
    age = rng.triangular(19, 72, 92, len(ids))
    female = rng.random(len(ids)) < 0.5
    patients = Patients(ids, (start - age * YEAR).astype(np.int64) // DAY * DAY, female)
    chronic = np.zeros((len(ids), len(catalog.conditions)), dtype=bool)
    _draw_conditions(rng, catalog, chronic, "chronic", scale=age / 61)
    chronic[:, catalog.condition_index(["C61"])] &= ~female[:, None]

    rounds, patient = [], np.arange(len(ids))
    while len(patient):
        stays = _admit(rng, catalog, patient, start, chronic[patient])
        rounds.append(stays)
        count, readmitted = len(patient), stays.label("readmission")
        gap = np.where(readmitted, rng.uniform(2, 28, count), 40 + rng.exponential(250, count))
        start = stays.end + to_minutes(gap * DAY)
        # A readmission is written even after closing, so that no label depends on where the source ends.
        returns = readmitted | (~stays.label("mortality") & (rng.random(count) < RETURN_SHARE) & (start < CLOSING))
        patient, start = patient[returns], start[returns]

    columns = {field.name: np.concatenate([getattr(part, field.name) for part in rounds]) for field in fields(Stays)}
    order = np.argsort(columns["patient"], kind="stable")
    return patients, Stays(**{name: column[order] for name, column in columns.items()})


def _admit(
    rng: np.random.Generator, catalog: Catalog, patient: np.ndarray, start: np.ndarray, has: np.ndarray
) -> Stays:
    count = len(patient)
    reasons = catalog.conditions.query("kind == 'admitting'")["share"]
    has[np.arange(count), rng.choice(reasons.index, count, p=reasons / reasons.sum())] = True
    _draw_conditions(rng, catalog, has, "acute")

    log_odds = [
        outcome.base_log_odds
        + has[:, catalog.condition_index([cause.condition for cause in outcome.causes])]
        @ np.array([cause.log_odds for cause in outcome.causes])
        for outcome in OUTCOMES.values()
    ]
    risks = 1 / (1 + np.exp(-np.stack(log_odds, axis=1)))
    labels = rng.random(risks.shape) < risks
    outcomes = dict(zip(OUTCOMES, labels.T, strict=True))  # views of `labels`
    brief = rng.random(count) < BRIEF_SHARE
    outcomes["long_stay"] &= ~brief
    outcomes["readmission"] &= ~outcomes["mortality"]
    _draw_conditions(rng, catalog, has, "complication", outcomes=outcomes)

    days = np.select(
        [brief, outcomes["long_stay"]],
        [rng.uniform(1.1, 1.9, count), 7.1 + np.minimum(rng.exponential(3.5, count), 50)],
        rng.triangular(2.1, 3, 6.9, count),
    )
    return Stays(patient, start, start + to_minutes(days * DAY), has, risks, labels)


def _draw_conditions(
    rng: np.random.Generator,
    catalog: Catalog,
    has: np.ndarray,
    kind: str,
    scale: np.ndarray | float = 1.0,
    outcomes: dict[str, np.ndarray] | None = None,
) -> None:
    """Fill the columns of `has` for one kind of condition, in the table's order, so each may follow an earlier one."""
    known = dict(zip(catalog.conditions["code"], has.T, strict=True)) | (outcomes or {})
    for row in catalog.conditions[catalog.conditions["kind"] == kind].itertuples():
        share = row.share if pd.isna(row.given) else np.where(known[row.given], row.share_given, row.share)
        has[:, row.Index] = rng.random(len(has)) < share * scale
