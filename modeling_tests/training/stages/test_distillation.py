import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from modeling_tests import tiny
from transformers_gloc.models.ehr_positions import pad_positions
from transformers_gloc.training.examples.augmentation import mix
from transformers_gloc.training.examples.store import Case
from transformers_gloc.training.recipe import load_recipe
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.stages.distillation import Collator, grow_trees
from transformers_gloc.training.stages.warmup import CLASSIFIER_FILE, load_classifier
from transformers_gloc.training.teachers.trees import TreeTeacher


def test_a_mixture_takes_each_concept_whole_from_one_record(processor):
    own, other = (processor.cut(tiny.record(seed)).events for seed in (1, 4))
    origins = set()
    for seed in range(20):
        mixed = mix(own, other, np.random.default_rng(seed))
        assert (np.diff(mixed.concept) >= 0).all()
        for concept in np.unique(mixed.concept[~np.isnan(mixed.value)]):
            values = [events.value[events.concept == concept].tolist() for events in (own, other, mixed)]
            origins.add(values.index(values[-1]))
    assert origins == {0, 1}


def test_the_trees_learn_from_ranks_and_ignore_a_concept_that_they_never_saw(processor):
    def positions(lactate, *more):
        return processor.positions(processor.cut([tiny.event(1, "LACTATE", lactate), *more], tiny.CUT).events)

    values = np.random.default_rng(0).uniform(0, 10, 600)
    cases = [Case(n, n, tiny.CUT, "train", 24, "mortality", bool(value > 7)) for n, value in enumerate(values)]
    trees = TreeTeacher([positions(value) for value in values], cases, seed=0)
    assert roc_auc_score(values > 7, trees.log_odds([positions(value) for value in values])) > 0.98
    plain, with_more = trees.log_odds([positions(8), positions(8, tiny.event(2, "GOUT"))])
    assert plain == with_more > 0


def test_the_student_moves_toward_its_teachers_and_becomes_the_models_encoder(run_copy, tiny_recipe):
    longer = "distillation={max_steps: 100, batch_size: 16, lightgbm_share: 1, encoders: 1, learning_rate: 0.01}"
    run = run_recipe(
        None, run_copy, load_recipe(tiny_recipe, ["warmup.learning_rate=0.05", longer]), "global_alignment"
    )
    batch = Collator(run, grow_trees(run))([(case, 1) for case in run.store.labelled("train")[::5]])
    targets, is_asked = batch.pop("tree_log_odds"), batch.pop("is_asked")
    before, after = (
        (load_classifier(run, s)(**batch) - targets)[is_asked].square().mean() for s in ("warmup", "distillation")
    )
    assert after < 0.8 * min(before, targets[is_asked].var())
    inputs = pad_positions([run.positions(run.store.cases[0])])
    encoders = load_classifier(run).ehr_encoder, run.load_model("global_alignment").model.ehr_encoder
    torch.testing.assert_close(*(encoder(**inputs) for encoder in encoders))


def test_with_no_steps_the_warmed_up_encoder_is_kept(run_copy, tiny_recipe):
    run = run_recipe(None, run_copy, load_recipe(tiny_recipe, ["distillation.epochs=0"]), "distillation")
    torch.testing.assert_close(*(load_file(run.folder(s) / CLASSIFIER_FILE) for s in ("warmup", "distillation")))
