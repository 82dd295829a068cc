import gzip
import re

import duckdb
import pytest
import simple_icd_10_cm
from sklearn.metrics import roc_auc_score

from transformers_gloc.data.simulator import simulate, writing
from transformers_gloc.errors import InputError


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    """Runs SQL on a hospital of three blocks of patients."""
    folder = tmp_path_factory.mktemp("hospital")
    simulate(folder, 2_500)
    database = duckdb.connect(config={"threads": 1})
    for file in [*folder.glob("*.csv"), *folder.glob("truth/*.parquet")]:
        database.execute(f"CREATE TABLE {file.stem} AS FROM '{file}'")
    database.execute("""
        CREATE VIEW events AS
        SELECT visit_id, time, billed, abnormal, vocabulary_id || '/' || concept_code AS code FROM (
            SELECT visit_occurrence_id, measurement_datetime, measurement_concept_id, false,
                   value_as_number NOT BETWEEN range_low AND range_high FROM measurement
            UNION ALL SELECT visit_occurrence_id, drug_exposure_start_datetime, drug_concept_id, false, true
                      FROM drug_exposure
            UNION ALL SELECT visit_occurrence_id, condition_start_datetime, condition_concept_id,
                             condition_type_concept_id = 32821, true FROM condition_occurrence
        ) AS e(visit_id, time, concept_id, billed, abnormal) JOIN concept USING (concept_id);
        CREATE VIEW visits AS
        SELECT visit_occurrence_id AS visit_id, person_id, visit_start_datetime AS began, visit_end_datetime AS ended,
               discharged_to_concept_id = 4216643 AS died,
               lead(visit_start_datetime) OVER (PARTITION BY person_id ORDER BY visit_start_datetime) AS next_began
        FROM visit_occurrence""")
    return lambda query: database.sql(query).fetchall()


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_ids_are_unique_across_blocks_and_every_concept_is_defined(rows):
    columns = rows("SELECT table_name, column_name FROM duckdb_columns WHERE column_name LIKE '%_id'")
    for table, column in columns:
        if column == f"{table}_id":
            assert rows(f"SELECT count(*) - count(DISTINCT {column}) FROM {table}") == [(0,)]
        elif column.endswith("_concept_id"):
            assert not rows(f"FROM {table} WHERE {column}::BIGINT NOT IN (SELECT concept_id FROM concept)")
    assert rows("SELECT count(*) FROM person") == [(2_500,)]


def test_codes_are_well_formed(rows):
    def codes(vocabulary):
        return [code for (code,) in rows(f"SELECT concept_code FROM concept WHERE vocabulary_id = '{vocabulary}'")]

    def passes_luhn(code):
        digits = [int(digit) for digit in reversed(code.replace("-", ""))]
        return sum(sum(divmod(digit * (1 + place % 2), 10)) for place, digit in enumerate(digits)) % 10 == 0

    assert [code for code in codes("ICD10CM") if not simple_icd_10_cm.is_leaf(code)] == []
    assert [code for code in codes("LOINC") if not passes_luhn(code)] == []
    assert [code for code in codes("ATC") if not re.fullmatch(r"[A-Z]\d\d[A-Z]{2}\d\d", code)] == []
    assert 150 <= len(codes("ICD10CM") + codes("LOINC") + codes("ATC")) <= 250


def test_events_lie_within_their_stay_and_no_stay_follows_a_death(rows):
    assert not rows("FROM events JOIN visits USING (visit_id) WHERE time NOT BETWEEN began AND ended")
    assert not rows("FROM visits WHERE next_began < ended + INTERVAL 25 HOURS OR (died AND next_began IS NOT NULL)")
    assert set(rows("SELECT person_id, ended FROM visits WHERE died")) == set(
        rows("SELECT person_id, death_datetime FROM death")
    )


