"""The kinds of column, and reading them at full speed where they are spelled in the standard way."""

from enum import Enum

import pyarrow as pa
import pyarrow.compute as pc

from .table_files import NULLS

MISSING = (*NULLS, "NA", "N/A", "n/a", "NaN", "nan", "?")


class Kind(Enum):
    ID = "VARCHAR", "an id"
    CODE = "VARCHAR", "a code"  # Text in which NA is a value: it is sodium's code.
    TEXT = "VARCHAR", "text"
    INTEGER = "BIGINT", "a whole number"
    KEY = "BIGINT", "a row's id"  # It only tells rows apart, so text is hashed and nothing is refused.
    NUMBER = "DOUBLE", "a number"  # With `<name>_text`, which holds a result that is no number, such as "<5".
    # With `<name>_day`, true if only a date was written, and `<name>_offset`, the minutes ahead of UTC of a zone.
    TIME = "TIMESTAMP", "a date or time, such as 2024-03-01 08:10"
    FLAG = "BOOLEAN", "a yes-or-no value, such as 1, 0, true or false"

    def columns(self, name: str) -> dict[str, str]:
        """The names and SQL types of the columns that a column of this kind is loaded into."""
        extra = {
            Kind.NUMBER: {f"{name}_text": "VARCHAR"},
            Kind.TIME: {f"{name}_day": "BOOLEAN", f"{name}_offset": "BIGINT"},
        }
        return {name: self.value[0], **extra.get(self, {})}

    @property
    def parsed_as(self) -> pa.DataType:
        return {Kind.INTEGER: pa.int64(), Kind.KEY: pa.int64(), Kind.NUMBER: pa.float64()}.get(self, pa.string())


class UnusualSpelling(Exception):
    """The table has to be read as text, and its columns judged whole: see `spellings`."""


def standard(kind: Kind, name: str, cells: pa.Array) -> dict[str, pa.Array]:
    """`kind.columns(name)` by Arrow's casts, which raise at anything but plain digits and ISO dates."""
    if kind in (Kind.INTEGER, Kind.KEY, Kind.NUMBER):
        return {name: cells.cast(kind.parsed_as)}
    if kind is Kind.TIME and pa.types.is_timestamp(cells.type) and cells.type.tz in (None, "UTC"):
        zone = {f"{name}_offset": pa.repeat(0, len(cells))} if cells.type.tz else {}
        return {name: cells.cast(pa.timestamp("us"), safe=False), **zone}
    if kind is Kind.TIME:
        text = cells.cast(pa.string())
        return {name: text.cast(pa.timestamp("us")), f"{name}_day": pc.less_equal(pc.binary_length(text), _DATE_LENGTH)}
    if kind is Kind.FLAG:
        return {name: cells.cast(pa.string()).cast(pa.bool_())}
    return as_text(kind, name, cells)


_DATE_LENGTH = pa.scalar(len("2024-03-01"), pa.int32())


def as_text(kind: Kind, name: str, cells: pa.Array) -> dict[str, pa.Array]:
    """The cells without padding, and null where they say that a value is missing."""
    if pa.types.is_floating(cells.type) and kind is Kind.ID:
        cells = _exact_ids(cells)
    elif pa.types.is_nested(cells.type) and kind in (Kind.TEXT, Kind.CODE):
        cells = pa.array(map(_flattened, cells.to_pylist()), pa.string())
    coded = cells.cast(pa.string()).dictionary_encode()  # Columns repeat themselves, so each value is cleaned once.
    values = coded.dictionary
    if pc.string_is_ascii(values).false_count:
        # Accents are composed, and full-width letters made plain. Other text keeps signs such as µ and ².
        is_wide = pc.match_substring_regex(values, "[！-～]")
        values = pc.if_else(is_wide, pc.utf8_normalize(values, "NFKC"), pc.utf8_normalize(values, "NFC"))
    values = pc.utf8_trim_whitespace(pc.replace_substring(values, "\u00a0", " "))
    missing = pc.is_in(values, pa.array(NULLS if kind is Kind.CODE else MISSING))
    if missing.true_count or not values.equals(coded.dictionary):
        cleaned = pc.if_else(missing, None, values).dictionary_encode()
        coded = pa.DictionaryArray.from_arrays(cleaned.indices.take(coded.indices), cleaned.dictionary)
    return {name: coded}


def _flattened(cell: object) -> str | None:
    """A list or a struct of a Parquet file, as a CSV file would hold it."""
    return None if cell is None else "|".join(map(str, cell)) if isinstance(cell, list) else str(cell)


def _exact_ids(cells: pa.Array) -> pa.Array:
    """Ids that a data frame has made floats. Those too large to be exact keep an exponent, and are refused later."""
    exact = 2 ** {pa.float32(): 24}.get(cells.type, 53)
    cells = cells.cast(pa.float64())
    spelled = [
        None if v is None else f"{v:.0f}" if abs(v) < exact and v % 1 == 0 else f"{v:e}"
        for v in pc.unique(cells).to_pylist()
    ]
    return pa.array(spelled, pa.string()).take(pc.index_in(cells, pc.unique(cells)))
