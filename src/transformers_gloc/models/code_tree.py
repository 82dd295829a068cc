"""The part of a code hierarchy that a model knows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch

from .ehr_spelling import canonical_code

#: Systems in which a code with its last character removed is its ancestor, if it is a code at all.
PREFIX_SYSTEMS = ("ICD10CM", "ICD10", "ICD9CM", "ATC")


def spelling_key(code: str) -> str:
    """One key for a code's spellings. In `PREFIX_SYSTEMS` it has no dot, so that an ancestor's key is a prefix."""
    key = canonical_code(code)
    return key.replace(".", "") if key.partition("/")[0] in PREFIX_SYSTEMS else key


@dataclass
class CodeTree:
    """Nodes by number. A node may have several parents, and each comes before its children.

    `fallbacks` gives the nearest nodes of codes that are no node themselves.
    """

    codes: list[str]
    titles: list[str]
    parents: list[list[int]]
    fallbacks: dict[str, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.codes)

    @cached_property
    def _paths(self) -> list[frozenset[int]]:
        paths: list[frozenset[int]] = []
        for node, parents in enumerate(self.parents):
            paths.append(frozenset([node]).union(*(paths[parent] for parent in parents)))
        return paths

    @cached_property
    def _nearest(self) -> dict[str, list[int]]:
        known = self.fallbacks | {code: [node] for node, code in enumerate(self.codes)}
        return {spelling_key(code): nodes for code, nodes in known.items()} | known

    def find(self, code: str) -> list[int]:
        """The node of `code`, or else its nearest known ancestors. Empty if it has neither."""
        key = code if code in self._nearest else spelling_key(code)
        system, _, rest = key.partition("/")
        while key not in self._nearest and system in PREFIX_SYSTEMS and rest:
            key, rest = key[:-1], rest[:-1]
        return self._nearest.get(key, [])

    def with_ancestors(self, nodes: Iterable[int]) -> frozenset[int]:
        return frozenset().union(*(self._paths[node] for node in nodes))

    def edges(self) -> torch.Tensor:
        """`(2, edges)`, a child above its parent."""
        pairs = [(child, parent) for child, parents in enumerate(self.parents) for parent in parents]
        return torch.tensor(pairs, dtype=torch.long).reshape(-1, 2).T.contiguous()
