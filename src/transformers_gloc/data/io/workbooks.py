"""Excel workbooks. A sheet becomes CSV text, and is then read like any other table."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from ...errors import InputError


def is_workbook(file: Path) -> bool:
    return file.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods")


def sheets_as_csv(file: Path) -> Iterator[tuple[str, pa.Buffer]]:
    """The name and the text of each sheet that is not empty."""
    import fastexcel

    try:
        workbook = fastexcel.read_excel(file)
        for name in workbook.sheet_names:
            cells = workbook.load_sheet(name, header_row=None, dtypes="string", eager=True)
            if cells.num_rows and cells.num_columns:
                unwrapped = [pc.replace_substring_regex(column, r"\s*[\r\n]\s*", " ") for column in cells.columns]
                text = pa.BufferOutputStream()
                arrow_csv.write_csv(
                    pa.table(unwrapped, names=cells.schema.names), text, arrow_csv.WriteOptions(include_header=False)
                )
                yield name, text.getvalue()
    except fastexcel.FastExcelError as error:
        raise InputError(f"{file} cannot be read as a workbook: {str(error).splitlines()[0]}") from None
