"""Runs a recipe's stages in order, and redoes only those whose settings or inputs have changed.

A stage works in `stages/<name>.partial`, where a killed run finds its checkpoints, and takes the place of
`stages/<name>` only when it is done. So a wrong setting loses nothing that was finished. Every process of a
launch runs every stage's function, and the main one keeps the folders.
"""

import hashlib
import json
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

import transformers
import yaml
from rich.console import Console

from .. import __version__
from ..data import DataSettings, is_prepared, prepare, print_audit, source_fingerprint
from ..distributed import on_main, processes
from ..errors import InputError
from .claiming import claimed
from .launch import check_batches
from .loop import WEIGHTS_FILE, keep_freed_memory, quiet_libraries
from .plan import plan
from .settings import Recipe
from .workspace import Workspace

RUN_MARKER, STAMP_FILE = ".gloc-run", "stage.json"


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
    prepared_with = _stamp(out / "stages" / "data").get("settings")
    if recipe.data != DataSettings() and recipe.data.model_dump(mode="json") != prepared_with:
        raise InputError(f"The data in {out} was prepared with other `data` settings. Give the source again.")
    return None


class Runner:
    def __init__(self, workspace: Workspace):
        self.workspace, self.out, self.stages = workspace, workspace.out, plan(workspace.recipe)
        self.console = Console(stderr=True, highlight=False, markup=False)

    def ancestors(self, name: str) -> set[str]:
        needs = self.stages[name].needs if name in self.stages else ()
        return set(needs).union(*map(self.ancestors, needs))

    @on_main
    def update_data(self, source: Path, key: str) -> None:
        folder = self.workspace.folder("data")
        if _stamp(folder).get("key") == key and is_prepared(self.out / "data"):
            self.console.print("data: up to date", style="dim")
            return
        self.console.print("data", style="bold")
        start, before = time.monotonic(), _stamp(folder)
        # If the run dies between the new data and its stamp, the old stamp must not vouch for it.
        _write_stamp(folder, {"id": uuid.uuid4().hex})
        try:
            dataset = prepare(source, self.out / "data", self.workspace.recipe.data)
        except InputError:
            _write_stamp(folder, before)
            raise
        self._withdraw("data")
        _write_stamp(folder, _finished(key, start) | {"settings": self.workspace.recipe.data.model_dump(mode="json")})
        print_audit(dataset)

    def update(self, name: str) -> None:
        partial, start = self.workspace.folder(name).with_suffix(".partial"), time.monotonic()
        if key := self._begin(name, partial):
            transformers.set_seed(self.workspace.recipe.seed)
            self.stages[name].run(self.workspace, partial)
            self._finish(name, partial, _finished(key, start))

    @on_main
    def _begin(self, name: str, partial: Path) -> str | None:
        """The digest of the stage's settings and inputs, or None if it is up to date."""
        stage, folder = self.stages[name], self.workspace.folder(name)
        settings = self.workspace.recipe.model_dump(mode="json", include=set(stage.sections))
        inputs = [__version__, settings, [_stamp(self.workspace.folder(need)).get("id") for need in stage.needs]]
        key = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        if _stamp(folder).get("key") == key and all((self.out / item).exists() for item in stage.publishes):
            self.console.print(f"{name}: up to date", style="dim")
            return None
        self.console.print(name, style="bold")
        if _stamp(partial).get("key") != key:
            _remove(partial)
            _write_stamp(partial, {"key": key})
        return key

    @on_main
    def _finish(self, name: str, partial: Path, stamp: dict[str, Any]) -> None:
        stage, folder = self.stages[name], self.workspace.folder(name)
        self._withdraw(name)
        (folder / STAMP_FILE).unlink(missing_ok=True)
        _remove(folder)
        for item in stage.publishes:
            (partial / item).rename(self.out / item)
        for weights in list(partial.rglob(WEIGHTS_FILE)):
            weights.unlink()
        _write_stamp(partial, stamp)
        partial.rename(folder)

    def _withdraw(self, changed: str) -> None:
        """Remove the model and results that came from an earlier output of stage `changed`."""
        for name, stage in self.stages.items():
            if changed in {name, *self.ancestors(name)}:
                for item in stage.publishes:
                    _remove(self.out / item)


def _finished(key: str, start: float) -> dict[str, Any]:
    """The id is new each time, so that all that read an earlier output is stale, even under the same settings."""
    return {"key": key, "id": uuid.uuid4().hex, "seconds": round(time.monotonic() - start, 1)}


def _stamp(folder: Path) -> dict[str, Any]:
    file = folder / STAMP_FILE
    return json.loads(file.read_text()) if file.exists() else {}


def _write_stamp(folder: Path, stamp: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "stage.part").write_text(json.dumps(stamp))
    (folder / "stage.part").replace(folder / STAMP_FILE)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
