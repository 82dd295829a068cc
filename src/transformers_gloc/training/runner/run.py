"""Runs a recipe's stages in order, and redoes only those whose settings or inputs have changed."""

import time
import uuid
from pathlib import Path

import transformers
import yaml
from accelerate.utils import release_memory

from ...data import DataSettings, is_prepared, prepare, print_audit, source_fingerprint
from ...distributed import on_main, processes
from ...errors import InputError
from ..plan import plan
from ..settings import Recipe
from ..trainers.loop import keep_freed_memory, quiet_libraries
from .claiming import claimed
from .launch import check_batches
from .stage_cache import announce, finished_stamp, read_stamp, remove, update_stage, write_stamp
from .workspace import Workspace

RUN_MARKER = ".gloc-run"


def run_recipe(source: Path | None, out: Path, recipe: Recipe, until: str = "evaluation") -> Workspace:
    """Bring stage `until`, and all that it needs, up to date. With no `source`, the run's data stays as it is."""
    quiet_libraries()
    keep_freed_memory()
    if until not in (stages := plan(recipe)):
        raise InputError(f"There is no stage {until!r}. The stages are {', '.join(stages)}.")
    check_batches(recipe, processes().num_processes)
    data_key = _data_key(source, out, recipe)
    with claimed(out, RUN_MARKER):
        runner = Runner(Workspace(recipe, out))
        if source is not None and data_key is not None:
            runner.update_data(source, data_key)
        needed = runner.ancestors(until) | {until}
        for name in filter(needed.__contains__, runner.stages):
            runner.update(name)
        on_main((out / "recipe.yaml").write_text)(yaml.safe_dump(recipe.model_dump(mode="json"), sort_keys=False))
        return runner.workspace


@on_main
def _data_key(source: Path | None, out: Path, recipe: Recipe) -> str | None:
    """The source's fingerprint, or None where the run keeps the data that it has."""
    if source is not None and source.resolve() != (out / "data").resolve():
        return source_fingerprint(source, recipe.data)
    if not is_prepared(out / "data"):
        raise InputError(f"{out} holds no data yet. Give the source.")
    prepared_with = read_stamp(out / "stages" / "data").get("settings")
    if recipe.data != DataSettings() and recipe.data.model_dump(mode="json") != prepared_with:
        raise InputError(f"The data in {out} was prepared with other `data` settings. Give the source again.")
    return None


class Runner:
    def __init__(self, workspace: Workspace):
        self.workspace, self.out, self.stages = workspace, workspace.out, plan(workspace.recipe)

    def ancestors(self, name: str) -> set[str]:
        needs = self.stages[name].needs if name in self.stages else ()
        return set(needs).union(*map(self.ancestors, needs))

    @on_main
    def update_data(self, source: Path, key: str) -> None:
        folder = self.workspace.folder("data")
        if not announce(folder, key, not is_prepared(self.out / "data")):
            return
        start, before = time.monotonic(), read_stamp(folder)
        # If the run dies between the new data and its stamp, the old stamp must not vouch for it.
        write_stamp(folder, {"id": uuid.uuid4().hex})
        try:
            dataset = prepare(source, self.out / "data", self.workspace.recipe.data)
        except InputError:
            write_stamp(folder, before)
            raise
        self._withdraw("data")
        write_stamp(
            folder, finished_stamp(key, start) | {"settings": self.workspace.recipe.data.model_dump(mode="json")}
        )
        print_audit(dataset)

    def update(self, name: str) -> None:
        stage, recipe = self.stages[name], self.workspace.recipe

        def work(partial: Path) -> None:
            transformers.set_seed(recipe.seed)
            stage.run(self.workspace, partial)
            if recipe.backbone.name:  # A trainer refers to itself, and so would keep a large model and its optimizer.
                release_memory()

        def publish(partial: Path) -> None:
            self._withdraw(name)
            for item in stage.publishes:
                (partial / item).rename(self.out / item)

        settings = recipe.model_dump(mode="json", include=set(stage.sections))
        inputs = [settings, [read_stamp(self.workspace.folder(need)).get("id") for need in stage.needs]]
        is_damaged = not all((self.out / item).exists() for item in stage.publishes)
        update_stage(self.workspace.folder(name), inputs, work, publish, is_damaged)

    def _withdraw(self, changed: str) -> None:
        """Remove the model and results that came from an earlier output of stage `changed`."""
        for name, stage in self.stages.items():
            if changed in {name, *self.ancestors(name)}:
                for item in stage.publishes:
                    remove(self.out / item)
