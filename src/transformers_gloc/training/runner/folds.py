"""Cross-validation: an ordinary run for each fold of the patients, and one evaluation of their pooled predictions."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...data import DataSettings, refuse_leakage
from ...data.dataset import HeldOutDataset
from ...data.splitting import audit_of_splits, fold_splits, write_with_splits
from ...distributed import on_main
from ...errors import InputError
from ...evaluation.pooling import write_pooled_results
from ...progress import say
from ..plan import plan
from ..recipe import FOLDS_FOLDER, fold_folders
from ..settings import Recipe
from ..stages.comparators import comparator_predictions, with_comparators
from .scheduler import Layout, Runner, Stage
from .stage_cache import read_stamp
from .workspace import Workspace


def cross_validate(
    source: Any, workspace: Workspace, layout: Layout, until: str, run_fold: Callable[[Path, Path, Recipe, str], object]
) -> None:
    """Bring stage `until` of every fold up to date with `run_fold`. After the last stage, pool their results."""
    recipe, out, own = workspace.given, workspace.out, plan(workspace.given)
    assert recipe.folds
    if until not in own:
        raise InputError(f"There is no stage {until!r}. The stages are {', '.join(own)}.")
    runs = fold_folders(out, recipe.folds)

    def stages() -> dict[str, Stage]:
        results = tuple(read_stamp(run / "stages" / "evaluation").get("id") for run in runs)
        pooling = Stage(_pool, ("splits",), ("evaluation",), own["evaluation"].publishes, results)
        return with_comparators({"splits": Stage(_split, ("data",), ("folds",)), "evaluation": pooling}, recipe, source)

    def check_data() -> None:
        refuse_leakage(workspace.dataset)

    for stage in ("comparators", "splits") if recipe.comparators else ("splits",):
        runner = Runner(workspace, out, recipe, stages(), layout)
        runner.run(source if stage == next(iter(runner.stages)) else None, stage, check_data)
    # The data is read and labelled by now, so a fold keeps only the settings that act on a prepared dataset.
    data = DataSettings(allow=runner.settings.data.allow, memory_gb=recipe.data.memory_gb)
    of_fold = recipe.model_copy(update={"folds": None, "comparators": {}, "data": data})
    for number, run in enumerate(runs, 1):
        say(f"Fold {number} of {recipe.folds}, in {run}", "bold")
        run_fold(workspace.folder("splits") / str(number), run, of_fold, until)
    if until == "evaluation":
        Runner(workspace, out, recipe, stages(), layout).run(None, until)


def check_folds(out: Path, recipe: Recipe) -> None:
    """A run with folds and one without keep their results in the same files, so neither takes the other's folder."""
    if recipe.folds and (out / "stages" / "vocabulary").exists():
        raise InputError(f"{out} holds a run without folds. Give another folder for the cross-validation.")
    if not recipe.folds and (out / FOLDS_FOLDER).is_dir() and (out / "stages" / "splits").is_dir():
        raise InputError(f"{out} holds a cross-validation. Give --folds to go on with it, or another folder.")


@on_main
def _split(workspace: Workspace, folder: Path) -> None:
    dataset, folds, seed = workspace.dataset, workspace.given.folds or 0, workspace.given.data.seed
    for number, splits in enumerate(fold_splits(dataset, folds, seed), 1):
        write_with_splits(dataset, splits, f"fold {number} of {folds}, seed {seed}", folder / str(number))


@on_main
def _pool(workspace: Workspace, folder: Path) -> None:
    recipe, dataset = workspace.given, HeldOutDataset(workspace.dataset.path)
    method = f"{recipe.folds} folds by patient, each held out from the model that scores it"
    dataset.audit = audit_of_splits(dataset, dataset.splits(), method)
    runs, others = fold_folders(workspace.out, recipe.folds or 0), comparator_predictions(workspace, dataset)
    write_pooled_results(folder, runs, dataset, others, recipe.evaluation.resamples)
