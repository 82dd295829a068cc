"""The part of a hierarchy that a model is given."""

from collections.abc import Collection, Iterable

from ..data.hierarchies import Hierarchy
from ..models.code_tree import CodeTree


def build_tree(
    hierarchy: Hierarchy, codes: Collection[str], others: Iterable[str] = (), max_depth: int | None = None
) -> CodeTree:
    """The training `codes` with their ancestors, down to `max_depth`.

    The tree also remembers the nearest nodes of `others`, and of the ICD codes that it could not place by itself.
    """
    nodes = hierarchy.in_order({node for code in codes for node in hierarchy.path(code, max_depth)})
    number = {node: index for index, node in enumerate(nodes)}
    systems = {code.partition("/")[0] for code in (*codes, *nodes)}
    tree = CodeTree(
        nodes, list(map(hierarchy.title, nodes)), [[number[p] for p in hierarchy.parents(node)] for node in nodes]
    )
    for code in sorted({*codes, *others, *hierarchy.standard_codes(systems)} - number.keys()):
        if nearest := hierarchy.nearest(code, number):
            tree.fallbacks[code] = [number[node] for node in nearest]
    return tree


def leaves_of(tree: CodeTree, codes: Collection[str]) -> CodeTree:
    """The nodes that `codes` end at, with no ancestors and no edges."""
    leaves = sorted({node for code in codes for node in tree.find(code)})
    number = {node: index for index, node in enumerate(leaves)}
    cut_short = {code: [number[node] for node in tree.fallbacks[code]] for code in codes if code in tree.fallbacks}
    return CodeTree([tree.codes[n] for n in leaves], [tree.titles[n] for n in leaves], [[] for _ in leaves], cut_short)
