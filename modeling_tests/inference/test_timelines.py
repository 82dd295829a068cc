from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pytest

from modeling_tests import tiny
from transformers_gloc.data.dataset import EVENT_SCHEMA
from transformers_gloc.inference import timelines
from transformers_gloc.inference.units import learn_units


@pytest.mark.parametrize("rows_at_once", [1, 40, 10_000])
def test_records_read_together_are_those_read_alone(monkeypatch, rows_at_once):
    monkeypatch.setattr(timelines, "ROWS_AT_ONCE", rows_at_once)
    processor, records = tiny.processor(), [tiny.record(seed) for seed in range(5)]
    learn_units(processor.vocabulary, [("LACTATE", "umol/L", 9)])
    records[1].append(tiny.event(3, "LACTATE", 4200) | {"unit": "umol/L"})
    records[2].append(tiny.event(3, "UNHEARD_OF", 1))
    tables = [pa.Table.from_pylist(record, EVENT_SCHEMA) for record in records]
    together = [line.at(tiny.CUT) for _, line in timelines.read_timelines(enumerate(tables), processor.vocabulary)]
    for snapshot, record in zip(together, records, strict=True):
        alone = processor.cut(record, tiny.CUT)
        np.testing.assert_equal(asdict(snapshot.events), asdict(alone.events))
        assert snapshot.unread == alone.unread
        assert snapshot.timeline.reading.record.unit == alone.timeline.reading.record.unit
    assert np.float32(4.2) in together[1].events.value
    assert "UNHEARD_OF" in [row["code"] for row in together[2].unread]
