"""Code hierarchies in GLoC-EHR's event embedding."""

from types import SimpleNamespace

import pyarrow as pa
import pytest
import torch
from transformers import AutoModel

from modeling_tests import tiny
from transformers_gloc.models import GlocEhrProcessor
from transformers_gloc.models.ehr_vocabulary import MASK_ID, PAD_ID
from transformers_gloc.training.code_trees import find_ancestry
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages.warmup import load_classifier


def dataset(**parents):
    table = pa.table(
        {"code": pa.array(parents, pa.string()), "parent_codes": [[parent] for parent in parents.values()]}
    )
    return SimpleNamespace(codes=lambda: table.append_column("description", table["code"]), source_format="omop")


@pytest.fixture
def with_ancestry(processor):
    ancestry = find_ancestry(dataset(GOUT="JOINTS", ANEMIA="BLOOD", SEPSIS="BLOOD"), processor.vocabulary)
    model = tiny.model(processor, **ancestry.model_settings())
    assert not model.model.ehr_encoder.load_state_dict(ancestry.buffers(), strict=False).unexpected_keys
    return model


def test_without_a_hierarchy_the_model_gains_nothing(processor, model):
    assert find_ancestry(dataset(), processor.vocabulary) is None
    assert not [name for name in model.state_dict() if "ancestry" in name]


def test_a_code_teaches_its_sibling_and_no_other(processor, with_ancestry):
    ancestry = with_ancestry.model.ehr_encoder.ancestry
    codes = ("SEPSIS", "ANEMIA", "GOUT")
    ids = torch.tensor([processor.vocabulary.concept_id(code, "", "", float("nan")) for code in codes])
    before = ancestry(ids)
    before[0].sum().backward()
    torch.optim.SGD(ancestry.graph.embedding.parameters(), lr=0.1).step()
    assert (ancestry(ids) != before).any(dim=1).tolist() == [True, True, False]


def test_masks_and_concepts_with_no_path_get_nothing(processor, with_ancestry):
    vocabulary = processor.vocabulary
    ids = [PAD_ID, MASK_ID, vocabulary.concept_id("ASTHMA", "", "", float("nan")), vocabulary.num_concepts + 1]
    assert not with_ancestry.model.ehr_encoder.ancestry(torch.tensor(ids)).any()


def test_the_hierarchy_travels_in_the_checkpoint(processor, with_ancestry, tmp_path):
    inputs = processor(text=["Why?"], records=[tiny.record(4)])
    logits = with_ancestry(**inputs).logits
    with_ancestry.save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert (tmp_path / "modeling_code_graph.py").exists()
    torch.testing.assert_close(loaded(**inputs).logits, logits)
    loaded.model.ehr_encoder.ancestry.paths.fill_(-1)
    assert not torch.allclose(loaded(**inputs).logits, logits)


def test_an_unseen_code_is_read_as_its_nearest_known_ancestor(run_copy, tiny_recipe, tmp_path):
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, ["vocabulary.ancestors=true"]), "backbone")
    run.processor.save_pretrained(str(tmp_path / "processor"))
    processor = GlocEhrProcessor.from_pretrained(tmp_path / "processor")
    positions = processor.positions(
        processor.cut([tiny.event(1, "ICD10CM/I50.813"), tiny.event(2, "OTHER/I50")]).events
    )
    (finding,) = positions.findings(processor.vocabulary)
    assert finding.lower() == "heart failure" and positions.record_rows([0]) == [0]


def test_a_run_gives_the_encoder_the_simulators_icd_and_atc_trees(tiny_hospital, tiny_recipe, tmp_path):
    workspace = run_recipe(tiny_hospital, tmp_path, load_recipe(tiny_recipe, ["encoder.hierarchy=true"]), "warmup")
    ancestry, tree = load_classifier(workspace, "warmup").ehr_encoder.ancestry, workspace.ancestry.tree
    path = ancestry.paths[workspace.vocabulary.concept_id("ICD10CM/I10", "", "", float("nan"))]
    assert [tree.codes[node] for node in path if node >= 0] == ["ICD10CM/I00-I99", "ICD10CM/I10-I1A", "ICD10CM/I10"]
    assert "ATC/A" in tree.codes and torch.equal(ancestry.graph.edges, tree.edges())
