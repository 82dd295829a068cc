import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from modeling_tests import tiny
from transformers_gloc.data import prepare
from transformers_gloc.errors import InputError
from transformers_gloc.inference.loading import load_pipeline
from transformers_gloc.models.answer_scoring import direct_log_odds
from transformers_gloc.models.description_embedding import fit_whitening
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.models.ehr_vocabulary import MASK_ID, VOCABULARY_FILE, EhrVocabulary
from transformers_gloc.training.examples.sampling import draw
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.settings import Questions, Vocabulary
from transformers_gloc.training.stages.encoder import hide
from transformers_gloc.training.stages.rationales import read_rationales
from transformers_gloc.training.stages.vocabulary import fit_vocabulary, level_edges
from transformers_gloc.training.teachers import llm
from transformers_gloc.training.teachers.attribution import Attribution, attribute, word_reasoning
from transformers_gloc.training.trainers.loop import part_of
from transformers_gloc.training.trainers.sft import GlocEhrSFTCollator, TextExample

BOTH_ROUTES = {"global_attention", "local_attention"}
AS_IN_THE_PAPER = [
    "vocabulary.pool_events=false",
    "warmup.epochs=0",
    "distillation.epochs=0",
    "questions.moments=0",
    "global_alignment.train=[resampler, global_attention]",
    "local_alignment.train=[selector, local_attention]",
    "direct.train=[global_attention, local_attention]",
    "single_task.enabled=true",
    "sft.start_from=local_alignment",
    "sft.replay_weight=0",
    "grpo.replay_weight=0",
    "grpo.containment=true",
    "calibration.enabled=false",
    "evaluation.interventions=false",
]


def weights(run, stage):
    return load_file(run.folder(stage) / "model.safetensors")


def moved(before, after):
    return {part_of(name) for name in before if not torch.equal(before[name], after[name][: len(before[name])])}


@pytest.fixture(scope="module")
def paper_run(tmp_path_factory, tiny_hospital, tiny_recipe):
    return run_recipe(tiny_hospital, tmp_path_factory.mktemp("paper"), load_recipe(tiny_recipe, AS_IN_THE_PAPER))


@pytest.mark.parametrize(
    ("before", "stage", "parts"),
    [
        ("global_alignment", "local_alignment", {"selector", "local_attention"}),
        ("local_alignment", "direct", BOTH_ROUTES),
        ("local_alignment", "single_task/mortality", BOTH_ROUTES),
        ("local_alignment", "sft", {"backbone", "resampler", "selector"} | BOTH_ROUTES),
        ("sft", "grpo", {"backbone"} | BOTH_ROUTES),
    ],
)
def test_exactly_the_papers_parameters_move(paper_run, before, stage, parts):
    assert moved(weights(paper_run, before), weights(paper_run, stage)) == parts


def test_global_alignment_moves_the_resampler_and_the_global_route(paper_run, tmp_path, tiny_recipe):
    copy = shutil.copytree(paper_run.out, tmp_path / "run")
    recipe = load_recipe(tiny_recipe, [*AS_IN_THE_PAPER, "global_alignment.epochs=0"])
    untrained = weights(run_recipe(None, copy, recipe, "global_alignment"), "global_alignment")
    assert moved(untrained, weights(paper_run, "global_alignment")) == {"resampler", "global_attention"}
    assert moved(weights(paper_run, "backbone"), untrained) == set()


def test_the_encoder_learns_in_its_own_stages_and_its_descriptions_never(tiny_run):
    table = load_file(tiny_run.folder("descriptions") / "descriptions.safetensors")["descriptions"]
    pretrained = load_file(tiny_run.folder("encoder") / "encoder.safetensors")
    warm, final = load_file(tiny_run.folder("distillation") / "classifier.safetensors"), weights(tiny_run, "grpo")
    assert not torch.equal(pretrained["id_embedding.weight"], warm["ehr_encoder.id_embedding.weight"])
    assert all(torch.equal(warm[f"ehr_encoder.{name}"], final[f"model.ehr_encoder.{name}"]) for name in pretrained)
    assert torch.equal(final["model.ehr_encoder.descriptions"], table)
    torch.testing.assert_close(table.norm(dim=1), torch.ones(len(table)))


def test_hard_selection_freezes_the_selector(run_copy, tiny_recipe):
    recipe = load_recipe(tiny_recipe, ["local_alignment.phases=[0, 0, 1]"])
    run = run_recipe(None, run_copy, recipe, "local_alignment")
    assert moved(weights(run, "global_alignment"), weights(run, "local_alignment")) == {"backbone", "local_attention"}


