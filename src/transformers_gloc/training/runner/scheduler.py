"""Runs stages in order, and redoes only those whose settings or inputs have changed. GLoC-EHR and H-BERT share it.

What a user takes from a run lies at the top of its folder: the model, its results and the settings that made them.
These always belong together, and stay there until their successors exist.
"""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
import yaml
from accelerate.utils import release_memory

from ...data import DataSettings, is_prepared, prepare, print_audit, source_fingerprint, source_path
from ...distributed import is_main, on_main, processes
from ...errors import InputError
from ...folders import locked, move, remove, reporting_full_disk, require_ours, write_text
from ...process_state import isolated
from ...progress import say
from ..recipe import LATEST_SETTINGS, settings_as_yaml
from .launch import check_batches
from .stage_cache import announce, finished_stamp, read_stamp, update_stage, write_stamp

#: This file exists while the run's data is newer than its finished model.
NEWER_DATA = "stages/newer-data"
#: A model and its results move here when a new model, with no results yet, takes their place.
PREVIOUS = "stages/previous"


@dataclass(frozen=True)
class Stage:
    """One step of a run.

    Attributes:
        run: Given the workspace and an empty or half-finished folder, writes the stage's output there.
        needs: The stages whose output it reads.
        sections: The sections of the settings that it reads.
        publishes: What is moved from its folder to the top of the run. The runner writes the file of settings.
        inputs: Anything else that it depends on, such as the fingerprint of a file that a setting names.
    """

    run: Callable[[Any, Path], object]
    needs: tuple[str, ...]
    sections: tuple[str, ...]
    publishes: tuple[str, ...] = ()
    inputs: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Layout:
    """The names, within a run's folder, of the file that marks it as ours, of its dataset and of its settings."""

    marker: str
    data: str
    settings: str


@contextmanager
def claimed(out: Path, marker: str) -> Iterator[None]:
    """Mark `out` as ours, unless it is someone else's folder, and keep other commands out of it meanwhile."""

    @on_main
    def claim() -> None:
        require_ours(out, marker)
        out.mkdir(parents=True, exist_ok=True)
        (out / marker).touch()
        stack.enter_context(locked(out / "stages" / ".lock", out))

    with reporting_full_disk(out), ExitStack() as stack:
        claim()
        yield


