"""Runs a recipe of GLoC-EHR."""

from pathlib import Path
from typing import Any

from ...data import refuse_leakage
from ..plan import plan
from ..recipe import RECIPE_FILE, RUN_MARKER
from ..settings import Recipe
from .scheduler import Layout, Runner
from .workspace import Workspace

LAYOUT = Layout(RUN_MARKER, "data", RECIPE_FILE)


def run_recipe(source: Any, out: Path, recipe: Recipe, until: str = "evaluation") -> Workspace:
    """Bring stage `until`, and all that it needs, up to date.

    Args:
        source: The path of raw records or of a prepared dataset, or a data frame. With None, the run keeps its data.
        out: The run's folder: new, empty or an earlier run.
        recipe: The settings of every stage.
        until: The last stage to run.
    """
    workspace = Workspace(recipe, out)
    Runner(workspace, out, recipe, plan(recipe), LAYOUT).run(source, until, lambda: refuse_leakage(workspace.dataset))
    return workspace
