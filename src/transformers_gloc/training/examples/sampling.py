"""The examples of a training loop, drawn before it starts, so that a resumed loop sees the same ones."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
from datasets import Dataset

from ...errors import InputError
from ..settings import Loop

Item = TypeVar("Item")
BUCKETS = 8


def count_steps(loop: Loop, examples: int) -> int:
    return min(loop.max_steps, steps_for_epochs(loop, examples))


def steps_for_epochs(loop: Loop, examples: float) -> int:
    return math.ceil(loop.epochs * examples / examples_a_step(loop))


def examples_a_step(loop: Loop) -> int:
    return loop.batch_size * loop.trainer.get("gradient_accumulation_steps", 1)


def split_batch(loop: Loop, processes: int, name: str) -> tuple[int, int]:
    """Each process's batch size and accumulation steps, which keep the examples of a step what the recipe says.

    Further processes first take the place of accumulation, and then divide the batch.
    """
    total = examples_a_step(loop)
    if total % processes:
        raise InputError(
            f"The {total} examples of a step of {name} cannot be divided among {processes} processes. "
            "Change its batch_size, or the number of processes."
        )
    accumulation = total // loop.batch_size
    accumulation //= math.gcd(accumulation, processes)
    return total // (processes * accumulation), accumulation


def draw(
    items: Sequence[Item], count: int, seed: int, balance: Callable[[Item], Hashable] = lambda _: None
) -> list[tuple[Item, int]]:
    """`count` items, equally many of each group of `balance`, each with the seed of its augmentation.

    No item of a group repeats before all of them have been drawn.
    """
    random = np.random.default_rng(seed)
    groups = defaultdict(list)
    for index, item in enumerate(items):
        groups[balance(item)].append(index)
    share = math.ceil(count / len(groups))
    columns = [
        np.concatenate([random.permutation(group) for _ in range(share // len(group) + 1)])[:share]
        for group in groups.values()
    ]
    indices = np.stack(columns, axis=1).ravel()[:count].tolist()
    return list(zip((items[index] for index in indices), random.integers(1, 2**62, count).tolist(), strict=True))


def by_length(pairs: list[tuple[Item, int]], length: Callable[[Item], int], batch_size: int) -> list[tuple[Item, int]]:
    """Reorder each run of a few batches so that a batch's records are alike in length, and little is padding."""
    random, ordered = np.random.default_rng(0), []
    for start in range(0, len(pairs), BUCKETS * batch_size):
        window = sorted(pairs[start : start + BUCKETS * batch_size], key=lambda pair: length(pair[0]))
        for first in random.permutation(range(0, len(window), batch_size)):
            ordered += window[first : first + batch_size]
    return ordered


class Examples:
    """Training and tuning examples behind the datasets and the collator that a `Trainer` takes.

    The datasets hold only indices, in the order of training. `collate` gets `(item, seed)` pairs, and the
    seed of a tuning example is 0.
    """

    def __init__(self, train: Sequence[tuple[Any, int]], tuning: Sequence[Any], collate: Callable[[list], dict]):
        self.pairs = [*train, *((item, 0) for item in tuning)]
        self.collate = collate
        self.num_train = len(train)

    def trainer_arguments(self) -> dict[str, Any]:
        tuning = range(self.num_train, len(self.pairs))
        return {
            "train_dataset": Dataset.from_dict({"index": range(self.num_train)}),
            "eval_dataset": Dataset.from_dict({"index": tuning}) if tuning else None,
            "data_collator": lambda rows: self.collate([self.pairs[row["index"]] for row in rows]),
        }
