"""Results that a plain number does not hold: those with a comparator, and those written only in a comment."""

import re

import pyarrow as pa

from ..aggregates import MIN_PATIENTS
from ..io.database import Database
from ..spelling import parse_result

_MAX_PHRASE = 100
# A phrase made of these words alone names no one, however few patients have it.
_RESULT_WORDS = """neg negative pos positive normal abnormal high low very trace tr none rare occ occasional few many
mod moderate sm small lg large present absent detected not no non reactive nonreactive indeterminate equivocal clear
hazy cloudy yellow straw amber red growth significant organisms microorganisms seen isolated gram rod rods s cocci
bacilli yeast in pairs chains clusters and 1+ 2+ 3+ 4+"""
_PHRASE_SCHEMA = pa.schema([("phrase", pa.string()), ("phrase_number", pa.float64()), ("phrase_text", pa.string())])


def with_comparator(text: str, number: str) -> str:
    """SQL for `<5` if the result's `text` begins with a comparator and its `number` is 5. Otherwise it is null."""
    is_censored = f"{text} >= '<' AND {text} < '?' OR {text} >= '≤' AND {text} < '≦'"  # Ranges are quick to test.
    return f"CASE WHEN {is_censored} THEN nullif(regexp_extract({text}, '^([<>]=?|≤|≥)'), '') || {number} END"


def read_comments(db: Database, table: str, comment: str, is_empty: str) -> str:
    """Find the results that `table` holds only in a comment, and return the join that adds them to its rows.

    A comment is free text. Its first sentence is kept if it is a number, a standard result such as `NEG`, or a phrase
    that enough patients share. The join adds `phrase_number` and `phrase_text`.

    Args:
        db: The database, in which `table` has a column `subject_id`.
        table: The table of results.
        comment: SQL for a row's comment.
        is_empty: SQL that is true of a row with no other result.
    """
    sentence = rf"upper(trim(regexp_extract(one_line({comment}), '^(.*?)(\.( |$)|$)', 1), ' *'))"
    phrase = f"CASE WHEN {is_empty} THEN {sentence} END"
    standard, kept = set(_RESULT_WORDS.upper().split()), []
    for text, patients in db.rows(f"""
        SELECT {phrase} AS phrase, count(DISTINCT subject_id) FROM {table}
        WHERE strlen(phrase) BETWEEN 1 AND {_MAX_PHRASE} AND NOT contains(phrase, '___') GROUP BY phrase
    """):
        result = parse_result(text)
        if result and abs(result[0]) < 1e6 and not result[1]:  # A longer number may be a telephone's or a record's.
            kept.append({"phrase": text, "phrase_number": result[0]})
        elif result and result[1] or patients >= MIN_PATIENTS or set(re.findall(r"[\w+]+", text) or [""]) <= standard:
            kept.append({"phrase": text, "phrase_text": text})
    db.store(f"{table}_phrases", pa.Table.from_pylist(kept, _PHRASE_SCHEMA))
    return f"LEFT JOIN {table}_phrases ON phrase = {phrase}"
