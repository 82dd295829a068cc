"""What the examples say of each target: how far ahead it can be learned, its usual risk, and its calibration."""

import numpy as np
import torch

from ...models.forecast_targets import GRID_SIZE, USUAL_STRIDE, ForecastTargets, normal_score
from ...models.modeling_forecaster import EhrForecaster, crossing
from ..trainers.forecasts import exposure
from .examples import ForecastExamples
from .follow_up import supported_horizons
from .targets import CODED_TYPES

#: A target is calibrated if this many tuning patients had it, and its forecasts were off by no more than this.
MIN_CHECKED_PATIENTS, MAX_CALIBRATION_ERROR = 30, 0.05
CHECKED_MOMENTS, CHUNK = 20_000, 1 << 18


def _patients(examples: ForecastExamples, pairs: np.ndarray, num_targets: int) -> np.ndarray:
    """For each target, how many patients have one of the `pairs`."""
    patient_of = np.unique(examples.patients, return_inverse=True)[1]
    keys = np.unique(patient_of[pairs["moment"]] * num_targets + pairs["target"])
    return np.bincount(keys % num_targets, minlength=num_targets)


def limit_horizons(targets: ForecastTargets, examples: ForecastExamples, min_patients: int) -> None:
    """Set each target's `num_horizons`: 0 unless `min_patients` had it, and no more than as many were observed for."""
    tests, events, recorded = examples.tests, examples.events, examples.tests["bounds"].shape[1]
    had = _patients(examples, events[events["happened"]], len(targets))
    labelled = [_patients(examples, tests[tests["bounds"][:, at, 0, 0] > 0], len(targets)) for at in range(recorded)]
    for index, target in enumerate(targets.targets):
        if index < targets.num_tests:
            target.num_horizons = max((at + 1 for at, n in enumerate(labelled) if n[index] >= min_patients), default=0)
        elif had[index] < min_patients:
            target.num_horizons = 0
        elif target.kind in CODED_TYPES:
            target.num_horizons = recorded
        else:
            own = np.sort(events[events["target"] == index], order="hours")[::-1]
            longest = own["hours"][np.unique(examples.patients[own["moment"]], return_index=True)[1]]
            target.num_horizons = supported_horizons(longest, min_patients)


def fit_usual_risks(targets: ForecastTargets, examples: ForecastExamples) -> None:
    """The cohort's own distributions, which know nothing of the patient."""
    tests, count = examples.tests, targets.num_tests
    horizons, places = tests["bounds"].shape[1], GRID_SIZE // USUAL_STRIDE + 1
    counts = np.zeros((count, max(horizons, 1), 2, places + 1), np.float32)
    for horizon, side in np.ndindex(horizons, 2):
        labelled = tests[tests["bounds"][:, horizon, side, 0] > 0]
        passed_at = np.maximum(labelled["bounds"][:, horizon, side, 1] - 1, 1) + USUAL_STRIDE - 1
        np.add.at(counts[:, horizon, side], (labelled["target"], passed_at // USUAL_STRIDE), 1)
    shares = (counts.cumsum(-1) + 0.5) / (counts.sum(-1, keepdims=True) + 1)
    targets.usual_tests = np.maximum.accumulate(shares[..., :places], axis=1)

    horizons = max(1, *(target.num_horizons for target in targets.targets[count:]))
    seen, at_risk = torch.zeros(2, len(targets) - count, horizons)
    for start in range(0, len(examples), CHUNK // 64):
        batch = examples.collate(np.arange(start, min(start + CHUNK // 64, len(examples))))
        observed, happened = exposure(batch["hours"], batch["followed"], horizons)
        seen.index_add_(0, batch["events"][:, 1] - count, happened * batch["weight"][:, None])
        at_risk.index_add_(0, batch["events"][:, 1] - count, observed * (1 - happened / 2) * batch["weight"][:, None])
    targets.usual_events = ((seen + 0.1) / (at_risk + 1)).numpy()


@torch.no_grad()
def check_calibration(forecaster: EhrForecaster, targets: ForecastTargets, tuning: ForecastExamples) -> None:
    """Set each target's `is_calibrated`, from its hazards and from its tests' risks at random limits."""
    random, rows = np.random.default_rng(0), []
    moments = random.permutation(len(tuning))[:CHECKED_MOMENTS]
    for chunk in np.array_split(moments, len(moments) // 1024 + 1):
        batch = {name: tensor.to(forecaster.device) for name, tensor in tuning.collate(chunk).items()}
        bounds, hours, followed, weight = (batch.pop(name) for name in ("bounds", "hours", "followed", "weight"))
        extremes, hazards = forecaster(**batch)
        limits = torch.tensor(random.integers(GRID_SIZE // 8, GRID_SIZE // 2, bounds.shape[:-1]), device=hours.device)
        risks = crossing(extremes[:, : bounds.shape[1]], normal_score(limits))
        labels = batch["tests"][:, 1, None, None], risks, bounds[..., 1] - 1 <= limits, bounds[..., 0] > 0
        observed, seen = exposure(hours, followed, hazards.shape[1])
        risks = -torch.expm1(-hazards.exp() * observed)
        for columns in (labels, (batch["events"][:, 1, None], risks, seen, (observed > 0) * weight[:, None])):
            stacked = torch.stack([column.float().flatten() for column in torch.broadcast_tensors(*columns)])
            rows.append(stacked[:, stacked[3] > 0].cpu().numpy())
    target, risk, label, weights = np.concatenate(rows, axis=1)
    cell, size = target.astype(int) * 10 + np.minimum(10 * np.sqrt(risk), 9).astype(int), 10 * len(targets)
    errors = np.abs(np.bincount(cell, weights * (label - risk), size).reshape(-1, 10)).sum(1)
    totals, positives = (np.bincount(cell // 10, w, len(targets)) for w in (weights, weights * label))
    patients = _patients(tuning, tuning.tests, len(targets))
    patients += _patients(tuning, tuning.events[tuning.events["happened"]], len(targets))
    # A rare event would meet any absolute bound, so its error must also be small beside its rate.
    is_close = errors <= np.minimum(MAX_CALIBRATION_ERROR * totals, 0.5 * positives)
    for index, each in enumerate(targets.targets):
        each.is_calibrated = bool(patients[index] >= MIN_CHECKED_PATIENTS and is_close[index])
