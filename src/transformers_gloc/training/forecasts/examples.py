"""The forecaster's examples: records at random moments, each paired with targets and what became of them."""

from dataclasses import dataclass

import numpy as np
import torch

from ...models.forecast_inputs import ForecastInputs, ranges

_PAIR = [("moment", "i4"), ("target", "i4"), ("own", "i4")]
#: `own` is the target's own position within the moment's, or -1. `hours` run to the event or the end of
#: observation, and `followed` to where the event would no longer have been seen.
EVENT_PAIR = np.dtype([*_PAIR, ("weight", "f4"), ("hours", "f4"), ("followed", "f4"), ("happened", "?")])


def test_pair(num_horizons: int) -> np.dtype:
    """`bounds` are the two places in the grid, plus 1, of the lowest value and the mirrored highest. 0 is no label."""
    return np.dtype([*_PAIR, ("bounds", "u1", (num_horizons, 2, 2))])


@dataclass
class ForecastExamples:
    """Moments, and pairs of a moment and a target with what followed. Pairs are sorted by moment."""

    INPUTS = ("concepts", "features", "record_of", "stays", "tests", "events")

    inputs: ForecastInputs
    patients: np.ndarray
    tests: np.ndarray
    events: np.ndarray

    def __len__(self) -> int:
        return len(self.patients)

    def __post_init__(self) -> None:
        every = np.arange(len(self) + 1)
        self._offsets = [
            np.ascontiguousarray(pairs["moment"]).searchsorted(every) for pairs in (self.tests, self.events)
        ]

    def collate(self, moments: list[int] | np.ndarray) -> dict[str, torch.Tensor]:
        """The `INPUTS` of `EhrForecaster`, and the labels `bounds`, `hours`, `followed` and `weight`."""
        moments, inputs = np.asarray(moments), self.inputs
        starts, stops = inputs.offsets[moments], inputs.offsets[moments + 1]
        positions, first = ranges(starts, stops), np.cumsum(stops - starts) - (stops - starts)
        batch = {"concepts": inputs.concepts[positions], "features": inputs.features[positions]}
        batch |= {"record_of": np.arange(len(moments)).repeat(stops - starts), "stays": inputs.stays[moments]}
        for name, offsets in zip(("tests", "events"), self._offsets, strict=True):
            pairs = getattr(self, name)[ranges(offsets[moments], offsets[moments + 1])]
            record = np.arange(len(moments)).repeat(offsets[moments + 1] - offsets[moments])
            own = np.where(pairs["own"] < 0, -1, first[record] + pairs["own"])
            batch[name] = np.stack([record, pairs["target"], own], axis=1)
            if name == "tests":
                batch["bounds"] = pairs["bounds"]
        batch |= {name: pairs[name] for name in ("followed", "weight")}
        batch["hours"] = np.where(pairs["happened"], pairs["hours"], np.inf)
        return {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in batch.items()}

    @classmethod
    def join(cls, parts: list["ForecastExamples"]) -> "ForecastExamples":
        def joined(owners: list, name: str) -> np.ndarray:
            return np.concatenate([getattr(owner, name) for owner in owners])

        inputs, firsts = [part.inputs for part in parts], np.cumsum([0, *map(len, parts)])[:-1]
        offsets = np.append(0, np.concatenate([np.diff(each.offsets) for each in inputs]).cumsum())
        pairs = {name: joined(parts, name) for name in ("tests", "events")}
        for name, array in pairs.items():
            array["moment"] += firsts.repeat([len(getattr(part, name)) for part in parts])
        arrays = {name: joined(inputs, name) for name in ("concepts", "features", "stays")}
        return cls(ForecastInputs(offsets=offsets, **arrays), joined(parts, "patients"), **pairs)
