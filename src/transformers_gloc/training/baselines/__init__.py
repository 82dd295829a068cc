"""Stage `baselines`: the simple alternatives, on the same cases and inputs as the model."""

from pathlib import Path

from ...evaluation.predictions import prediction_table, write_predictions
from ...progress import progress
from ..workspace import Workspace
from .boosting import FEATURES, boost


def train_baselines(workspace: Workspace, folder: Path) -> None:
    settings, store = workspace.recipe.baselines, workspace.store
    jobs = [(system, task) for system in settings.systems for task in workspace.dataset.tasks]
    for system, task in progress(jobs, "Baselines"):
        known, held_out = (
            store.labelled("train", task) + store.labelled("tuning", task),
            store.labelled("held_out", task),
        )
        features = FEATURES[system]([store.events(case.record) for case in known + held_out], workspace.vocabulary)
        probabilities = boost(features, known, settings.folds, workspace.recipe.seed)
        write_predictions(folder, {system: {task: prediction_table(held_out, probabilities)}})
