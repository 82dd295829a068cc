"""Reading many of a dataset's records at once, which looks each spelling of an event up once for all of them."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise

import pyarrow as pa

from ..models.ehr_events import Timeline
from ..models.ehr_reading import Reading
from ..models.ehr_records import Record
from ..models.ehr_vocabulary import EhrVocabulary

ROWS_AT_ONCE = 1 << 15


def read_timelines(
    records: Iterable[tuple[int, pa.Table]], vocabulary: EhrVocabulary, current_stay_only: bool = False
) -> Iterator[tuple[int, Timeline]]:
    """What `PreparedDataset.records` gives, with `Timeline.of` each table in its place."""
    for group in group_records(records):
        whole = Reading.of(Record.of(pa.concat_tables(group.values()).drop_columns("subject_id")), vocabulary)
        bounds = pairwise(accumulate(map(len, group.values()), initial=0))
        for subject, (start, stop) in zip(group, bounds, strict=True):
            yield subject, Timeline(whole[start:stop], current_stay_only)


def group_records(
    records: Iterable[tuple[int, pa.Table]], least_share: Callable[[int], float] = lambda _: 0
) -> Iterator[dict[int, pa.Table]]:
    """As many records as are best read at once. A subject fills a group by its rows, or by its `least_share`."""
    group, filled = dict[int, pa.Table](), 0.0
    for subject, record in records:
        share = max(len(record) / ROWS_AT_ONCE, least_share(subject))
        if group and filled + share > 1:
            yield group
            group, filled = {}, 0
        group[subject] = record
        filled += share
    if group:
        yield group
