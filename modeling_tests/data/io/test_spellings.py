"""A file as people really save it gives the same result as a clean one, or a message that names the cause."""

import gzip
from contextlib import closing
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from modeling_tests.data.sources import at
from transformers_gloc.data import DataSettings
from transformers_gloc.data.io.columns import Kind
from transformers_gloc.data.io.database import Database
from transformers_gloc.data.io.tables import load
from transformers_gloc.errors import InputError

COLUMNS = {"subject_id": Kind.ID, "time": Kind.TIME, "code": Kind.CODE, "value": Kind.NUMBER}
CLEAN = "subject_id,time,code,value\n1,2024-03-13 08:10:00,NA,6.5\n2,2024-03-02 20:00:00,a b,\n"
ROWS = [("1", at("2024-03-13 08:10"), "NA", 6.5, 1), ("2", at("2024-03-02 20:00"), "a b", None, 2)]


def read(path, content=None, columns=COLUMNS, selected="subject_id, time, code, value, source_row", **settings):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    db = Database(path.parent, DataSettings(**settings))
    with closing(db):
        load(db, "found", [path], columns, list(columns)[:2])
        return db.rows(f"SELECT {selected} FROM found")


def cells(tmp_path, kind, *values, selected="x", **settings):
    text = "id;x\n" + "".join(f"1;{value}\n" for value in values)
    return [row[0] for row in read(tmp_path / "t.csv", text, {"id": Kind.ID, "x": kind}, selected, **settings)]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace("6.5", "6,5"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r\n", 1),
        "Export of 3 March\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n   \n"),
        CLEAN.replace("subject_id,time", '"Subject ID",TIME'),
        CLEAN.replace("a b,", "a\u00a0b,NA"),
        CLEAN.rstrip(),
    ],
)
def test_ways_of_saving_a_table(tmp_path, text):
    assert read(tmp_path / "it's [a]*.csv", text) == ROWS


def test_gzip_and_parquet(tmp_path):
    assert read(tmp_path / "t.csv.gz", gzip.compress(CLEAN.encode())) == ROWS
    columns = [[1.0, 2.0], pa.array([ROWS[0][1], ROWS[1][1]], pa.timestamp("ns")), ["NA", "a b"], [6.5, None]]
    pq.write_table(pa.table(columns, names=["SUBJECT_ID", "time", "code", "value"]), tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == ROWS
    pq.write_table(pa.table({"subject_id": [1], "time": [date(2024, 3, 1)]}), tmp_path / "d.parquet")
    assert read(tmp_path / "d.parquet", selected="time, time_day") == [(at("2024-03-01"), True)]


@pytest.mark.parametrize(
    "spelled",
    [
        *("2024-03-13T20:10", "2024/03/13 20:10:00", "13.03.2024 20:10", "3/13/2024 8:10 PM", "13-Mar-2024 20:10"),
        *("March 13, 2024 20:10", "13MAR2024:20:10:00", "2024-03-13T20:10:00Z", "2024-03-13 20:10:00+02:00"),
        "2024-03-13 20:10:00.0000000",
    ],
)
def test_spellings_of_a_time(tmp_path, spelled):
    assert cells(tmp_path, Kind.TIME, spelled, "NA") == [at("2024-03-13 20:10"), None]


def test_dates_are_told_from_times(tmp_path):
    assert cells(tmp_path, Kind.TIME, "20240313", "2024-03-13 00:00", selected="x_day") == [True, False]
    assert cells(tmp_path, Kind.TIME, "2024-03-13T00:00:00+02:00") == [at("2024-03-13")]


def test_the_order_of_day_and_month_comes_from_the_column_or_the_setting(tmp_path):
    assert cells(tmp_path, Kind.TIME, "01/02/2024", "13/02/2024")[0] == at("2024-02-01")
    assert cells(tmp_path, Kind.TIME, "01/02/2024", "02/13/2024")[0] == at("2024-01-02")
    assert cells(tmp_path, Kind.TIME, "01/02/2024", date_order="day-first") == [at("2024-02-01")]


def test_numbers_and_labels(tmp_path):
    assert cells(tmp_path, Kind.NUMBER, "1.234,5", "1,234", "2") == [1234.5, 1.234, 2]
    assert cells(tmp_path, Kind.NUMBER, "1,234.5", "1,234", "1e3") == [1234.5, 1234, 1000]
    assert cells(tmp_path, Kind.NUMBER, "<5", "4", selected="x_text") == ["<5", None]
    assert cells(tmp_path, Kind.INTEGER, "9201.0", "9201") == [9201, 9201]
    assert cells(tmp_path, Kind.FLAG, "1", "1.0", '"1"', "TRUE", "yes", "0.0", "False") == [True] * 5 + [False] * 2


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        (Kind.TIME, ["01/02/2024"], "day or the month first. Set date_order"),
        (Kind.TIME, ["13/02/2024", "02/13/2024"], "with the day first, but"),
        (Kind.TIME, ["01-02-03"], "year has two digits"),
        (Kind.TIME, ["2024-03-01", "2024-02-30"], "data row 2: x is '2024-02-30'"),
        (Kind.TIME, ["45352"], "not a date or time"),
        (Kind.NUMBER, ["1,234"], "decimals or thousands"),
        (Kind.NUMBER, ["1,5", "2.5"], "decimal comma"),
        (Kind.NUMBER, ["(0.5)"], "may be a negative number"),
        (Kind.FLAG, ["2"], "not a yes-or-no value"),
    ],
)
def test_ambiguous_cells_are_refused(tmp_path, kind, values, message):
    with pytest.raises(InputError, match=message):
        cells(tmp_path, kind, *values)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN + "3,2024-03-02", "row 4: 2 cells, where the header has 4"),
        ("t.csv", CLEAN.replace("6.5", '"6.5'), "quotation mark in column value is left open"),
        ("t.csv", CLEAN.replace("time", "when"), "no column time"),
        ("t.csv", CLEAN.replace("value", "code"), "two columns named code"),
        ("t.csv", CLEAN.replace("a b", "é").encode("latin-1"), "not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "cannot be read"),
        ("t.parquet", CLEAN, "cannot be read"),
    ],
)
def test_damaged_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / name, content)
