"""Stage `forecasting`: the forecaster learns every test, code and outcome from what the records show next."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import TrainingArguments

from ...data.aggregates import shared_quantiles
from ...distributed import on_main
from ...inference.workers import count_workers, map_in_workers
from ...models import GlocEhrConfig, GlocEhrForCausalLM, GlocEhrProcessor
from ...models.ehr_events import Timeline
from ...models.forecast_questions import ForecastResolver
from ...models.forecast_targets import FORECASTS_FILE, GRID_PROBABILITIES, GRID_SIZE, ForecastTargets
from ...models.modeling_forecaster import EhrForecaster, ForecastNetwork
from ...progress import progress
from ..examples.sampling import count_steps, examples_a_step
from ..forecasts.examples import ForecastExamples
from ..forecasts.follow_up import as_times
from ..forecasts.labelling import ExampleBuilder
from ..forecasts.patients import Patient, read_patients
from ..forecasts.scores import forecast_rows
from ..forecasts.statistics import check_calibration, fit_usual_risks, limit_horizons
from ..forecasts.targets import find_targets
from ..loop_trainer import LoopTrainer
from ..runner.workspace import Workspace
from ..trainers.forecasts import ForecasterForTraining
from ..trainers.loop import fit, make_arguments

FORECASTER_FILE, SCORES_FILE = "forecaster.safetensors", "scores.json"
BySplit = dict[str, ForecastExamples]
#: The patients from whom the quantiles of values, and the rates of moments, are taken.
SAMPLED_PATIENTS = 5000
#: The patients of the tuning and of the held-out split on whom the forecasts are checked.
CHECKED_PATIENTS = 1500


def train_forecaster(workspace: Workspace, folder: Path) -> None:
    """A source with nothing to forecast, such as a table of one row a patient, gets no forecaster."""
    settings, seed = workspace.recipe.forecasting, workspace.recipe.seed
    if not (settings.runs and (made := make_examples(workspace))):
        return
    targets, examples = made
    forecaster = fit_forecaster(workspace, targets, examples.pop("train"), folder, seed).eval()
    _check_and_save(workspace, forecaster, targets, examples, folder)


@on_main
def _check_and_save(
    workspace: Workspace, forecaster: EhrForecaster, targets: ForecastTargets, examples: BySplit, folder: Path
) -> None:
    if "tuning" in examples:
        check_calibration(forecaster, targets, examples["tuning"])
    if "held_out" in examples:
        rows = forecast_rows(forecaster, ForecastResolver(targets, workspace.vocabulary), examples["held_out"])
        (folder / SCORES_FILE).write_text(json.dumps(rows))
    targets.save(folder)
    save_file(forecaster.state_dict(), folder / FORECASTER_FILE)


def read_forecast_rows(workspace: Workspace) -> list[dict]:
    """This stage's rows of metrics.json."""
    file = workspace.folder("forecasting") / SCORES_FILE
    return json.loads(file.read_text()) if file.exists() else []


