"""Using every core on many cases. A small model spends much of its time in Python, which one process cannot share."""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Fewer cases are done before workers would have paid for their start.
MIN_CASES = 10_000
MAX_WORKERS = 8


def count_workers(device: torch.device, cases: int) -> int:
    """As many as torch would use threads, where forking is safe and worthwhile. Otherwise 0."""
    workers = min(torch.get_num_threads(), MAX_WORKERS)
    # A worker of the caller's own pool may have no children.
    can_fork = device.type == "cpu" and sys.platform == "linux" and not multiprocessing.current_process().daemon
    return workers if can_fork and workers > 1 and cases >= MIN_CASES else 0


def map_in_workers(
    function: Callable[[Item], Result], make_items: Callable[[], Iterator[Item]], workers: int
) -> Iterator[Result]:
    """`map(function, make_items())`, in order. Each worker is forked, and takes every nth item."""
    if not workers:
        return map(function, make_items())

    class Share(IterableDataset):
        def __iter__(self) -> Iterator[Any]:
            worker = get_worker_info()
            return map(function, islice(make_items(), worker.id if worker else 0, None, workers))

    options: dict[str, Any] = {"multiprocessing_context": "fork", "generator": torch.Generator()}
    return iter(DataLoader(Share(), batch_size=None, num_workers=workers, collate_fn=lambda result: result, **options))