def test_lora_is_merged_into_the_backbones_projections(run_copy, tiny_recipe):
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, ["direct.lora_rank=2", "direct.train=[]"]), "direct")
    before, after = weights(run, "local_alignment"), weights(run, "direct")
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert before.keys() == after.keys() and len(changed) == 14 and moved(before, after) == {"backbone"}


def test_the_global_route_works_alone_and_alignment_can_be_skipped(run_copy, tiny_recipe):
    overrides = ["interface.local_layers=[]", "global_alignment.epochs=0", "grpo.evidence_weight=0"]
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, overrides), "grpo")
    assert moved(weights(run, "sft"), weights(run, "grpo")) == {"backbone", "global_attention"}


def test_the_vocabulary_comes_from_training_patients_and_omits_what_few_share(tmp_path):
    lines = ["subject_id,time,code,numeric_value,text_value,unit"]
    for patient in range(80):
        lines += [f"{patient},2020-01-01 08:00,HOSPITAL_ADMISSION,,,"]
        lines += [f"{patient},2020-01-{4 + patient % 2 * 9:02} 08:00,HOSPITAL_DISCHARGE,,,"]
        lines += [f"{patient},2020-01-01 09:00,{row}" for row in (f"RARE{patient},,,", f"NOTE,,Name {patient},")]
        lines += [
            f"{patient},2020-01-01 09:00,TEMP,{value},,{unit}" for value, unit in ((patient, "C"), (patient + 100, "F"))
        ]
        lines += [f"{patient},2020-01-01 09:00,STAGE,{patient % 2},,"]
    (tmp_path / "events.csv").write_text("\n".join(lines))
    splits = prepare(tmp_path / "events.csv", tmp_path / "data").splits().to_pylist()
    train = np.array([row["subject_id"] for row in splits if row["split"] == "train"], dtype=np.float32)
    lines += [f"{row['subject_id']},2020-01-01 09:00,UNSEEN,,," for row in splits if row["split"] != "train"]
    (tmp_path / "events.csv").write_text("\n".join(lines))
    fit_vocabulary(prepare(tmp_path / "events.csv", tmp_path / "data"), Vocabulary(), Questions(), tmp_path)
    assert EhrVocabulary.load(tmp_path / VOCABULARY_FILE).conversion("TEMP", "°F").unit == "c"
    unconverted = prepare(tmp_path / "events.csv", tmp_path / "data", convert_units=False)
    fit_vocabulary(unconverted, Vocabulary(), Questions(), tmp_path)

    vocabulary = EhrVocabulary.load(tmp_path / VOCABULARY_FILE)
    assert {(concept.code, concept.unit, concept.value) for concept in vocabulary.concepts} == {
        *((code, None, None) for code in ("HOSPITAL_ADMISSION", "NOTE", "STAGE", "TEMP")),
        *(("TEMP", unit, None) for unit in "cf"),
        *(("STAGE", "", value) for value in "01"),
    }
    for unit, offset in (("C", 0), ("F", 100)):
        edges = vocabulary.edges[vocabulary.concept_id("TEMP", unit, "", 1.0)]
        np.testing.assert_allclose(edges, level_edges(train) + offset, atol=3)
        assert not set(edges - offset) & set(train)


def test_level_edges_count_a_tie_by_the_middle_of_its_ranks():
    assert level_edges(np.arange(100)).tolist() == [5, 20, 79, 94]
    assert level_edges(np.repeat([3, 8, 15], [8, 62, 30])).tolist() == [8, 8, 8, 15]


def test_whitening_equalises_the_leading_components():
    states = torch.randn(500, 6, generator=torch.manual_seed(0)) * torch.arange(1, 7) + 5
    centre, whitening = fit_whitening(states, 4, shrinkage=0)
    torch.testing.assert_close(((states - centre) @ whitening).T.cov(), torch.eye(4), atol=1e-3, rtol=0)


def test_masking_hides_the_id_the_description_and_the_values(processor):
    hidden = []
    for code, value in (("LACTATE", 9), ("SODIUM", 140)):
        positions = processor.positions(processor.cut([tiny.event(1, code, value)], tiny.CUT).events)
        hide(positions, np.array([0]), processor.vocabulary, keep_concept=False)
        hidden.append(pad_positions([positions]))
    torch.testing.assert_close(*hidden)
    assert hidden[0]["ehr_input_ids"].item() == MASK_ID


