"""The part of a hierarchy that a model is given."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.dataset
import torch

from ..data import PreparedDataset
from ..data.hierarchies import Hierarchy, load_hierarchy
from ..models.code_tree import CodeTree
from ..models.ehr_vocabulary import FIRST_CONCEPT_ID, Concept, EhrVocabulary
from ..models.processing_hbert import pad_rows


def build_tree(hierarchy: Hierarchy, codes: Collection[str], max_depth: int | None = None) -> CodeTree:
    """The training `codes` with their ancestors, down to `max_depth`.

    The tree also remembers the nearest nodes of the standard ICD codes that it could not place by itself.
    """
    nodes = hierarchy.in_order({node for code in codes for node in hierarchy.path(code, max_depth)})
    number = {node: index for index, node in enumerate(nodes)}
    systems = {code.partition("/")[0] for code in (*codes, *nodes)}
    tree = CodeTree(
        nodes, list(map(hierarchy.title, nodes)), [[number[p] for p in hierarchy.parents(node)] for node in nodes]
    )
    for code in sorted({*codes, *hierarchy.standard_codes(systems)} - number.keys()):
        if nearest := hierarchy.nearest(code, number):
            tree.fallbacks[code] = [number[node] for node in nearest]
    return tree


def leaves_of(tree: CodeTree, codes: Collection[str]) -> CodeTree:
    """The nodes that `codes` end at, with no ancestors and no edges."""
    leaves = sorted({node for code in codes for node in tree.find(code)})
    number = {node: index for index, node in enumerate(leaves)}
    cut_short = {code: [number[node] for node in tree.fallbacks[code]] for code in codes if code in tree.fallbacks}
    return CodeTree([tree.codes[n] for n in leaves], [tree.titles[n] for n in leaves], [[] for _ in leaves], cut_short)


@dataclass
class Ancestry:
    """A hierarchy over GLoC-EHR's concepts. `paths` is that of `EhrAncestry`."""

    tree: CodeTree
    paths: torch.Tensor

    def model_settings(self) -> dict[str, Any]:
        edges = sum(map(len, self.tree.parents))
        return {"ehr_num_nodes": len(self.tree), "ehr_num_edges": edges, "ehr_path_shape": list(self.paths.shape)}

    def buffers(self) -> dict[str, torch.Tensor]:
        """By their names in `EhrEncoder`."""
        return {"ancestry.paths": self.paths, "ancestry.graph.edges": self.tree.edges()}


def find_ancestry(dataset: PreparedDataset, vocabulary: EhrVocabulary) -> Ancestry | None:
    """None if no concept's code has a parent."""
    hierarchy = load_hierarchy(dataset)
    if not (codes := {concept.code for concept in vocabulary.concepts if hierarchy.parents(concept.code)}):
        return None
    tree = build_tree(hierarchy, codes)
    number = {code: node for node, code in enumerate(tree.codes)}
    paths = [
        sorted(tree.with_ancestors([number[concept.code]])) if concept.code in number else []
        for concept in vocabulary.concepts
    ]
    return Ancestry(tree, pad_rows([[]] * FIRST_CONCEPT_ID + paths, -1))


def add_ancestors(
    vocabulary: EhrVocabulary, dataset: PreparedDataset, min_patients: int, scratch: Path
) -> EhrVocabulary:
    """The vocabulary with a concept for each node at or below which `min_patients` training patients have a code."""
    hierarchy = load_hierarchy(dataset)
    pairs = [
        {"code": row["code"], "type": row["type"], "node": node}
        for row in dataset.codes().to_pylist()
        if row["type"] in ("condition", "drug", "procedure") and hierarchy.parents(row["code"])
        for node in hierarchy.with_ancestors(row["code"])
    ]
    if not pairs:
        return vocabulary
    with duckdb.connect(config={"temp_directory": str(scratch)}) as db:
        db.register("events", pyarrow.dataset.dataset(dataset.event_files_of("train")))
        db.register("pairs", pa.Table.from_pylist(pairs))
        db.register("patients", dataset.patients())
        query = """SELECT node, min(type) FROM (SELECT DISTINCT subject_id, code FROM events) JOIN pairs USING (code)
                   JOIN patients USING (subject_id) GROUP BY node HAVING count(DISTINCT patient_id) >= ? ORDER BY 1"""
        types = dict(db.execute(query, [min_patients]).fetchall())
    known = {concept.code for concept in vocabulary.concepts}
    added = [Concept(node, hierarchy.title(node), kind) for node, kind in types.items() if node not in known]
    tree = build_tree(hierarchy, types)
    return EhrVocabulary([*vocabulary.concepts, *added], tree=tree, min_patients=min_patients)
