"""Recognising a source's origin. Only its content can make it open; a name or a hint can only make it stricter.

Reads `activity`, `spelled_subjects`, `source_splits` and, of PhysioNet 2012, `record_files`. Makes no table.
"""

import json
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from .. import provenance
from ..extract import Extract
from ..provenance import Origin, strictest
from ..settings import DataSettings
from .subjects import subject_id

#: Written by the simulator, with the number of rows in each table.
SIMULATION_MARKER = "truth/simulation.json"
# SHA-256 of the records of sets A and B, and of the sorted ids of the demo's 100 patients, in each of its forms.
_CHALLENGE_SETS = {
    "1ea9adc395dc7a196222a446bef93dc83842b8ae0a738e77f20e168aea528d6e",
    "37dc64c717e3ff95b0dd38c1ea611df8ca69853cb2155cebf50edc55ff354191",
}
_DEMO_PATIENTS = "81f5d9a5c4a014a047ff7ef033818431bc7d0786cc59f9cba8fe151d209890a8"
_FHIR_DEMO_PATIENTS = "7a2d47a12ae5ce4561d4b7e5b6e410a276a3e89cdbe3b969746e43368c8d8dae"
_OMOP_DEMO_PATIENTS = "b56db58e53b5ac0bb0fd2a2c8f7f97501596cf5af0d3df6512a11c50f34132b1"


def recognise(source: Path, source_format: str, name: str, extract: Extract) -> Origin:
    """The origin of a source whose patients have been identified."""
    if extract.origin is not None:
        return extract.origin
    if _is_simulation(source, extract):
        return provenance.SIMULATOR
    if source_format == "physionet2012":
        return _challenge(name, extract)
    if demo := _mimic_demo(source_format, extract):
        return demo
    names = f"{name} {source.name}".lower()
    if source_format == "ehrshot" or "ehrshot" in names:
        return provenance.EHRSHOT
    if "eicu" in names:
        return provenance.EICU
    # MIMIC moves every patient's dates into the 22nd century, and its conversions keep them there.
    last_seen = "SELECT max(time) AS time FROM activity GROUP BY subject"
    is_shifted = extract.db.value(f"SELECT year(median(time)) BETWEEN 2100 AND 2214 FROM ({last_seen})")
    if source_format == "mimic-iv" or "mimic" in names or is_shifted:
        return provenance.MIMIC
    return Origin(name)


def as_stated(origin: Origin, settings: DataSettings) -> Origin:
    """`origin` with the user's word on it, which settles unknown terms and can tighten any others."""
    if origin.terms == "credentialed" and settings.terms in ("simulated", "open"):
        raise InputError(
            f"This source is taken for {origin.title}, which is credentialed, so its terms cannot be set to "
            f"{settings.terms}. docs/publishing.md tells how sources are recognised."
        )
    if settings.terms is None:
        # Labels for real patients are a second source, and may come from records that are not open.
        terms = "unknown" if settings.labels and origin.terms == "open" else origin.terms
    else:
        terms = settings.terms if origin.terms == "unknown" else strictest(origin.terms, settings.terms)
    credit = origin.credit if settings.credit in origin.credit else f"{origin.credit} {settings.credit}".strip()
    return replace(origin, terms=terms, credit=credit)


def _is_simulation(source: Path, extract: Extract) -> bool:
    """Not if a table was added or exchanged."""
    try:
        return extract.rows_read.items() <= json.loads((source / SIMULATION_MARKER).read_bytes())["rows"].items()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _challenge(name: str, extract: Extract) -> Origin:
    """Anyone can write records in the challenge's layout, so each set must be a published one."""
    query = """SELECT sha256(string_agg(sha256(replace(text, chr(13), '')), '' ORDER BY subject))
        FROM record_files GROUP BY part"""
    known = [digest in _CHALLENGE_SETS for (digest,) in extract.db.rows(query)]
    if all(known):
        return provenance.PHYSIONET_2012
    return Origin(name, credit=provenance.PHYSIONET_2012.credit if any(known) else "")


def _mimic_demo(source_format: str, extract: Extract) -> Origin | None:
    """The demo is MIMIC-IV for 100 certain patients, without notes. One patient more, or one note, and it is not."""
    has_notes = any(reason == "a note" for _, reason in extract.dropped)
    if has_notes or extract.rows_read.get("discharge") or extract.rows_read.get("note"):
        return None
    patients = extract.db.value(f"""
        SELECT sha256(string_agg(subject_id, ',' ORDER BY subject_id))
        FROM (SELECT subject_id FROM spelled_subjects UNION SELECT {subject_id("subject")} FROM source_splits)
    """)
    if patients == _DEMO_PATIENTS:
        return provenance.MIMIC_DEMO_MEDS if source_format == "meds" else provenance.MIMIC_DEMO
    converted = {_OMOP_DEMO_PATIENTS: provenance.MIMIC_DEMO_OMOP, _FHIR_DEMO_PATIENTS: provenance.MIMIC_DEMO_FHIR}
    return converted.get(patients)