def test_true_labels_follow_from_the_visits(rows):
    expected = rows("""
        SELECT visit_id, 'mortality', began + INTERVAL 1 DAY, died FROM visits WHERE ended >= began + INTERVAL 2 DAYS
        UNION ALL SELECT visit_id, 'long_stay', began + INTERVAL 1 DAY, ended >= began + INTERVAL 7 DAYS
                  FROM visits WHERE ended >= began + INTERVAL 2 DAYS
        UNION ALL SELECT visit_id, 'readmission', ended, coalesce(next_began <= ended + INTERVAL 30 DAYS, false)
                  FROM visits WHERE NOT died""")
    assert sorted(rows("SELECT visit_id, task, prediction_time, label FROM risks")) == sorted(expected)


@pytest.mark.parametrize("task", ["mortality", "long_stay", "readmission"])
def test_true_risks_are_calibrated_and_noisy(rows, task):
    labels, risks = zip(*rows(f"SELECT label, risk FROM risks WHERE task = '{task}'"), strict=True)
    assert len(labels) > 3_000
    assert sum(labels) / len(labels) == pytest.approx(sum(risks) / len(risks), abs=0.02)
    assert 0.78 < roc_auc_score(labels, risks) < 0.9


def test_each_planted_cause_shows_by_the_prediction_time_without_the_bill(rows):
    shares = rows("""
        SELECT cause, avg(EXISTS (
            FROM events e WHERE e.visit_id = c.visit_id AND list_contains(codes, code)
                            AND time <= prediction_time AND abnormal AND NOT billed)::INT)
        FROM causes c GROUP BY cause""")
    assert len(shares) == 9
    assert min(share for _, share in shares) > 0.99


def test_bills_are_stamped_at_admission_and_would_leak_death(rows):
    assert not rows("FROM events JOIN visits USING (visit_id) WHERE billed AND time <> began")
    [(billed, died)] = rows(
        "SELECT bool_and(billed), avg(died::INT) FROM events JOIN visits USING (visit_id) WHERE code = 'ICD10CM/I46.9'"
    )
    assert billed and died > 0.9


def test_each_stay_has_one_admitting_diagnosis_and_a_note_that_tells_it(rows):
    told = rows("""
        SELECT contains(split_part(note_text, 'Brief Hospital Course:', 2), 'Admitted with ' || concept_name)
        FROM condition_occurrence JOIN note USING (visit_occurrence_id)
        JOIN concept ON concept_id = condition_concept_id
        WHERE condition_status_concept_id = 32890""")
    assert told == [(True,)] * len(rows("FROM visits"))


def test_the_seed_decides_the_bytes_and_compression_only_wraps_them(tmp_path):
    for name, seed, compress in [("first", 3, True), ("again", 3, True), ("plain", 3, False), ("other", 4, False)]:
        simulate(tmp_path / name, 1, seed, compress)
    first, plain = contents(tmp_path / "first"), contents(tmp_path / "plain")
    assert first == contents(tmp_path / "again")
    assert gzip.decompress(first["measurement.csv.gz"]) == plain["measurement.csv"]
    assert plain["measurement.csv"] != contents(tmp_path / "other")["measurement.csv"]


def test_a_new_simulation_replaces_the_old_one_whole(tmp_path):
    simulate(tmp_path / "out", 5)
    simulate(tmp_path / "out", 5, compress=True)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]
    assert (tmp_path / "out/person.csv.gz").exists() and not list(tmp_path.glob("out/*.csv"))


def test_an_interruption_leaves_everything_as_it_was(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    simulate(tmp_path / "old", 5)
    before = contents(tmp_path)
    monkeypatch.setattr(writing, "draw_measurements", interrupt)
    for name in ("old", "new"):
        with pytest.raises(KeyboardInterrupt):
            simulate(tmp_path / name, 9)
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == [tmp_path / "old"]


def test_files_of_the_user_are_never_replaced(tmp_path):
    (tmp_path / "person.csv").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        simulate(tmp_path, 5)
    simulate(tmp_path / "out", 5)
    (tmp_path / "out/analysis.R").write_text("mine")
    with pytest.raises(InputError, match="analysis.R"):
        simulate(tmp_path / "out", 5)


@pytest.mark.parametrize(("patients", "seed", "message"), [(0, 0, "patients"), (5, -1, "seed")])
def test_bad_numbers_are_refused(tmp_path, patients, seed, message):
    with pytest.raises(InputError, match=message):
        simulate(tmp_path, patients, seed)
