"""The probabilities of forecasts. Questions about one record share one pass of the forecaster."""

from collections.abc import Sequence

import numpy as np
import torch

from .ehr_events import Events, Snapshot
from .ehr_records import RecordError
from .ehr_tasks import TaskSpec
from .forecast_inputs import make_forecast_inputs
from .forecast_questions import at_horizons
from .forecast_targets import OUTCOME, Forecast, ForecastTargets, normal_score
from .modeling_forecaster import EhrForecaster, crossing


def is_in_hospital(targets: ForecastTargets, task: TaskSpec, snapshot: Snapshot) -> bool:
    """Whether the forecaster is to take the patient as in hospital. A forecast that cannot apply to them is refused."""
    if snapshot.has_died:
        raise RecordError("The record has the patient's death before the prediction time, so nothing follows.")
    kind = targets.targets[task.forecast.target].kind if task.forecast else None
    is_discharged = not snapshot.in_hospital and (snapshot.timeline.discharges <= snapshot.time).any()
    if is_discharged and (kind == "discharge" or (targets.in_stay and kind != OUTCOME)):
        raise RecordError("This forecast is about the current stay, and the patient has been discharged by this time.")
    return snapshot.in_hospital or ((targets.in_stay or kind == "discharge") and not is_discharged)


@torch.no_grad()
def forecast_context(
    forecaster: EhrForecaster, targets: ForecastTargets, snapshots: Sequence[Snapshot]
) -> torch.Tensor:
    """`(records, forecast_hidden_size)`, the summary of each record from which all its forecasts are read."""
    inputs = make_forecast_inputs([s.events for s in snapshots], [s.in_hospital for s in snapshots], targets)
    arrays = inputs.concepts, inputs.features, inputs.record_of, inputs.stays
    return forecaster.summarize(*(torch.from_numpy(array).to(forecaster.device) for array in arrays))


@torch.no_grad()
def forecast_log_odds(
    forecaster: EhrForecaster,
    targets: ForecastTargets,
    forecasts: Sequence[Forecast],
    records: Sequence[Events],
    in_hospital: Sequence[bool],
) -> np.ndarray:
    """`(rows,)`, for a forecast, a record and a flag in each row. Rows with the very same `Events` are one record."""
    firsts = {id(events): row for row, events in enumerate(records)}
    number_of = {key: number for number, key in enumerate(firsts)}
    rows = firsts.values()
    inputs = make_forecast_inputs([records[row] for row in rows], [in_hospital[row] for row in rows], targets)
    record = np.array([number_of[id(events)] for events in records])
    target, side, place = np.array([(each.target, each.side, each.place) for each in forecasts]).T
    hours, is_test = np.array([each.hours for each in forecasts]), target < targets.num_tests

    # Each distinct pair is computed once, so that rounding cannot put two limits or horizons out of order.
    keys, pair_of = np.unique(target * len(firsts) + record, return_inverse=True)
    asked, asked_of = np.divmod(keys, len(firsts))
    pairs = np.stack([asked_of, asked, inputs.own_positions(targets, asked_of, asked)], axis=1)
    tests = int(np.count_nonzero(asked < targets.num_tests))
    arrays = inputs.concepts, inputs.features, inputs.record_of, inputs.stays, pairs[:tests], pairs[tests:]
    device = forecaster.device
    extremes, hazards = (out.cpu().double() for out in forecaster(*(torch.from_numpy(a).to(device) for a in arrays)))

    risks = np.zeros(len(hours))
    if tests:
        limits = torch.from_numpy(normal_score(place[is_test]))[:, None]
        crossed = crossing(extremes[pair_of[is_test], :, side[is_test]], limits)
        risks[is_test] = at_horizons(crossed.numpy(), hours[is_test])
    if tests < len(pairs):
        happened = -np.expm1(-np.exp(hazards.numpy()).cumsum(1))
        risks[~is_test] = at_horizons(happened[pair_of[~is_test] - tests], hours[~is_test])
    return np.log(risks) - np.log1p(-risks)
