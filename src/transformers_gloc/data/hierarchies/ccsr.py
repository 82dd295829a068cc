"""AHRQ's Clinical Classifications Software Refined: classes of diagnoses."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from ...errors import InputError
from ..icd import mapping_file
from ..io.table_files import open_table, reading
from .standards import icd10_equivalents

_CLASS = re.compile(r"(?!XXX)[A-Z]{3}\d{3}")


class Ccsr:
    """The classes of ICD codes: one class a code or, from AHRQ's mapping in `file`, all of them with their titles."""

    def __init__(self, file: Path | None = None):
        self.titles: dict[str, str] = {}
        if file is None:
            single = json.loads(mapping_file("ICD10_CM_CCSR/dx_cat1_mapping.json").read_text(encoding="utf-8"))
            classes = {code: {name} for code, name in single.items() if _CLASS.fullmatch(name)}
        else:
            classes = self._read(file)
        self._below: dict[str, list[set[str]]] = defaultdict(list)
        for code, names in classes.items():
            for length in range(3, len(code) + 1):
                self._below[code[:length]].append(names)

    def _read(self, file: Path) -> dict[str, set[str]]:
        """A row starts with a code. Each class in it is followed by its title, in the long and the wide layout."""
        classes: dict[str, set[str]] = defaultdict(set)
        for row in _rows(file):
            cells = [cell.strip("' ") for cell in row]
            for name, title in zip(cells[1:], [*cells[2:], ""], strict=False):
                if _CLASS.fullmatch(name):
                    classes[cells[0].replace(".", "")].add(name)
                    self.titles.setdefault(name, title)
        if not classes:
            raise InputError(f"{file} maps no code to a CCSR class. Give AHRQ's DXCCSR mapping as a CSV file.")
        return classes

    def classes(self, code: str) -> set[str]:
        """An ICD-9-CM code, a category or an unknown code has the classes of at least half of its equivalents."""
        system, _, rest = code.partition("/")
        if system == "ICD9CM":
            return set().union(*(_commonest(list(map(self.classes, codes))) for codes in icd10_equivalents(code)))
        rest = rest.replace(".", "") if system in ("ICD10CM", "ICD10") else ""
        while rest and rest not in self._below:
            rest = rest[:-1]
        return _commonest(self._below.get(rest, []))


def _rows(file: Path) -> Iterator[list[str]]:
    """Every row of `file`. The first is among them, since the file may have no header."""
    with reading(file):
        if table := open_table(file, []):
            yield table.headers
            table = replace(table, headers=list(map(str, range(len(table.headers)))))  # Titles may share a header.
            for batch in table.batches(dict.fromkeys(table.names, pa.string())):
                columns = [batch[name].cast(pa.string()).fill_null("").to_pylist() for name in table.names]
                yield from map(list, zip(*columns, strict=True))


def _commonest(sets: list[set[str]]) -> set[str]:
    counts = Counter(name for names in sets for name in names)
    return {name for name, count in counts.items() if 2 * count >= len(sets)}
