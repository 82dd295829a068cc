"""Stage `baselines`: the simple alternatives, on the same cases and inputs as the model."""

from pathlib import Path

from ...distributed import on_main
from ...evaluation.metrics.scores import metric_row
from ...evaluation.predictions import prediction_file, prediction_table, write_predictions
from ...progress import progress
from ..runner.workspace import Workspace
from ..settings import System
from .boosting import boost
from .cases import Results, held_out_cases
from .features import counts, fit_on_features, summaries
from .linear import regress

ON_FEATURES = ("lightgbm_counts", "lightgbm_summaries", "logistic_counts")
#: Trained by a `Trainer`, which needs every process.
NETWORKS = ("gru", "retain", "ehr_bert_multi_task", "ehr_bert_single_task")


def train_baselines(workspace: Workspace, folder: Path) -> None:
    """Predictions are written as each task ends, and a resumed stage does only those that are missing."""
    for system in progress(workspace.recipe.baselines.systems, "Baselines"):
        if tasks := _open_tasks(system, workspace, folder):
            (_answer if system in NETWORKS else on_main(_answer))(system, workspace, tasks, folder)


def training_sample_rows(workspace: Workspace) -> list[dict]:
    """Rows of metrics.json for each system and task whose training cases `baselines.training_cases` has cut."""
    settings, dataset, rows = workspace.recipe.baselines, workspace.dataset, []
    for task in dataset.tasks:
        count = len(dataset.labels(task, "train")) + len(dataset.labels(task, "tuning"))
        if count > settings.training_cases:
            for system in set(settings.systems).intersection(ON_FEATURES):
                rows.append(metric_row(system, task, "training_cases", settings.training_cases))
                rows.append(metric_row(system, task, "trained_on_sample_from", count))
    return sorted(rows, key=lambda row: row["system"])


@on_main
def _open_tasks(system: System, workspace: Workspace, folder: Path) -> list[str]:
    """The tasks that are still to be answered. One with no held-out case gets its empty file here."""
    missing = [task for task in workspace.dataset.tasks if not prediction_file(folder, system, task).exists()]
    tasks = [task for task in missing if held_out_cases(workspace, task)]
    write_predictions(folder, {system: {task: prediction_table([], []) for task in missing if task not in tasks}})
    return tasks


def _answer(system: System, workspace: Workspace, tasks: list[str], folder: Path) -> None:
    for task, cases, probabilities in _run(system, workspace, tasks, folder / system):
        on_main(write_predictions)(folder, {system: {task: prediction_table(cases, probabilities)}})


def _run(system: System, workspace: Workspace, tasks: list[str], folder: Path) -> Results:
    """A system that is not on by default is imported when it is chosen."""
    match system:
        case "lightgbm_counts":
            return fit_on_features(workspace, tasks, counts, boost)
        case "lightgbm_summaries":
            return fit_on_features(workspace, tasks, summaries, boost)
        case "logistic_counts":
            return fit_on_features(workspace, tasks, lambda *records: counts(*records).log1p(), regress)
        case "gru" | "retain":
            from .neural import run_recurrent
            from .recurrent import Gru, Retain

            return run_recurrent(workspace, tasks, folder, Gru if system == "gru" else Retain)
        case "ehr_bert_multi_task" | "ehr_bert_single_task":
            from .neural import run_ehr_bert

            return run_ehr_bert(workspace, tasks, folder, multi_task=system == "ehr_bert_multi_task")
        case "text_embeddings":
            from .embeddings import run_text_embeddings

            return run_text_embeddings(workspace, tasks)
        case "zero_shot_direct" | "zero_shot_cot":
            from .zero_shot import run_zero_shot

            return run_zero_shot(workspace, tasks, chain_of_thought=system == "zero_shot_cot")
