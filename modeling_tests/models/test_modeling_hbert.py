import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoProcessor

from transformers_gloc.data.hierarchies import Hierarchy
from transformers_gloc.models import HBertConfig, HBertForPhenotyping, HBertForPreTraining, HBertProcessor
from transformers_gloc.models.configuration_hbert import VARIANTS
from transformers_gloc.models.processing_hbert import FIRST_NODE_ID, MASK_ID
from transformers_gloc.training.code_trees import build_tree, leaves_of
from transformers_gloc.training.hbert.loops import mask_visit

CODES = ["ICD10CM/I21.02", "ICD10CM/I21.4", "ICD9CM/401.9", "ATC/A02BC01"]
VISITS = [CODES, CODES[:1]]
WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["transformers_gloc"] = None
from transformers import AutoModel, AutoModelForSequenceClassification, AutoProcessor
inputs = AutoProcessor.from_pretrained(sys.argv[1], trust_remote_code=True)(json.loads(sys.argv[2]))
base = AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
classifier = AutoModelForSequenceClassification.from_pretrained(sys.argv[1], trust_remote_code=True)
print(json.dumps([base(**inputs).pooler_output.tolist(), classifier(**inputs).logits.tolist()]))
"""


@pytest.fixture(scope="module")
def tree():
    return build_tree(Hierarchy(), CODES)


def build(tree, variant="hb", head=HBertForPhenotyping):
    torch.manual_seed(0)
    processor = HBertProcessor(tree if VARIANTS[variant].get("decompose", True) else leaves_of(tree, CODES))
    settings = VARIANTS[variant] | processor.model_settings()
    model = head(HBertConfig(hidden_size=16, num_labels=3, initializer_range=0.2, **settings)).eval()
    model.hbert.graph.edges.copy_(processor.edges())
    return model, processor


def names(processor, ids):
    return {processor.tree.codes[index - FIRST_NODE_ID] for index in ids}


@pytest.mark.parametrize("variant", VARIANTS)
def test_saved_equals_loaded_and_padded_equals_alone(tree, variant, tmp_path):
    model, processor = build(tree, variant)
    logits = model(**processor(VISITS)).logits
    torch.testing.assert_close(model(**processor(VISITS[1:])).logits, logits[1:])
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    inputs = AutoProcessor.from_pretrained(tmp_path)(VISITS)
    loaded = AutoModelForSequenceClassification.from_pretrained(tmp_path, attn_implementation="eager")
    torch.testing.assert_close(loaded(**inputs).logits, logits)
    base = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(base(**inputs).pooler_output, model.hbert(**inputs).pooler_output)
    halved = AutoModelForSequenceClassification.from_pretrained(tmp_path, dtype=torch.bfloat16)
    torch.testing.assert_close(halved(**inputs).logits, logits, atol=0.1, rtol=0)


def test_a_checkpoint_loads_where_the_package_is_not_installed(tree, tmp_path, monkeypatch):
    model, processor = build(tree)
    model.save_pretrained(tmp_path / "model")
    processor.save_pretrained(tmp_path / "model")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, tmp_path / "model", json.dumps(VISITS)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    pooled, logits = map(torch.tensor, json.loads(done.stdout.splitlines()[-1]))
    torch.testing.assert_close(pooled, model.hbert(**processor(VISITS)).pooler_output)
    torch.testing.assert_close(logits, model(**processor(VISITS)).logits)


def test_the_order_of_nodes_does_not_matter(tree):
    model, processor = build(tree)
    ids = processor(VISITS)["input_ids"]
    torch.testing.assert_close(model(ids.flip(1)).logits, model(ids).logits)


@pytest.mark.parametrize(("variant", "hears"), [("hb", True), ("berto", False)])
def test_only_graph_attention_hears_a_sibling_that_is_not_in_the_visit(tree, variant, hears):
    model, processor = build(tree, variant)
    model(**processor(VISITS[1:])).logits.sum().backward()
    assert model.hbert.graph.embedding.weight.grad[FIRST_NODE_ID + tree.codes.index("ICD10CM/I21.4")].any() == hears


@pytest.mark.parametrize(
    ("code", "nearest"),
    [
        ("ICD10CM/I2102", "ICD10CM/I21.02"),
        ("ICD10CM/I21.09", "ICD10CM/I21.0"),
        ("ICD10CM/I25.10", "ICD10CM/I20-I25"),
        ("ICD9CM/41071", "ICD10CM/I21.4"),
        ("ICD9CM/428.0", "ICD10CM/I00-I99"),
        ("ATC/A02BA02", "ATC/A02B"),
    ],
)
def test_an_unknown_code_falls_back_to_its_nearest_known_ancestor(tree, code, nearest):
    assert [tree.codes[node] for node in tree.find(code)] == [nearest]


def test_depth_and_leaves(tree):
    shallow = build_tree(Hierarchy(), CODES, max_depth=2)
    for known, expected in (
        (shallow, {"ICD10CM/I00-I99", "ICD10CM/I20-I25"}),
        (leaves_of(shallow, CODES), {"ICD10CM/I20-I25"}),
        (leaves_of(tree, CODES), set(CODES[:2])),
    ):
        processor = HBertProcessor(known)
        assert names(processor, processor.token_ids(CODES[:2])) == expected


def test_a_hidden_code_takes_only_its_own_ancestors_with_it(tree):
    model, processor = build(tree, head=HBertForPreTraining)
    outcomes = [mask_visit(CODES[:2], processor, 0.15, np.random.default_rng(seed)) for seed in range(10)]
    assert {frozenset(names(processor, hidden)) for _, hidden in outcomes} == {
        frozenset({"ICD10CM/I21.4"}),
        frozenset({"ICD10CM/I21.0", "ICD10CM/I21.02"}),
    }
    shown, hidden = outcomes[0]
    assert sorted(shown + hidden) == [MASK_ID, *processor.token_ids(CODES[:2])]
    output = model(**processor.pad([shown]), labels=torch.tensor([[*hidden, -100]]))
    torch.testing.assert_close(output.loss, -output.logits.log_softmax(-1)[0, hidden].mean())


@pytest.mark.parametrize("visits", [[], CODES, [CODES, ["LOINC/1"]], [[]], [[7]]])
def test_bad_visits_are_refused(tree, visits):
    with pytest.raises(ValueError, match="list of visits|no known code"):
        HBertProcessor(tree)(visits)


@pytest.mark.parametrize("settings", [{"decompose": False}, {"hidden_size": 30}, {"format_version": 99}])
def test_an_impossible_config_is_refused(settings):
    with pytest.raises(ValueError):
        HBertConfig(**settings)
