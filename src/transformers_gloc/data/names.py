"""The names of codes that a checkpoint may store."""

import logging

import duckdb

from . import icd
from .aggregates import MIN_PATIENTS
from .dataset import PreparedDataset
from .etl.codes import from_code, tell_apart, tidy
from .io.database import parquet
from .spelling import milestone_of, sex_of

#: The formats in which a code is named by a table of codes, and never by the row of an event.
DICTIONARY_FORMATS = ("omop", "mimic-iv", "physionet2012", "physionet2019")


def has_checked_names(dataset: PreparedDataset) -> bool:
    """False for a plain table that was prepared in format 1, where any one row's description could name a code."""
    return dataset.source_format != "table" or "names_min_patients" in dataset.manifest


def impersonal_names(names: dict[str, str]) -> dict[str, str]:
    """A name for each code that no row of a patient can have given: its standard title, or else the code's words."""
    plain = {code: tidy(icd.title(code) or from_code(code)) or code for code in names}
    return tell_apart(plain | {code: name for code, name in names.items() if milestone_of(code) or sex_of(code)})


def storable_names(dataset: PreparedDataset) -> dict[str, str]:
    """Each code's name, which comes from a dictionary, from the rows of enough patients or from the code itself."""
    codes = dataset.codes()
    names = dict(zip(codes["code"].to_pylist(), codes["description"].to_pylist(), strict=True))
    if not has_checked_names(dataset) and names != (plain := impersonal_names(names)):
        logging.getLogger(__name__).warning(
            "%s was prepared by a version in which one patient's row could name a code, so its descriptions are not "
            "used. Prepare its source again to use them.",
            dataset.name,
        )
        names = plain
    if dataset.source_format not in DICTIONARY_FORMATS:
        names |= impersonal_names({code: names[code] for code in _rare_codes(dataset)})
    return {code: " ".join(name.split()) for code, name in names.items()}


def _rare_codes(dataset: PreparedDataset) -> list[str]:
    """These may be named by their own rows. A model can still hold one, as the ancestor of a common code."""
    with duckdb.connect(config={"temp_directory": ""}) as db:
        db.register("patients", dataset.patients())
        query = f"""SELECT code FROM {parquet(*dataset.event_files)} JOIN patients USING (subject_id) GROUP BY code
                    HAVING count(DISTINCT patient_id) < ? ORDER BY code"""
        return [code for (code,) in db.execute(query, [MIN_PATIENTS]).fetchall()]
