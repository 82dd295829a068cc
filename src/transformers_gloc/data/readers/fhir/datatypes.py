"""FHIR's data types in our terms: references, coded concepts, and times."""

import calendar
import re
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from ...spelling import icd_code

# Code systems by their address or OID, the preferred first. Their names are those of OMOP's vocabulary.
_SYSTEMS = {
    "LOINC": r"loinc\.org|113883\.6\.1$",
    "RxNorm": r"rxnorm|113883\.6\.88$",
    "ICD10CM": r"icd-?10-?cm|diagnosis-icd10|113883\.6\.90$",
    "ICD10PCS": r"icd-?10-?pcs|coding/icd10$|procedure-icd10|113883\.6\.4$",
    "ICD9Proc": r"procedure-icd9|113883\.6\.104$",
    "ICD9CM": r"icd-?9|113883\.6\.103$",
    "ICD10": r"sid/icd-10$|113883\.6\.3$",
    "SNOMED": r"snomed\.info|113883\.6\.96$",
    "CPT4": r"/cpt$|113883\.6\.12$",
    "HCPCS": r"hcpcs",
    "CVX": r"/cvx$",
    "ATC": r"whocc\.no/atc",
    "NDC": r"[/-]ndc$",
    "LAB/": r"mimic-d-labitems$|mimic-chartevents-d-items$",  # As the raw tables are read: `LAB//50983`.
}


class Moment(NamedTuple):
    """A time as it is written, whether it is only a date, and its zone's minutes ahead of UTC."""

    time: datetime
    is_day: bool
    offset: int | None


class TimeError(ValueError):
    """Text that is not a FHIR date or time."""


@lru_cache(maxsize=1 << 12)
def moment(text: str, earliest: bool = False) -> Moment:
    """A `dateTime`. A year or a month alone stands for its last day, or with `earliest` for its first."""
    try:
        if partial := re.fullmatch(r"(\d{4})(?:-(\d\d))?", text := text.strip()):
            year, month = int(partial[1]), int(partial[2] or (1 if earliest else 12))
            return Moment(datetime(year, month, 1 if earliest else calendar.monthrange(year, month)[1]), True, None)
        time = datetime.fromisoformat(text.upper())
    except ValueError as error:
        raise TimeError(f"{text[:40]!r} is not a time as FHIR writes it, such as 2024-03-01T08:10:00+01:00") from error
    offset = time.utcoffset()
    return Moment(
        time.replace(tzinfo=None), len(text) <= 10, None if offset is None else int(offset.total_seconds()) // 60
    )


def target(reference: dict[str, Any] | None, kind: str, links: dict[str, str]) -> str | None:
    """The id of the resource of type `kind` that `reference` points at, or None if it points at no such resource."""
    address = (reference or {}).get("reference") or ""
    address = links.get(address, address)
    if address.startswith("urn:"):
        return address.rpartition(":")[2]
    *before, name = address.partition("/_history/")[0].split("/")
    return name if name and before and before[-1].lower() == kind.lower() else None


def codes_of(*concepts: Any) -> set[str]:
    """The codes, in lower case, of coded concepts or lists of them."""
    listed = [each for concept in concepts if concept for each in (concept if isinstance(concept, list) else [concept])]
    return {str(coding.get("code", "")).lower() for concept in listed for coding in concept.get("coding") or ()}


def words_of(concept: dict[str, Any] | None) -> str | None:
    """What the first coding of a concept displays, or else its code. The concept's own text is free text."""
    coding = ((concept or {}).get("coding") or [{}])[0]
    return coding.get("display") or coding.get("code")


def code_and_name(concept: dict[str, Any] | None, prefix: str) -> dict[str, str | None]:
    """A concept's code in the best of its systems, such as `LOINC/2951-2`, or else `prefix//text`, and its name."""
    concept = concept or {}
    text = concept.get("text")
    if not (codings := [coding for coding in concept.get("coding") or () if coding.get("code")]):
        text = text or words_of(concept)
        return {"code": text and f"{prefix}//{text.strip()}", "name": text}
    coding = min(codings, key=lambda coding: _system(coding.get("system") or prefix))
    system, code = _system(coding.get("system") or prefix)[1], str(coding["code"]).strip()
    if prefix == "PROCEDURE" and system == "ICD9CM":  # One address serves both volumes of ICD-9-CM.
        system = "ICD9Proc"
    is_name = system.endswith("-name")
    return {
        "code": icd_code(system, code) if system.startswith("ICD") else f"{system}/{code}",
        "name": coding.get("display") or text or (code if is_name else None),
    }


@lru_cache(maxsize=1 << 12)
def _system(address: str) -> tuple[int, str]:
    """The rank and the name of a code system. A local one is named by the last part of its address."""
    address = address.strip().rstrip("/")
    known = (found for found in enumerate(_SYSTEMS) if re.search(_SYSTEMS[found[1]], address, re.IGNORECASE))
    return next(known, (len(_SYSTEMS), re.split("[/:]", address)[-1]))
