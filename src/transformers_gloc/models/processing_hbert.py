"""H-BERT's processor, which turns the codes of a visit into the ids of their nodes and ancestors."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from transformers import BatchFeature, ProcessorMixin

from .checked_loading import CheckedProcessor
from .code_tree import CodeTree
from .upload_guard import GuardedUpload

PAD_ID, VISIT_ID, MASK_ID = range(3)
FIRST_NODE_ID = 3


class HBertProcessor(GuardedUpload, CheckedProcessor, ProcessorMixin):
    """Turns visits into sets of node ids.

    Args:
        tree: The nodes that the model knows. For a model of leaves alone, none has a parent.
        max_nodes: A visit with more nodes keeps its most general ones.
        data_terms: As in `HBertConfig`. The tree too is learned from patients.
    """

    def __init__(self, tree: CodeTree | dict[str, Any], max_nodes: int = 512, data_terms: str = "unknown"):
        super().__init__()
        self._tree = CodeTree(**tree) if isinstance(tree, dict) else tree
        self.max_nodes = max_nodes
        self.data_terms = data_terms

    @property
    def tree(self) -> CodeTree:
        return self._tree

    def __call__(self, visits: Sequence[Collection[str]], return_tensors: str = "pt") -> BatchFeature:
        """`input_ids` and `attention_mask` for `visits`, each a list of codes such as `ICD10CM/I21.02`.

        An unknown ICD or ATC code stands for its nearest known ancestor. A visit with no known code is an error.

        Returns:
            Both tensors, of shape `(batch_size, num_nodes)`.
        """
        if return_tensors != "pt":
            raise ValueError("The processor returns padded torch tensors only.")
        if not len(visits) or any(isinstance(v, str) or not all(isinstance(c, str) for c in v) for v in visits):
            raise ValueError("`visits` is a list of visits, each a list of codes, such as [['ICD10CM/I21.02']].")
        rows = [self.token_ids(visit) for visit in visits]
        if [] in rows:
            examples = ", ".join(self.tree.codes[-3:])
            raise ValueError(f"Visit {rows.index([])} has no known code. This model's codes look like {examples}.")
        return BatchFeature(self.pad(rows))

    def token_ids(self, codes: Iterable[str]) -> list[int]:
        """The ids of the nodes of `codes` and of their ancestors, each once, from the general to the specific."""
        nodes = self.tree.with_ancestors(node for code in codes for node in self.tree.find(code))
        return [FIRST_NODE_ID + node for node in sorted(nodes)[: self.max_nodes]]

    def pad(self, rows: Sequence[list[int]]) -> dict[str, torch.Tensor]:
        """Each row gains the visit token, which lets the model tell a visit of few codes from one of many."""
        input_ids = pad_rows([[VISIT_ID, *row] for row in rows], PAD_ID)
        return {"input_ids": input_ids, "attention_mask": input_ids != PAD_ID}

    def edges(self) -> torch.Tensor:
        """`(2, num_edges)`, the token ids of each child and of its parent, for the model's graph attention."""
        return self.tree.edges() + FIRST_NODE_ID

    def model_settings(self) -> dict[str, int]:
        """The fields of `HBertConfig` that must agree with this processor."""
        return {"vocab_size": FIRST_NODE_ID + len(self.tree), "num_edges": sum(map(len, self.tree.parents))}

    def to_dict(self) -> dict[str, Any]:
        return {
            "tree": asdict(self.tree),
            "max_nodes": self.max_nodes,
            "data_terms": self.data_terms,
            "processor_class": type(self).__name__,
            "auto_map": {"AutoProcessor": "processing_hbert.HBertProcessor"},
        }

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.tree):,} nodes)"


def pad_rows(rows: Sequence[list[int]], padding: int) -> torch.Tensor:
    """The width is a multiple of 4, so that batches come in few shapes."""
    padded = np.full((len(rows), 4 * math.ceil(max(1, *map(len, rows)) / 4)), padding)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


HBertProcessor.register_for_auto_class()
