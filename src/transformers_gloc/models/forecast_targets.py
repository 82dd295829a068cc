"""What a checkpoint can forecast, for how long, and the scale on which each test's values are read."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

Array = TypeVar("Array", np.ndarray, torch.Tensor)
FORECASTS_FILE = "ehr_forecasts.safetensors"
DAY, YEAR = 24.0, 24 * 365.25
#: The horizons that are learned, in hours. Any other is interpolated between its two neighbours.
HORIZONS: tuple[float, ...] = (1, 3, 6, 12, DAY, 2 * DAY, 4 * DAY, 7 * DAY, 14 * DAY, 30 * DAY, 90 * DAY)
HORIZONS += tuple(years * YEAR for years in (0.5, 1, 2, 3, 5, 7, 10, 15, 20))
#: A test's values are placed among this many quantiles, which lie evenly on a normal scale and so reach into the tails.
GRID_SIZE, GRID_REACH = 128, 3.1
GRID_STEP = 2 * GRID_REACH / (GRID_SIZE - 1)
GRID_PROBABILITIES = torch.special.ndtr(torch.linspace(-GRID_REACH, GRID_REACH, GRID_SIZE).double()).numpy()
#: The cohort's usual risk of crossing a limit is kept at every so many places of the grid.
USUAL_STRIDE = 4
TEST, OUTCOME = "test", "outcome"
MILESTONES = ("death", "discharge", "admission")


@dataclass
class Target:
    """One thing that can be forecast.

    Attributes:
        kind: "test", one of `MILESTONES`, a user's "outcome", or the event type of a code or a family of codes.
        code: Its code, that of its family, or the name of the outcome's task.
        concepts: The concepts that are its own history in a record.
        unit: Of a test. Each unit of a test is a target of its own.
        num_horizons: How many of `HORIZONS` the training data supported.
        is_calibrated: Whether its forecasts matched what happened to the tuning patients.
    """

    kind: str
    name: str
    code: str
    concepts: list[int] = field(default_factory=list)
    unit: str = ""
    num_horizons: int = 0
    is_calibrated: bool = False


@dataclass(frozen=True)
class Forecast:
    """A question that the forecaster can answer.

    Attributes:
        question: As it was understood.
        target: Its index among the checkpoint's targets.
        side, place: For a test: 0 for below or 1 for above, and the limit's place in the grid, counted from that side.
        usual: The risk among the training patients.
    """

    question: str
    target: int
    hours: float
    side: int = 0
    place: int = 0
    usual: float = 0.5


def normal_score(place: Array) -> Array:
    """The normal score of a place in the grid. Place `n` is just below quantile `n`."""
    return (place - GRID_SIZE / 2) * GRID_STEP


@dataclass
class ForecastTargets:
    """The targets of a checkpoint's forecaster, tests first.

    Attributes:
        num_concepts: Of the vocabulary that it was trained with.
        grid_concepts, grid: The concepts that have numbers, and `(those concepts, GRID_SIZE)` quantiles of each.
        in_stay: The source follows nobody after discharge, so every forecast is about the current stay.
        longest_hours: Nearly all training moments were at most this long after the latest admission.
        usual_tests: `(tests, horizons, 2, places)`: the share of training cases that went below, or above, a limit.
        usual_events: `(events, horizons)`: their expected number of each event between one horizon and the next.
    """

    targets: list[Target]
    num_concepts: int
    grid_concepts: np.ndarray
    grid: np.ndarray
    in_stay: bool = False
    longest_hours: float = 0
    usual_tests: np.ndarray = field(default_factory=lambda: np.zeros((0, 1, 2, 1), np.float32))
    usual_events: np.ndarray = field(default_factory=lambda: np.zeros((0, 1), np.float32))

    def __len__(self) -> int:
        return len(self.targets)

    @cached_property
    def num_tests(self) -> int:
        return sum(target.kind == TEST for target in self.targets)

    def quantiles(self, concept: int) -> np.ndarray:
        return self.grid[self.grid_concepts.searchsorted(concept)]

    def places(self, concepts: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each value, how many of its concept's quantiles lie below it, and how many do not lie above it."""
        keys, start = _sort_keys(concepts, values), self.grid_concepts.searchsorted(concepts) * GRID_SIZE
        below = self._grid_keys.searchsorted(keys)
        ties = np.where(self._grid_keys.take(below, mode="clip") == keys, self._ties.take(below, mode="clip"), 0)
        return below - start, below - start + ties

    @cached_property
    def _grid_keys(self) -> np.ndarray:
        keys = _sort_keys(self.grid_concepts.repeat(GRID_SIZE), self.grid.ravel())
        return np.append(keys, np.iinfo(np.int64).max)

    @cached_property
    def _ties(self) -> np.ndarray:
        return self._grid_keys.searchsorted(self._grid_keys, "right") - np.arange(len(self._grid_keys))

    @cached_property
    def members(self) -> tuple[np.ndarray, np.ndarray]:
        """Every pair of a concept and a target that it belongs to, as two arrays sorted by concept."""
        pairs = sorted((concept, index) for index, target in enumerate(self.targets) for concept in target.concepts)
        concepts, targets = np.array(pairs, np.int64).reshape(-1, 2).T
        return concepts, targets

    @property
    def names(self) -> dict[str, list[str]]:
        """The names of all that can be forecast, by kind."""
        learned = [target for target in self.targets if target.num_horizons]
        return {kind: sorted({t.name for t in learned if t.kind == kind}) for kind in sorted({t.kind for t in learned})}

    @property
    def shape(self) -> list[int]:
        """`forecast_shape` of `GlocEhrConfig`."""
        return [self.num_concepts, *self.usual_tests.shape[:2], *self.usual_events.shape]

    def save(self, folder: str | os.PathLike) -> None:
        arrays = {name: getattr(self, name) for name in ("grid_concepts", "grid", "usual_tests", "usual_events")}
        fields = {name: getattr(self, name) for name in ("num_concepts", "in_stay", "longest_hours")}
        fields["targets"] = [asdict(target) for target in self.targets]
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        save_file(contiguous, Path(folder) / FORECASTS_FILE, metadata={"fields": json.dumps(fields)})

    @classmethod
    def load(cls, file: str | os.PathLike) -> "ForecastTargets":
        with safe_open(file, framework="numpy") as stored:
            fields, names = json.loads(stored.metadata()["fields"]), stored.keys()
            arrays = {name: stored.get_tensor(name) for name in names}
        return cls([Target(**target) for target in fields.pop("targets")], **fields, **arrays)


def _sort_keys(concepts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Integers in the order of concept and then value, so that one binary search serves all concepts."""
    bits = (values.astype(np.float32) + np.float32(0)).view(np.int32)
    return (concepts.astype(np.int64) << 32) + (bits ^ ((bits >> 31) & 0x7FFFFFFF))