def fit_forecaster(
    workspace: Workspace, targets: ForecastTargets, train: ForecastExamples, folder: Path, seed: int
) -> EhrForecaster:
    """Steps that a small source does not need go to further networks, whose mean is better than any one."""
    settings = workspace.recipe.forecasting
    steps, random = count_steps(settings, len(train)), np.random.default_rng(seed)
    count, members = steps * examples_a_step(settings), min(settings.members, settings.max_steps // steps)
    # Each concept has weights of its own, so a source with as many concepts as patients overfits sooner.
    crowding = min(1, targets.num_concepts / len(np.unique(train.patients)))
    dropout = min(settings.dropout * (1 + 2 * crowding), max(settings.dropout, 0.5))
    forecaster = EhrForecaster(GlocEhrConfig(**_model_settings(workspace, targets, members), forecast_dropout=dropout))
    for number, member in enumerate(cast(list[ForecastNetwork], forecaster.members)):
        member.init_weights()
        if workspace.parent:
            workspace.parent.start_forecaster(member, number, targets)
        member.usual_hazards = torch.from_numpy(targets.usual_events).log()
        order = np.concatenate([random.permutation(len(train)) for _ in range(count // len(train) + 1)])[:count]
        loop = folder / (f"member_{number}" if number else "loop")
        arguments = make_arguments(TrainingArguments, settings, loop, steps, seed + number, None)
        trainer = LoopTrainer(ForecasterForTraining(member), arguments, train.collate, order.tolist())
        fit(trainer, f"Forecasts, network {number + 1} of {members}")
    return forecaster


def _model_settings(workspace: Workspace, targets: ForecastTargets, members: int) -> dict:
    width, parent = workspace.recipe.forecasting.hidden_size, workspace.parent
    width = parent.config.forecast_hidden_size if parent and parent.processor.forecasts else width
    return {"forecast_shape": targets.shape, "forecast_members": members, "forecast_hidden_size": width}


def add_forecaster(workspace: Workspace, model: GlocEhrForCausalLM, processor: GlocEhrProcessor) -> None:
    """Put this stage's output, if there is one, into a finished model."""
    if (workspace.folder("forecasting") / FORECASTS_FILE).exists():
        processor.forecasts, forecaster = load_forecaster(workspace)
        questions = workspace.recipe.questions  # Its wordings are among those that are understood.
        processor.templates, processor.horizons = questions.templates, questions.horizons
        model.config.update(_model_settings(workspace, processor.forecasts, len(forecaster.members)))
        model.model.forecaster = forecaster.to(model.device)
    elif workspace.parent:
        workspace.parent.keep_forecaster(model, processor)


def load_forecaster(workspace: Workspace) -> tuple[ForecastTargets, EhrForecaster]:
    targets = ForecastTargets.load(workspace.folder("forecasting") / FORECASTS_FILE)
    weights = load_file(workspace.folder("forecasting") / FORECASTER_FILE)
    members = sum(name.endswith("usual_hazards") for name in weights)
    forecaster = EhrForecaster(GlocEhrConfig(**_model_settings(workspace, targets, members)))
    forecaster.load_state_dict(weights)
    return targets, forecaster.eval()


@on_main
def make_examples(workspace: Workspace) -> tuple[ForecastTargets, BySplit] | None:
    """The targets, and the examples of each split that has any."""
    settings, dataset, random = workspace.recipe.forecasting, workspace.dataset, np.random.default_rng(0)
    splits = dataset.splits().to_pandas().groupby("split")["subject_id"]
    subjects = defaultdict(lambda: np.zeros(0, np.int64), {split: random.permutation(ids) for split, ids in splits})
    if not (sample := list(read_patients(dataset, subjects["train"][:SAMPLED_PATIENTS]))):
        return None
    candidates, occurrences = find_targets(dataset, workspace.vocabulary, sample)
    targets = ForecastTargets(candidates, workspace.vocabulary.num_concepts, *_fit_grid(workspace, sample))
    if workspace.parent:
        workspace.parent.restore_grid(targets)
    count = min(len(subjects["train"]), settings.moments)
    a_patient, courses = min(settings.moments_a_patient, settings.moments / count), [each.course for each in sample]
    builder = ExampleBuilder(
        dataset, workspace.vocabulary, targets, occurrences, courses, a_patient, settings.min_patients
    )
    targets.in_stay = not builder.source.follows_patients and any(len(course.starts) for course in courses)

    def examples(split: str, most: int) -> ForecastExamples | None:
        chosen = subjects[split][:most]
        workers = count_workers(torch.device("cpu"), round(len(chosen) * a_patient))
        labelled = map_in_workers(builder, partial(read_patients, dataset, chosen), workers)
        parts = list(filter(None, progress(labelled, f"Labelling the future, {split}", len(chosen))))
        return ForecastExamples.join(parts) if parts else None

    if not (builder.num_horizons or targets.in_stay or any(each.durations for each in sample)):
        return None
    if not (train := examples("train", count)):
        return None
    limit_horizons(targets, train, settings.min_patients)
    if not any(target.num_horizons for target in targets.targets):
        return None
    fit_usual_risks(targets, train)
    hours = np.expm1(4 * train.inputs.stays[:, 1])
    targets.longest_hours = 1.25 * float(shared_quantiles(hours, train.patients, [0.995])[0]) + 1
    checked = {split: examples(split, CHECKED_PATIENTS) for split in ("tuning", "held_out")}
    return targets, {"train": train} | {split: found for split, found in checked.items() if found}


def _fit_grid(workspace: Workspace, sample: list[Patient]) -> tuple[np.ndarray, np.ndarray]:
    """The concepts that have numbers, and their quantiles. One that the sample has too seldom gets a flat row."""
    vocabulary, parts = workspace.vocabulary, []
    for patient in sample:
        events = Timeline.of(patient.table, vocabulary).at(as_times(patient.course.times[-1])).events
        events = events[~np.isnan(events.value)]
        parts.append((events.concept, events.value, np.full(len(events), patient.number)))
    concept, value, patient_of = map(np.concatenate, zip(*parts, strict=True))
    concepts, order = np.flatnonzero(vocabulary.is_numeric), np.argsort(concept, kind="stable")
    grid = np.zeros((len(concepts), GRID_SIZE), np.float32)
    for row, rows in enumerate(np.split(order, concept[order].searchsorted(concepts))[1:]):
        grid[row] = np.nan_to_num(shared_quantiles(value[rows], patient_of[rows], GRID_PROBABILITIES))
    return concepts, grid
