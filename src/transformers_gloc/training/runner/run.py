"""Runs a recipe of GLoC-EHR."""

from pathlib import Path
from typing import Any

from ...data import refuse_leakage
from ...data.comparators import without_scores
from ..overview import print_plan
from ..plan import plan
from ..recipe import RECIPE_FILE, RUN_MARKER
from ..resources import check_resources
from ..settings import Recipe
from ..stages.comparators import with_comparators
from ..stages.parent import fit_to_parent, keep_parents_patients_in_training, with_parent
from .folds import check_folds, cross_validate
from .scheduler import Layout, Runner
from .workspace import Workspace

LAYOUT = Layout(RUN_MARKER, "data", RECIPE_FILE)


def run_recipe(source: Any, out: Path, recipe: Recipe, until: str = "evaluation") -> Workspace:
    """Bring stage `until`, and all that it needs, up to date.

    Args:
        source: The path of raw records or of a prepared dataset, or a data frame. With None, the run keeps its data.
        out: The run's folder: new, empty or an earlier run.
        recipe: The settings of every stage.
        until: The last stage to run. With folds, that of each fold.
    """
    check_folds(out, recipe)
    recipe = recipe.model_copy(update={"data": without_scores(recipe.data, recipe.comparators, source)})
    workspace = Workspace(recipe := fit_to_parent(recipe, out), out)

    if recipe.folds:
        cross_validate(source, workspace, LAYOUT, until, run_recipe)
        return workspace
    runner = Runner(workspace, out, recipe, with_comparators(with_parent(plan(recipe), recipe), recipe, source), LAYOUT)

    def check_data() -> None:
        keep_parents_patients_in_training(workspace)
        refuse_leakage(workspace.dataset)
        coming = [name for name in runner.needed_for(until) if not workspace.folder(name).exists()]
        print_plan(workspace, coming)
        check_resources(workspace.recipe, workspace.dataset, out, coming)

    runner.run(source, until, check_data)
    return workspace