class Runner:
    """Brings the stages in `out` up to date. `settings` has a `seed`, a `data` section and the stages' sections."""

    def __init__(self, workspace: Any, out: Path, settings: Any, stages: dict[str, Stage], layout: Layout):
        self.workspace, self.out, self.settings, self.stages, self.layout = workspace, out, settings, stages, layout

    def run(self, source: Any, until: str, check_data: Callable[[], None] | None = None) -> None:
        """Update stage `until` and all that it needs. With no `source`, the run's data stays as it is.

        `check_data` is called before any stage, whether or not the data has changed.
        """
        if until not in self.stages:
            raise InputError(f"There is no stage {until!r}. The stages are {', '.join(self.stages)}.")
        needed = self.needed_for(until)
        with isolated():
            check_batches(self.settings, processes().num_processes)
            fingerprint, self.settings = on_main(self._read_source)(source)
            with claimed(self.out, self.layout.marker), self._remembering_settings():
                if fingerprint is not None:
                    on_main(self._update_data)(source, fingerprint)
                if check_data:
                    on_main(check_data)()
                for name in needed:
                    self._update(name)
                    # A first model replaces nothing, so it need not wait for its results.
                    if self.stages[name].publishes and not on_main(self._has_published)():
                        on_main(self._publish)([name])
                on_main(self._publish)(needed)

    def needed_for(self, until: str) -> list[str]:
        """That stage and all that it needs, in their order."""
        return [name for name in self.stages if name in {until, *self._ancestors(until)}]

    def _folder(self, name: str) -> Path:
        return self.out / "stages" / name

    def _ancestors(self, name: str) -> set[str]:
        needs = self.stages[name].needs if name in self.stages else ()
        return set(needs).union(*map(self._ancestors, needs))

    def _read_source(self, source: Any) -> tuple[str | None, Any]:
        """The source's fingerprint, or None if the run keeps its data, and the settings that hold for that data."""
        data = self.out / self.layout.data
        if source is not None and source_path(source) != data.resolve():
            return source_fingerprint(source, self.settings.data), self.settings
        if not is_prepared(data):
            raise InputError(f"{self.out} holds no data yet. Give the source.")
        used = DataSettings.model_validate(read_stamp(self._folder("data")).get("settings", {}))
        compared = self.settings.data, used, DataSettings()
        given, *fitting = (yaml.safe_load(settings_as_yaml(each, absolute_paths=True)) for each in compared)
        if given not in fitting:
            raise InputError(f"The data in {self.out} was prepared with other `data` settings. Give the source again.")
        return None, self.settings.model_copy(update={"data": used})

    @contextmanager
    def _remembering_settings(self) -> Iterator[None]:
        """A run that is started again with no recipe goes on with these settings, unless they turn out to be wrong."""
        file, write = self.out / LATEST_SETTINGS, on_main(write_text)
        earlier = file.read_text(encoding="utf-8") if file.exists() else None
        write(file, settings_as_yaml(self.settings, absolute_paths=True))
        if not on_main(self._has_published)():
            write(self.out / self.layout.settings, settings_as_yaml(self.settings))
        try:
            yield
        except InputError:
            if earlier is not None and is_main():
                write_text(file, earlier)
            raise

    def _update_data(self, source: Any, fingerprint: str) -> None:
        folder, data = self._folder("data"), self.out / self.layout.data
        if not announce(folder, fingerprint, not is_prepared(data)):
            return
        start, before, was_newer = time.monotonic(), read_stamp(folder), (self.out / NEWER_DATA).exists()
        # If the run dies between the new data and its stamp, the old stamp must not vouch for that data.
        write_stamp(folder, {"id": uuid.uuid4().hex})
        if self._has_published():
            (self.out / NEWER_DATA).touch()
        try:
            dataset = prepare(source, data, self.settings.data)
        except InputError:
            write_stamp(folder, before)
            if not was_newer:
                remove(self.out / NEWER_DATA)
            raise
        used = yaml.safe_load(settings_as_yaml(self.settings.data, absolute_paths=True))
        write_stamp(folder, finished_stamp(fingerprint, start) | {"settings": used})
        print_audit(dataset)

    def _update(self, name: str) -> None:
        stage, folder = self.stages[name], self._folder(name)

        def work(partial: Path) -> None:
            transformers.set_seed(self.settings.seed)
            stage.run(self.workspace, partial)
            if self.layout.settings in stage.publishes:
                on_main(write_text)(partial / self.layout.settings, settings_as_yaml(self.settings))
            if getattr(getattr(self.settings, "backbone", None), "name", None):
                release_memory()  # A trainer refers to itself, and so would keep a large model and its optimizer.

        sections = self.settings.model_dump(mode="json", include=set(stage.sections))
        inputs = [sections, [read_stamp(self._folder(need)).get("id") for need in stage.needs], *stage.inputs]
        is_damaged = not all((folder / item).exists() or (self.out / item).exists() for item in self._outputs([name]))
        update_stage(folder, inputs, work, is_damaged)

    def _outputs(self, names: Any) -> set[str]:
        return {item for name in names for item in self.stages[name].publishes} - {self.layout.settings}

    def _has_published(self) -> bool:
        return any((self.out / item).exists() for item in self._outputs(self.stages))

    def _publish(self, names: list[str]) -> None:
        """Move what the stages `names` have finished to the top of the run. After a kill, it is simply done again."""
        waiting = {
            item: name for name in names for item in self.stages[name].publishes if (self._folder(name) / item).exists()
        }
        later = [name for name in self.stages if name not in names and self._ancestors(name) & set(waiting.values())]
        if outdated := {item for item in self._outputs(later) if (self.out / item).exists()}:
            (self.out / PREVIOUS).mkdir(exist_ok=True)
            for item in sorted(outdated | waiting.keys()):
                if (self.out / item).exists():
                    move(self.out / item, self.out / PREVIOUS / item)
            say(f"The earlier model and its results are in {self.out / PREVIOUS}, until the new one has its own.")
        for item, name in waiting.items():
            move(self._folder(name) / item, self.out / item)
        for name in names:  # Several stages may have written the settings, of which the last has been taken.
            remove(self._folder(name) / self.layout.settings)
        if self.layout.settings in waiting:
            remove(self.out / NEWER_DATA)
            if not later:
                remove(self.out / PREVIOUS)
