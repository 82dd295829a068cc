"""Stage `comparators`: existing scores as further systems. It runs first, so that a wrong one costs no training."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from ...data import PreparedDataset, source_fingerprint
from ...data.comparators import read_scores
from ...distributed import on_main
from ...evaluation.predictions import Predictions, comparator_tables, read_predictions, write_predictions
from ...folders import scratch_folder
from ...progress import say
from ..runner.scheduler import Stage
from ..runner.workspace import Workspace
from ..settings import Recipe


def with_comparators(stages: dict[str, Stage], recipe: Recipe, source: Any) -> dict[str, Stage]:
    """`stages`, with this one first if the recipe has comparators."""
    if not recipe.comparators:
        return stages
    files = tuple(source_fingerprint(each.file) for each in recipe.comparators.values() if each.file)
    own = Stage(partial(write_comparators, source), ("data",), ("comparators",), (), files)
    evaluation = replace(stages["evaluation"], needs=(*stages["evaluation"].needs, "comparators"))
    return {"comparators": own} | stages | {"evaluation": evaluation}


@on_main
def write_comparators(source: Any, workspace: Workspace, folder: Path) -> None:
    dataset = workspace.dataset
    for name, comparator in workspace.given.comparators.items():
        with scratch_folder(folder) as scratch:
            scores = read_scores(name, comparator, source, dataset, workspace.given.data, scratch)
        write_predictions(folder, {name: comparator_tables(scores, comparator.reverse)})
        for task, table in scores.items():
            say(f"{name} has a score for {len(table):,} of the {len(dataset.labels(task)):,} cases of {task}.")


def comparator_predictions(workspace: Workspace, dataset: PreparedDataset) -> Predictions:
    """Each comparator on the cases that `dataset` holds out."""
    if not workspace.given.comparators:
        return {}
    held_out = dataset.splits().filter(pc.field("split") == "held_out")["subject_id"].combine_chunks()
    return {
        name: {task: table.filter(pc.is_in(table["subject_id"], held_out)) for task, table in tables.items()}
        for name, tables in read_predictions(workspace.folder("comparators")).items()
    }
