"""Reading many of a dataset's records at once, which looks each spelling of an event up once for all of them."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

import pyarrow as pa

from ..models.ehr_events import Timeline
from ..models.ehr_reading import Reading
from ..models.ehr_records import Record
from ..models.ehr_vocabulary import EhrVocabulary

ROWS_AT_ONCE = 1 << 15


def read_timelines(
    records: Iterable[pa.Table], vocabulary: EhrVocabulary, current_stay_only: bool = False
) -> Iterator[Timeline]:
    """`Timeline.of` each of the tables that `PreparedDataset.records` gives."""
    for group in _groups(records):
        whole = Reading.of(Record.of(pa.concat_tables(group).drop_columns("subject_id")), vocabulary)
        for start, stop in pairwise(accumulate(map(len, group), initial=0)):
            yield Timeline(whole[start:stop], current_stay_only)


def _groups(records: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    group, rows = list[pa.Table](), 0
    for record in records:
        if group and rows + len(record) > ROWS_AT_ONCE:
            yield group
            group, rows = [], 0
        group.append(record)
        rows += len(record)
    if group:
        yield group
