"""One reader a format. Each has `recognises(source)` and `read(source, extract)`, and knows nothing of the rules."""

from pathlib import Path

from ...errors import InputError
from ..extract import Extract
from . import ehrshot, meds, mimic, omop, physionet, table

# In the order in which they are tried: a plain table is whatever no other format claims.
READERS = {
    "physionet2012": physionet,
    "ehrshot": ehrshot,
    "meds": meds,
    "omop": omop,
    "mimic-iv": mimic,
    "table": table,
}


def read_source(source: Path, extract: Extract) -> str:
    """Read `source` into `extract`, and return the name of its format."""
    chosen: str | None = extract.db.settings.format
    if chosen is None:
        chosen = next((name for name, reader in READERS.items() if reader.recognises(source)), None)
    elif not READERS[chosen].recognises(source):
        raise InputError(f"{source} is not in format {chosen}, which has {READERS[chosen].LAYOUT}.")
    if chosen is None:
        layouts = "".join(f"\n  {name}: {reader.LAYOUT}" for name, reader in READERS.items())
        raise InputError(f"{source} is in no format that can be read. The formats, and what each has:{layouts}")
    READERS[chosen].read(source, extract)
    return chosen
