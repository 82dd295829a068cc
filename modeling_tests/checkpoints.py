"""Untrained checkpoints of both models, and ways to change their files."""

import json

import torch

from modeling_tests import tiny
from transformers_gloc.data.hierarchies import Hierarchy
from transformers_gloc.models import HBertConfig, HBertForPhenotyping, HBertProcessor
from transformers_gloc.training.code_trees import build_tree

VISITS = [["ATC/A02BC01", "ATC/C10AA05"], ["ATC/C10AA05"]]


def gloc_ehr(terms="open", **settings):
    """A model and its processor."""
    processor = tiny.processor(data_terms=terms)
    return tiny.model(processor, **{"data_terms": terms, "description_backbone": "a/backbone", **settings}), processor


def hbert(terms="open", **settings):
    torch.manual_seed(0)
    processor = HBertProcessor(build_tree(Hierarchy(), VISITS[0]), data_terms=terms)
    settings = {"hidden_size": 8, "data_terms": terms, "min_patients": 5, **processor.model_settings(), **settings}
    model = HBertForPhenotyping(HBertConfig(**settings)).eval()
    model.hbert.graph.edges.copy_(processor.edges())
    return model, processor


def saved(folder, parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
