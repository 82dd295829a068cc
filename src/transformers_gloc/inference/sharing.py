"""Batches of work that the processes of a launch share, and that a stage which was killed does not do again."""

import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..distributed import is_launched, is_main, on_main, processes, shared_map
from ..folders import remove
from .workers import map_in_workers

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass
class _Job:
    journal: Path
    bf16: bool
    calls: int = 0


_job = ContextVar[_Job | None]("job", default=None)


@contextmanager
def resumable(journal: Path, bf16: bool = False) -> Iterator[None]:
    """Within this, `map_shared` keeps its results in the folder `journal`, which is removed once all has gone well.

    The same calls must come in the same order when the block is run again. With `bf16`, they run under autocast.
    """
    token = _job.set(_Job(journal, bf16))
    try:
        yield
    finally:
        _job.reset(token)
    on_main(remove)(journal)


def map_shared(
    function: Callable[[Item], Result],
    make_items: Callable[[], Iterator[Item]],
    name: str,
    workers: int = 0,
    exact: bool = False,
) -> Iterator[Result]:
    """`map(function, make_items())`. In a launch the processes take an item each in turn, and all get every result.

    Args:
        function: Its results must be picklable.
        make_items: Gives the same items each time that it is called.
        name: Tells these items from any others in a journal.
        workers: Forks that share the items where there is no launch.
        exact: Stay in float32, whatever `resumable` was told.
    """
    file, done, job = None, [], _job.get()
    if job:
        job.calls += 1
        file = job.journal / re.sub(r"\W+", "-", f"{job.calls} {name}")[:100]
        done = on_main(_recover)(file)

    def apply(item: Item) -> Result:
        if exact or not (job and job.bf16):
            return function(item)
        with torch.autocast(processes().device.type, torch.bfloat16):
            return function(item)

    def rest() -> Iterator[Item]:
        return islice(make_items(), len(done), None)

    yield from done
    for result in _in_turns(apply, rest()) if is_launched() else map_in_workers(apply, rest, workers):
        if file and is_main():
            with file.open("ab") as stream:
                pickle.dump(result, stream)
        yield result


def _in_turns(function: Callable[[Item], Result], items: Iterator[Item]) -> Iterator[Result]:
    while one_each := list(islice(items, processes().num_processes)):
        yield from shared_map(lambda own: list(map(function, own)), one_each)


def _recover(file: Path) -> list[Any]:
    """The results that the file holds whole. One that an interruption tore is cut off."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file.touch()
    results, end = [], 0
    with file.open("r+b") as stream:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                results.append(pickle.load(stream))
                end = stream.tell()
        stream.truncate(end)
    return results
