"""`prepare` as a whole: valid MEDS, the same every time, and all or nothing."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import threading

import meds
import pyarrow.parquet as pq
import pytest
from filelock import FileLock

from modeling_tests.data.sources import event, events, from_table, prepared, stay, write_csv
from transformers_gloc.data import DataSettings, PreparedDataset, prepare, source_fingerprint
from transformers_gloc.data.etl import conversion, shards
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    source = tmp_path_factory.mktemp("simulated") / "hospital"
    simulate(source, 150, 0)
    return source


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, hospital):
    return prepare(hospital, tmp_path_factory.mktemp("prepared") / "it's [all]*")


@pytest.fixture
def table(tmp_path):
    return write_csv(tmp_path / "source" / "events.csv", stay(1, "2020-01-01 10:00", "2020-01-05 10:00"))


def test_the_output_passes_the_meds_schemas(dataset):
    for file in dataset.event_files:
        meds.DataSchema.validate(pq.read_table(file))
    assert list(dataset.tasks) == ["mortality", "long_stay", "readmission"]
    for task in dataset.tasks:
        meds.LabelSchema.validate(dataset.labels(task))
    meds.CodeMetadataSchema.validate(pq.read_table(dataset.path / meds.code_metadata_filepath))
    meds.SubjectSplitSchema.validate(pq.read_table(dataset.path / meds.subject_splits_filepath))
    meds.DatasetMetadataSchema.validate(json.loads((dataset.path / meds.dataset_metadata_filepath).read_text()))
    assert set(dataset.codes()["code"].to_pylist()) == {found["code"] for found in events(dataset)}


def test_the_same_source_gives_the_same_files_and_is_left_alone(tmp_path, hospital, dataset):
    before = contents(hospital)
    assert contents(prepared(tmp_path, hospital).path) == contents(dataset.path)
    assert contents(hospital) == before
    assert contents(prepared(tmp_path, dataset.path).path) == contents(dataset.path)


def test_records_are_whole_however_the_files_are_cut(tmp_path, hospital, dataset, monkeypatch):
    monkeypatch.setattr(shards, "_GROUP_ROWS", 100)
    monkeypatch.setattr(shards, "_SHARD_ROWS", 3000)
    small = prepared(tmp_path, hospital)
    assert len(small.event_files_of("train")) > 2
    assert list(small.records()) == list(dataset.records())
    assert sorted(subject for subject, _ in small.records([3, 140, 9999])) == [3, 140]
    held_out = set(pq.read_table(small.event_files_of("held_out"))["subject_id"].to_pylist())
    assert held_out == {row["subject_id"] for row in small.splits().to_pylist() if row["split"] == "held_out"}


def test_ids_are_exact(tmp_path):
    ids = ["9223298823261397046", "9223298823261397047", "-5", "12.0", "12", "007", "7", "A'1", "99999999999999999999"]
    dataset = from_table(tmp_path, [event(subject, "2020-01-01 10:00", "X") for subject in ids])
    ours = [dataset.subject_id(text) for text in ids]
    assert ours[:5] == [9223298823261397046, 9223298823261397047, -5, 12, 12]
    assert set(ours) == set(dict(dataset.records())) and len(set(ours)) == 8
    assert dataset.source_ids(ours) == [text.removesuffix(".0") for text in ids]
    with pytest.raises(InputError, match="no patient '8'"):
        dataset.subject_id("8")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, InputError])
def test_a_failed_run_leaves_the_earlier_dataset_and_nothing_else(tmp_path, table, monkeypatch, failure):
    before = contents(prepare(table, tmp_path / "out").path)

    def fail(*_):
        raise failure

    monkeypatch.setattr(conversion, "find_leakage", fail)
    for out in ("out", "new"):
        with pytest.raises(failure):
            prepare(table, tmp_path / out)
    assert contents(tmp_path / "out") == before
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["out", "source"]


def test_what_a_killed_run_left_is_cleared_but_a_live_run_is_respected(tmp_path, table):
    write_csv(tmp_path / ".out.preparing" / "work" / "dataset" / "left.csv", [{"a": 1}])
    with FileLock(tmp_path / ".out.preparing" / "lock"), pytest.raises(InputError, match="Another process"):
        prepare(table, tmp_path / "out")
    assert not (prepare(table, tmp_path / "out").path / "left.csv").exists()
    assert not (tmp_path / ".out.preparing").exists()


def test_other_peoples_files_are_never_replaced(tmp_path, table):
    write_csv(tmp_path / "theirs" / "audit.json", [{"a": 1}])
    write_csv(prepare(table, tmp_path / "added").path / "mine.csv", [{"a": 1}])
    write_csv(prepare(table, tmp_path / "nested").path / "labels" / "mine.parquet", [{"a": 1}])
    before = contents(tmp_path)
    for out in ("theirs", "added", "nested", "source", "source/out"):
        with pytest.raises(InputError, match="did not write|overlap"):
            prepare(table.parent, tmp_path / out)
    assert contents(tmp_path) == before


def test_sources_that_cannot_be_read(tmp_path, table):
    (tmp_path / "empty").mkdir()
    for source, settings, message in [
        ("missing", {}, "does not exist"),
        ("empty", {}, "in no format that can be read"),
        ("source", {"format": "omop"}, "not in format omop"),
    ]:
        with pytest.raises(InputError, match=message):
            prepared(tmp_path, tmp_path / source, **settings)
    with pytest.raises(InputError, match="holds no events.*no patient id"):
        from_table(tmp_path, [event(None, "2020-01-01", "X")])


def test_datasets_that_cannot_be_opened(tmp_path, table):
    dataset = prepare(table, tmp_path / "out")
    dataset.event_files[0].write_bytes(b"cut short")
    with pytest.raises(InputError, match="damaged"):
        PreparedDataset(dataset.path)
    (dataset.path / "metadata" / "gloc.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="dataset format 99"):
        PreparedDataset(dataset.path)
    with pytest.raises(InputError, match="not a prepared dataset"):
        PreparedDataset(table.parent)


def test_the_fingerprint_follows_what_changes_the_result(table):
    first = source_fingerprint(table.parent)
    assert source_fingerprint(table.parent, DataSettings(memory_gb=2)) == first
    assert source_fingerprint(table.parent, DataSettings(seed=1)) != first
    os.utime(table, (0, 0))
    moved = shutil.copytree(table.parent, table.parent.with_name("elsewhere") / table.parent.name)
    assert source_fingerprint(table.parent) == source_fingerprint(moved) == first
    table.write_text(table.read_text().swapcase())
    os.utime(table, (0, 0))
    assert source_fingerprint(table.parent) != first


def test_settings_load_nothing_heavy():
    code = (
        "import sys; from transformers_gloc.data import DataSettings; print({'duckdb', 'pyarrow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


# Buffers are made small, so that a small input already fills them.
PEAK_MEMORY = """
import re, sys
from transformers_gloc.data import prepare
from transformers_gloc.data.etl import shards
from transformers_gloc.data.io import table_files
table_files._BLOCK_BYTES = 1 << 18
shards._DEAL_ROWS = shards._SHARD_ROWS = 1 << 16
prepare(*sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_times_the_rows_take_about_the_same_memory(tmp_path):
    rows = "".join(f"{n % 500},2020-01-01 10:{n % 60:02}:00,LAB//{n % 70},{n}\n" for n in range(200_000))
    # Each copy has a day of its own, since repeated rows are kept once.
    days = [rows.replace("2020-01-01", f"2020-01-{day:02}") for day in range(1, 11)]
    peaks = []
    for copies in (1, 10):
        text = "".join(["subject_id,time,code,numeric_value\n", *days[:copies]])
        (tmp_path / "events.csv.gz").write_bytes(gzip.compress(text.encode(), 1))
        command = [sys.executable, "-c", PEAK_MEMORY, tmp_path / "events.csv.gz", tmp_path / "out"]
        peaks.append(int(subprocess.check_output(command)))
    assert PreparedDataset(tmp_path / "out").audit["events"] == 2_000_000
    assert peaks[1] < 1.5 * peaks[0]


def test_ctrl_c_inside_a_query_is_a_keyboard_interrupt(tmp_path, table, monkeypatch):
    def interrupted(db, *_):
        db.run("SET threads = 1")  # With more, DuckDB may notice the signal only when the query has ended.
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        db.run("SELECT max(md5(CAST(range AS VARCHAR))) FROM range(50000000)")

    monkeypatch.setattr(conversion, "find_leakage", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    try:
        with pytest.raises(KeyboardInterrupt):
            prepare(table, tmp_path / "out")
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]
