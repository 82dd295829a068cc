"""A database as the source. PostgreSQL is a real server, started here on loopback."""

import os
import shutil
import socket
import sqlite3
import subprocess
import traceback
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import pyarrow as pa
import pytest
from adbc_driver_postgresql import dbapi
from typer.testing import CliRunner

from modeling_tests.data.sources import events, open_data
from transformers_gloc.cli import app
from transformers_gloc.data import DataSettings, PreparedDataset, prepare, source_fingerprint
from transformers_gloc.data.io.sql_sources import PostgresUrl
from transformers_gloc.data.simulator import simulate
from transformers_gloc.errors import InputError

PASSWORD = "Tr0ub@dor/Zq7"


@pytest.fixture(scope="module")
def server():
    """The URL of the server's one database."""
    found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")) or [shutil.which("initdb")]
    if found[-1] is None:
        pytest.skip("PostgreSQL is not installed")
    programs, user = Path(found[-1]).parent, "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with TemporaryDirectory() as folder:

        def run(program, *arguments):
            command = [programs / program, "-D", "data", *arguments]
            subprocess.run(command, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(folder, "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        run("initdb", "--username=ann", "--pwfile=password", "--auth=scram-sha-256", "--no-sync", "--encoding=UTF8")
        run("pg_ctl", "--log=log", "-o", f"-h 127.0.0.1 -p {port} -k '' -F", "start")
        try:
            yield f"postgresql://ann:{PASSWORD}@127.0.0.1:{port}/postgres"
        finally:
            run("pg_ctl", "--mode=immediate", "stop")


def administer(url, sql="SELECT 1", schema=None, tables=()):
    with (
        dbapi.connect(PostgresUrl.parse(url.partition("//")[2]).full, autocommit=True) as link,
        link.cursor() as cursor,
    ):
        cursor.executescript(sql)
        for name, table in tables:
            cursor.adbc_ingest(name, table, db_schema_name=schema)


def typed_tables(folder):
    """The folder's tables with the types that a database would give them."""
    for file in sorted(folder.glob("*.csv")):
        text = "['BIGINT', 'DOUBLE', 'DATE', 'TIMESTAMP', 'VARCHAR']"
        query = f"FROM read_csv('{file}', header = true, sample_size = -1, auto_type_candidates = {text})"
        yield file.stem.lower(), duckdb.sql(query).to_arrow_table()


def assert_same(dataset, other):
    """But for `source_row`, as a server stores rows in an order of its own."""
    ours, theirs = ([row | {"source_row": None} for row in events(each)] for each in (dataset, other))
    assert ours == theirs
    assert (dataset.codes(), dataset.splits(), dataset.stays()) == (other.codes(), other.splits(), other.stays())
    assert (dataset.audit["tables"], dataset.audit["tasks"]) == (other.audit["tables"], other.audit["tasks"])
    assert all(dataset.labels(task) == other.labels(task) for task in dataset.tasks)


def test_each_database_gives_the_dataset_of_the_files(tmp_path, server):
    simulate(tmp_path / "files", 30, 0)
    tables, expected = list(typed_tables(tmp_path / "files")), prepare(tmp_path / "files", tmp_path / "expected")
    administer(server, "CREATE SCHEMA simulated", "simulated", tables)
    with closing(sqlite3.connect(tmp_path / "a.sqlite")) as lite, duckdb.connect(tmp_path / "b.duckdb") as duck:
        for name, table in tables:
            duck.from_arrow(table).create(name)
            texts = [
                field.with_type(pa.string()) if pa.types.is_temporal(field.type) else field for field in table.schema
            ]
            lite.execute(f"CREATE TABLE {name} ({', '.join(table.column_names)})")
            rows = [tuple(row.values()) for row in table.cast(pa.schema(texts)).to_pylist()]
            lite.executemany(f"INSERT INTO {name} VALUES ({', '.join('?' * table.num_columns)})", rows)
        lite.commit()
    for file in (tmp_path / "a.sqlite", tmp_path / "b.duckdb"):
        before = file.read_bytes()
        assert_same(prepare(file, tmp_path / "out"), expected)
        assert file.read_bytes() == before
    shown = CliRunner().invoke(app, ["prepare", server, "--out", str(tmp_path / "out"), "--set", "db_schema=simulated"])
    assert_same(PreparedDataset(tmp_path / "out"), expected)
    assert shown.output.startswith("postgres (omop)") and "Zq7" not in shown.output
    written = b"".join(file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file())
    assert b"Zq7" not in written


def test_synthea_is_the_same_from_postgresql(tmp_path, server):
    source = open_data("synthea27nj-omop")
    administer(server, "CREATE SCHEMA synthea", "synthea", typed_tables(source))
    assert_same(prepare(server, tmp_path / "served", db_schema="synthea"), prepare(source, tmp_path / "files"))


def test_the_fingerprint_follows_the_rows_and_nothing_can_be_written(tmp_path, server):
    administer(server, "CREATE SCHEMA one; CREATE TABLE one.t AS SELECT 1 AS id, 5 AS x")
    settings = DataSettings(db_schema="one", id_column="id")
    first = source_fingerprint(server, settings)
    assert source_fingerprint(server, settings) == first
    administer(server, "UPDATE one.t SET x = 6")
    assert source_fingerprint(server, settings) != first
    administer(server, "CREATE SCHEMA two; CREATE SEQUENCE two.s; CREATE VIEW two.t AS SELECT nextval('two.s') AS id")
    with pytest.raises(InputError, match="read-only transaction"):
        prepare(server, tmp_path / "out", db_schema="two", id_column="id")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace("Tr0ub", "wrong"),
        lambda url: url + "_absent",
        lambda url: url + "?no_such_option=1",
        lambda url: url.replace("127.0.0.1", "[127.0.0.1"),
        lambda url: url.replace(f":{PASSWORD}", "") + f"?password=x{PASSWORD}",
        lambda url: url.replace("postgresql", "mysql"),
        Path,
    ],
)
def test_no_error_shows_the_password(tmp_path, server, spoil):
    source = spoil(server)
    for attempt in (source_fingerprint, lambda source: prepare(source, tmp_path / "out")):
        with pytest.raises(InputError) as refusal:
            attempt(source)
        shown = "".join(traceback.format_exception(refusal.value))
        assert "Zq7" not in shown and "dor" not in shown