def test_the_loss_covers_the_response_only(processor):
    text, positions = processor.format, processor.positions(processor.cut(tiny.record()).events)
    examples = [
        TextExample(positions, text.prompt("Q"), text.chain(["Gout"] * n, "So."), [], p)
        for n, p in ((1, 0.9), (3, 0.2))
    ]
    batch = GlocEhrSFTCollator(processor)(examples)
    for row, example in enumerate(examples):
        labels = batch["labels"][row]
        assert labels[labels != -100].tolist() == example.response + text.ending(row == 0)


def test_the_teacher_orders_findings_by_the_effect_of_removing_them(model, processor):
    record, prompt = tiny.record(4), processor.format.prompt("Q")
    events = processor.cut(record, tiny.CUT).events
    (found,) = attribute(model, processor, [(events, positions := processor.positions(events))], [prompt])
    findings = positions.findings(processor.vocabulary)
    assert set(found.effects) == set(findings)
    for finding, effect in found.effects.items():
        rest = [row for index, row in enumerate(record) if index not in positions.record_rows(findings[finding])]
        memory = model.model.encode_records(
            **pad_positions([processor.positions(processor.cut(rest, tiny.CUT).events)])
        )
        without = direct_log_odds(model, processor.format, [prompt], memory).item()
        assert effect == pytest.approx(found.log_odds - without, abs=1e-4)
    effects = {"a": 0.5, "b": -0.3, "c": 0.2}
    assert ["".join(Attribution(log_odds, effects).weights()) for log_odds in (1, -1)] == ["acb", "bac"]


def test_the_reasoning_gives_the_direction_of_material_effects_only():
    effects = {"Lactate, high": 0.8, "Gout": 0.1, "Age, low": -0.5}
    assert word_reasoning(effects) == "Pointing to Yes: Lactate, high. Pointing to No: Age, low."


def test_rationales_cite_their_own_record_and_no_held_out_patient(tiny_run):
    rationales, cases = read_rationales(tiny_run), tiny_run.store.cases
    assert Counter(cases[rationale.case].split for rationale in rationales) == {"train": 24, "tuning": 4}
    for rationale in rationales:
        view = tiny_run.positions(cases[rationale.case], tiny_run.recipe.rationales, rationale.seed)
        assert len(rationale.bullets) == 5 and set(rationale.bullets) <= set(view.findings(tiny_run.vocabulary))


def test_drawing_is_balanced_and_repeats_nothing_early():
    drawn = Counter(item for item, _ in draw(range(10), 16, seed=0, balance=lambda item: item < 2))
    assert drawn == {0: 4, 1: 4, **dict.fromkeys(range(2, 10), 1)}


def test_sft_learns_from_an_llm_teacher_that_knows_the_label(run_copy, tiny_recipe, monkeypatch):
    def write(self, cases, journal, on_progress):
        self.counts = {}
        return {case.key: llm.Rationale(case.findings[:2], "So.") for case in cases if case.key != "0"}

    monkeypatch.setattr(llm.LlmTeacher, "write", write)
    overrides = ["rationales.teacher=llm", "rationales.model=any", "rationales.url=http://127.0.0.1:9/v1"]
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, overrides), "sft")
    rationales = read_rationales(run)
    assert len(rationales) == 27 and all(r.probability == run.store.cases[r.case].label for r in rationales)
    assert "backbone" in moved(weights(run, "direct"), weights(run, "sft"))


def test_a_teacher_whose_rationales_for_one_answer_are_unusable_stops_the_run(run_copy, tiny_recipe, monkeypatch):
    def ask(self, prompts):
        for key, prompt in prompts.items():
            yield key, "<think>Let me see" if "answer is Yes" in prompt else "Evidence:\n- Gout\nReasoning: It is mild."

    monkeypatch.setattr(llm.LlmTeacher, "_ask", ask)
    with pytest.raises(InputError, match=r"only 0 of \d+ cases whose answer is Yes"):
        run_recipe(None, run_copy, load_recipe(tiny_recipe, ["rationales={teacher: llm, model: any}"]), "rationales")


def test_a_checkpoint_explains_from_sft_on_and_the_papers_answers_after_its_chain(tiny_run, paper_run):
    case = {
        "record": next(iter(tiny_run.dataset.records([tiny_run.store.cases[0].subject_id])))[1],
        "task": "mortality",
    }
    early = load_pipeline(tiny_run.folder("direct"))
    with pytest.raises(ValueError, match="before stage `sft`.*explain=False"):
        early(**case)
    assert 0 < early(**case, explain=False)["probability"] < 1
    assert ["chain" in load_pipeline(run.out)(**case) for run in (tiny_run, paper_run)] == [False, True]
