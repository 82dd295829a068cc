"""Events as the encoder's positions: one for each event, or one for each concept and stay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from .ehr_events import UNKNOWN_LENGTH, Events
from .ehr_vocabulary import NUM_QUANTILES, STATISTICS, EhrVocabulary

MIDDLE_LEVEL, FALLING, RISING = 2, 5, 6
CHANGE = STATISTICS.index("change")
#: A change is a trend in the outer tenths of the concept's changes.
TREND_RANK = 0.8
#: In hours, for the recent means and counts.
HALF_LIVES, MAX_HALVINGS = np.array([[3], [12]], np.float32), 60
#: Their quantiles fit in the processor's cache.
RANKED_AT_ONCE = 128
#: Ends a finding from before the latest stay, so that no one reads it as the patient's present state.
EARLIER = ", recorded earlier"


@dataclass
class Positions:
    """One record's model input.

    Attributes:
        inputs: The arrays that `EhrEncoder.embed` takes, without the axis of records.
        rows, starts, stops: Position `p` stands for the record's rows `rows[starts[p] : stops[p]]`.
        stays: Each position's stay, the latest being 0.
        asked, direction: The position of the test that the question names, and -1 for low or 1 for high.
            With direction 0 there is none.
        worded_as: The token whose words describe each position, if any differs from the one that the model reads.
    """

    inputs: dict[str, np.ndarray]
    rows: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    stays: np.ndarray
    asked: int = 0
    direction: int = 0
    worded_as: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def token_ids(self) -> np.ndarray:
        return self.inputs["ehr_input_ids"]

    def findings(self, vocabulary: EhrVocabulary) -> dict[str, list[int]]:
        """The citable findings, each with the positions that it describes."""
        found: dict[str, list[int]] = {}
        tokens = self.token_ids if self.worded_as is None else self.worded_as
        for position, (token, stay) in enumerate(zip(tokens.tolist(), self.stays.tolist(), strict=True)):
            if vocabulary.is_citable[token]:
                found.setdefault(vocabulary.findings[token] + (EARLIER if stay else ""), []).append(position)
        return found

    def asking_about(self, test: str | None, direction: int, vocabulary: EhrVocabulary) -> "Positions":
        """The same record, pointing at the latest position of `test` if it has one."""
        if test and len(found := np.flatnonzero(np.isin(self.inputs["ehr_concept_ids"], vocabulary.tests[test]))):
            return replace(self, asked=int(found[0]), direction=direction)
        return replace(self, asked=0, direction=0) if self.direction else self

    def record_rows(self, positions: list[int]) -> list[int]:
        return sorted(row for p in positions for row in self.rows[self.starts[p] : self.stops[p]].tolist())


def pool(events: Events, record_of: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Where each concept's events within a stay start and stop, and their `(positions, STATISTICS)`.

    With `record_of`, the events are those of several records, one after another.
    """
    changes = (events.concept[1:] != events.concept[:-1]) | (events.stay[1:] != events.stay[:-1])
    if record_of is not None:
        changes |= record_of[1:] != record_of[:-1]
    bounds = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(events)]])
    starts, stops = bounds[:-1], bounds[1:]
    count, value, hours = stops - starts, events.value.astype(np.float64), events.hours
    first, last, total = value[starts], value[stops - 1], np.add.reduceat(value, starts)
    mean = total / count
    sd = np.sqrt(np.add.reduceat((value - mean.repeat(count)) ** 2, starts) / count)
    is_late = np.arange(len(events)) >= (starts + count // 2).repeat(count)
    late_mean = np.add.reduceat(value * is_late, starts) / (count - count // 2)
    if_several = np.where(count > 1, 1, np.nan)
    least, greatest = np.minimum.reduceat(value, starts), np.maximum.reduceat(value, starts)
    statistics = (last, first, least, greatest, mean, sd * if_several, total, (last - first) * if_several, late_mean)

    since = hours[stops - 1]
    weights = np.exp2(-np.fmin(np.fmax(hours - since.repeat(count), 0) / HALF_LIVES, MAX_HALVINGS)).astype(np.float64)
    totals = np.add.reduceat(weights, starts, axis=1)
    counts = totals * np.exp2(-np.minimum(since / HALF_LIVES, MAX_HALVINGS))
    with np.errstate(over="ignore", invalid="ignore"):
        means = (np.add.reduceat(weights * value, starts, axis=1) / totals).astype(np.float32)
        steps = np.stack([means[0] - means[1], last - value[np.maximum(stops - 2, starts)]]) * if_several
        recent = (*means, *counts, *steps, hours[starts])
        return starts, stops, np.array([*statistics, count, since, *recent], dtype=np.float32).T


def qualifiers(events: Events, vocabulary: EhrVocabulary) -> np.ndarray:
    """Each event's index among its concept's qualifiers: a level, or a drug's course."""
    edges, value = vocabulary.edges[events.concept], events.value[:, None]
    below, above = value < edges[:, :2], value > edges[:, 2:]
    is_very = np.where(events.side < 0, below[:, 0], above[:, 1])
    scales = vocabulary.scales[events.concept]
    level = np.where(scales == "range", events.side * (1 + is_very), above.sum(1) - below.sum(1))
    return np.where(vocabulary.is_numeric[events.concept], MIDDLE_LEVEL + level, events.side > 0)


def event_tokens(events: Events, vocabulary: EhrVocabulary, qualifier: np.ndarray | None = None) -> np.ndarray:
    """Each event's token: its concept, with its qualifier if it has a scale."""
    qualifier = qualifiers(events, vocabulary) if qualifier is None else qualifier
    is_bare = vocabulary.scales[events.concept] == "none"
    return np.where(is_bare, events.concept, vocabulary.first_qualified[events.concept] + qualifier)


def make_positions(events: Events, vocabulary: EhrVocabulary, pooled: bool, max_positions: int) -> Positions:
    """The static facts and the latest positions, `max_positions` in all.

    A pooled position's finding is the level of its latest value or, where that is the middle one, a marked trend.
    """
    return make_many_positions([events], vocabulary, pooled, max_positions)[0]


def make_many_positions(
    records: Sequence[Events], vocabulary: EhrVocabulary, pooled: bool, max_positions: int, with_ranks: bool = True
) -> list[Positions]:
    """`make_positions` of each record, none of them empty. They are computed together, which is faster.

    Ranks take most of the time, and one who wants only the findings can do without them.
    """
    (events, record_of), sizes = Events.join(records), np.array([len(each) for each in records])
    if pooled:
        starts, stops, statistics = pool(events, record_of)
    else:
        starts, stops = np.arange(len(events)), np.arange(len(events)) + 1
    record = record_of[starts]
    kept = np.lexsort((np.fmax(events.hours[stops - 1], -1), record))
    is_early = np.arange(len(record)) - record.searchsorted(record) < max_positions
    kept, record = kept[is_early], record[is_early]
    starts, stops, bounds = starts[kept], stops[kept], record.searchsorted(np.arange(len(records) + 1))
    latest = events[stops - 1]
    qualifier = qualifiers(latest, vocabulary)
    dates = np.unique((record << 32) + (latest.stay if pooled else latest.day), return_inverse=True)[1]
    inputs = {
        "ehr_concept_ids": latest.concept.astype(np.int64),
        "ehr_type_ids": vocabulary.type_ids[latest.concept],
        "ehr_date_ranks": dates - np.minimum.reduceat(dates, bounds[:-1])[record],
        "ehr_ages": np.where(np.isnan(latest.age), 0, (latest.age - 50) / 100),
    }
    if pooled:
        statistics = statistics[kept, : vocabulary.quantiles.shape[1]]
        if with_ranks:
            inputs["ehr_values"] = _ranks(statistics, latest.concept, vocabulary.quantiles)
            change = inputs["ehr_values"][:, CHANGE]
        else:
            change = _ranks(statistics[:, CHANGE, None], latest.concept, vocabulary.quantiles[:, CHANGE, None])[:, 0]
        is_trend = (qualifier == MIDDLE_LEVEL) & (change * np.sign(statistics[:, CHANGE]) >= TREND_RANK)
        qualifier = np.where(is_trend, np.where(change > 0, RISING, FALLING), qualifier)
    tokens = inputs["ehr_input_ids"] = event_tokens(latest, vocabulary, qualifier)
    # The model reads every course that is not known to be long as short. Evidence must not say so of an unknown one.
    is_unknown = (latest.side == UNKNOWN_LENGTH) & ~vocabulary.is_numeric[latest.concept]
    worded_as = np.where(is_unknown, latest.concept, tokens) if is_unknown.any() else None
    starts, stops = (ends - (sizes.cumsum() - sizes)[record] for ends in (starts, stops))
    return [
        Positions(
            {name: array[own] for name, array in inputs.items()},
            *(each.row, starts[own], stops[own], latest.stay[own]),
            worded_as=None if worded_as is None else worded_as[own],
        )
        for each, own in zip(records, map(slice, bounds.tolist(), bounds[1:].tolist()), strict=False)
    ]


def _ranks(statistics: np.ndarray, concepts: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """From -1 to 1. Ties take the middle of their ranks, and a missing statistic takes 0."""
    ranks = np.empty(statistics.shape, np.float32)
    for start in range(0, len(concepts), RANKED_AT_ONCE):
        own = slice(start, start + RANKED_AT_ONCE)
        known, values = quantiles[concepts[own]], statistics[own, :, None]
        ranks[own] = ((known < values).view(np.int8) - (known > values)).sum(-1, dtype=np.int8)
    return ranks / NUM_QUANTILES


def group_by_length(lengths: np.ndarray, most_positions: int, most_padding: float = np.inf) -> Iterator[np.ndarray]:
    """The records of each pass of a network, the longest first. Their padding counts among `most_positions`."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        width = lengths[order[0]]
        padding = (width - lengths[order[: max(1, most_positions // width)]]).cumsum()
        rows, order = np.split(order, [padding.searchsorted(most_padding, "right")])
        yield rows


def pad_positions(batch: list[Positions], device: torch.device | str = "cpu") -> dict[str, torch.Tensor]:
    """The `ehr_*` tensors of a batch, padded on the right."""
    lengths = np.array([len(positions) for positions in batch])
    mask = np.arange(lengths.max()) < lengths[:, None]
    padded = {"ehr_attention_mask": mask}
    for name, example in batch[0].inputs.items():
        padded[name] = np.zeros(mask.shape + example.shape[1:], example.dtype)
        padded[name][mask] = np.concatenate([positions.inputs[name] for positions in batch])
    return {name: torch.from_numpy(array).to(device) for name, array in padded.items()} | asked_inputs(batch, device)


def asked_inputs(batch: Sequence[Positions], device: torch.device | str) -> dict[str, torch.Tensor]:
    """`ehr_asked`, each row's position and direction, unless no row has any."""
    if not any(positions.direction for positions in batch):
        return {}
    return {"ehr_asked": torch.tensor([(positions.asked, positions.direction) for positions in batch], device=device)}
