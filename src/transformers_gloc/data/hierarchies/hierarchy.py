"""One hierarchy over all of a dataset's codes."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..spelling import standard_icd
from .standards import icd9_codes, icd10_tree, standard_parent, standard_title


class Hierarchy:
    """Parents and titles: those of `rows`, and the standard ones of ICD and ATC codes that the rows give no parent.

    A row has a `code`, and may have a `description` and `parent_codes`, as in MEDS. A code may have several parents.
    Where rows form a cycle, as two codes that are mapped to each other do, one edge of it is left out.
    """

    def __init__(self, rows: Iterable[dict[str, Any]] = ()):
        self._titles: dict[str, str] = {}
        given: dict[str, set[str]] = defaultdict(set)
        for row in rows:
            code = standard_icd(row["code"])
            if row.get("description"):
                self._titles[code] = row["description"]
            given[code] |= {standard_icd(parent) for parent in row.get("parent_codes") or () if parent} - {code}
        self._parents = {code: sorted(parents) for code, parents in given.items() if parents}
        self._ancestors: dict[str, frozenset[str]] = {}
        self._depths: dict[str, int] = {}
        self._break_cycles()

    def _break_cycles(self) -> None:
        waiting, seen = list(self._parents), set(self._parents)
        while waiting:
            new = sorted(set(self.parents(waiting.pop())) - seen)
            seen.update(new)
            waiting += new
        while True:
            try:
                return TopologicalSorter(self._parents).prepare()
            except CycleError as error:
                parent, child = error.args[1][:2]
                self._parents[child].remove(parent)

    def parents(self, code: str) -> list[str]:
        if code not in self._parents:
            parent = standard_parent(code)
            self._parents[code] = [parent] if parent else []
        return self._parents[code]

    def title(self, code: str) -> str:
        return self._titles.get(code) or standard_title(code) or code

    def with_ancestors(self, code: str) -> frozenset[str]:
        if code not in self._ancestors:
            self._ancestors[code] = frozenset([code]).union(*map(self.with_ancestors, self.parents(code)))
        return self._ancestors[code]

    def depth(self, code: str) -> int:
        """1 for a root, such as an ICD chapter, and else one more than the deepest parent."""
        if code not in self._depths:
            self._depths[code] = 1 + max(map(self.depth, self.parents(code)), default=0)
        return self._depths[code]

    def path(self, code: str, max_depth: int | None = None) -> list[str]:
        """`code` and its ancestors down to `max_depth`, from the general to the specific."""
        return self.in_order(n for n in self.with_ancestors(code) if max_depth is None or self.depth(n) <= max_depth)

    def in_order(self, codes: Iterable[str]) -> list[str]:
        return sorted(codes, key=lambda code: (self.depth(code), code))

    def nearest(self, code: str, known: Container[str]) -> list[str]:
        """The most specific of `code` and its ancestors that are in `known`."""
        found = [node for node in self.with_ancestors(code) if node in known]
        above = {node for other in found for node in self.with_ancestors(other) if node != other}
        return sorted(set(found) - above)

    def standard_codes(self, systems: set[str]) -> Iterator[str]:
        """The codes of `systems` whose ancestors cannot be told from their spelling."""
        if "ICD9CM" in systems:
            yield from icd9_codes()
        if "ICD10CM" in systems:
            yield from (code for code in icd10_tree() if len(code) == len("ICD10CM/A00"))
