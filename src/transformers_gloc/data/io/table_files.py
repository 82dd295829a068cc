"""One file of a table (CSV, Parquet or a workbook) as a stream of Arrow batches."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import mode

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from ...errors import InputError
from ..spelling import canonical_column
from .files import is_parquet
from .workbooks import is_workbook, sheets_as_csv

NULLS = ("", "NULL", "null", "\\N", "<NA>", "#N/A")
_SEPARATORS = ",\t;|"
_HEAD_BYTES = 1 << 17
_HEAD_LINES = 50
_BLOCK_BYTES = 1 << 22
_PARQUET_ROWS = 1 << 16


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Report a file that cannot be read by its name and the cause."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if "invalid UTF8" in str(error):
            raise InputError(f"{file} is not UTF-8 text. Save it as CSV in UTF-8, or as Parquet.") from error
        if "straddl" in str(error):
            raise InputError(f"{file} has a row of over 4 MB. Is a quotation mark left open?") from error
        raise InputError(f"{file} cannot be read: {error}") from error


@dataclass(frozen=True)
class TableFile:
    """A file and its column headers as they are written. For CSV, also the header's line and the dialect."""

    path: Path
    headers: list[str]
    header_line: int = 0
    separator: str = ","
    quoted: bool = True

    @cached_property
    def names(self) -> list[str]:
        """The headers in the spelling by which columns are looked up."""
        return [canonical_column(header) for header in self.headers]

    def batches(self, types: Mapping[str, pa.DataType]) -> Iterator[dict[str, pa.Array]]:
        """The columns named in `types`, which CSV is parsed as. Parquet keeps its own types."""
        if is_parquet(self.path):
            with pq.ParquetFile(self.path) as file:
                written = {name: file.schema_arrow.names[self.names.index(name)] for name in types}
                for batch in file.iter_batches(_PARQUET_ROWS, columns=list(written.values())):
                    yield {name: batch[column] for name, column in written.items()}
            return
        numbered = {name: str(self.names.index(name)) for name in types}
        misshapen: list[arrow_csv.InvalidRow] = []

        def judge(row: arrow_csv.InvalidRow) -> str:
            if not row.text.replace(self.separator, "").strip():
                return "skip"
            misshapen.append(row)
            return "error"

        columns = [str(number) for number in range(len(self.names))]
        parsed = {columns[-1]: pa.string(), **{numbered[name]: kind for name, kind in types.items()}}
        read = arrow_csv.ReadOptions(
            column_names=columns, skip_rows=self.header_line + 1, block_size=_BLOCK_BYTES, use_threads=False
        )
        parse = arrow_csv.ParseOptions(
            delimiter=self.separator,
            quote_char=self.quoted and '"',
            newlines_in_values=self.quoted,
            invalid_row_handler=judge,
        )
        convert = arrow_csv.ConvertOptions(
            include_columns=list(parsed),
            column_types=parsed,
            null_values=NULLS,
            strings_can_be_null=True,
        )
        try:
            with _opened(self.path) as stream:
                for batch in arrow_csv.open_csv(stream, read, parse, convert):
                    self._refuse_swallowed_rows(batch[columns[-1]])
                    yield {name: batch[number] for name, number in numbered.items()}
        except pa.ArrowInvalid as error:
            if not misshapen:
                raise
            row = misshapen[0]  # Arrow's own message quotes the row, which is patient data.
            raise InputError(
                f"{self.path}, row {row.number}: {row.actual_columns} cells, where the header has "
                f"{row.expected_columns}. Is the file cut short, or a quotation mark or separator out of place?"
            ) from error

    def _refuse_swallowed_rows(self, last: pa.Array) -> None:
        """A quotation mark left open in the last column takes in the rows below, and Arrow sees nothing wrong."""
        if not pa.types.is_string(last.type) or last.null_count == len(last):
            return
        cell = rf"[^{self.separator}\n]*"
        row = rf"\n(?:{cell}[{self.separator}]){{{len(self.names) - 1}}}{cell}"
        broken = last.filter(pc.match_substring(last, "\n"))
        if len(broken) and pc.any(pc.match_substring_regex(broken, rf"^[^\n]*(?:{row})+\s*$")).as_py():
            raise InputError(f"{self.path}: a quotation mark in column {self.names[-1]} is left open.")


def _opened(path: Path) -> pa.NativeFile:
    if is_workbook(path):
        return pa.BufferReader(next((text for _, text in sheets_as_csv(path)), b""))
    return pa.input_stream(path, compression={".gz": "gzip", ".zst": "zstd"}.get(path.suffix.lower()))


def open_table(path: Path, expected: Collection[str], quoted_tabs: bool = True) -> TableFile | None:
    """Open `path`, whose header is the line that names most of the `expected` columns. None if it has no rows.

    Athena's tab-separated files quote nothing and hold lone quotation marks; `quoted_tabs=False` reads those.
    """
    if is_parquet(path):
        with pq.ParquetFile(path) as parquet:
            file = TableFile(path, parquet.schema_arrow.names)
    else:
        with _opened(path) as stream:
            head = stream.read(_HEAD_BYTES).decode("utf-8-sig", errors="replace")
        if "\0" in head:
            raise InputError(f"{path} is not UTF-8 text: it holds NUL bytes. Save it as CSV in UTF-8, or as Parquet.")
        lines = re.split(r"\r\n|\n|\r", head)
        candidates = [
            TableFile(
                path,
                next(csv.reader([line], delimiter=separator), []),
                number,
                separator,
                quoted_tabs or separator != "\t" or line.startswith('"'),
            )
            for number, line in enumerate(lines[:_HEAD_LINES])
            for separator in _SEPARATORS
        ]
        file = max(candidates, key=lambda candidate: len(set(candidate.names) & set(expected)))
        if not set(file.names) & set(expected):
            file = _likely_header(candidates) or file
        has_header = not expected or set(file.names) & set(expected)
        if not head.strip() or has_header and not "".join(lines[file.header_line + 1 :]).strip():
            return None
    if twice := [name for name in expected if file.names.count(name) > 1]:
        raise InputError(f"{path} has two columns named {twice[0]}.")
    return file


def _likely_header(lines: Sequence[TableFile]) -> TableFile | None:
    """With no known name to go by: the first full line, under the separator that gives most lines one width."""
    best, best_score = None, (0, 0)
    for separator in _SEPARATORS:
        split = [line for line in lines if line.separator == separator and any(line.names)]
        width = mode(len(line.names) for line in split) if split else 0
        regular = [line for line in split if len(line.names) == width]
        header = next((line for line in regular if 2 * sum(map(bool, line.names)) > width), None)
        if header and width > 1 and (len(regular), width) > best_score:
            best, best_score = header, (len(regular), width)
    return best
