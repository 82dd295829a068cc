import pytest

from transformers_gloc.errors import InputError
from transformers_gloc.training.recipe import load_recipe, settings_as_yaml
from transformers_gloc.training.runner.run import run_recipe
from transformers_gloc.training.sizing import DataSize, size_recipe


def test_steps_widths_and_positions_grow_with_the_data():
    sizes = [DataSize(300, 40), DataSize(4000, 40), DataSize(300_000, 40), DataSize(300_000, 30_000)]
    recipes = [size_recipe(load_recipe("cpu"), size) for size in sizes]
    steps = [recipe.distillation.max_steps for recipe in recipes]
    assert steps == sorted(set(steps))
    assert steps[1] == load_recipe("cpu").distillation.max_steps
    assert [recipe.encoder.hidden_size for recipe in recipes] == [64, 64, 128, 256]
    assert [recipe.vocabulary.max_positions for recipe in recipes] == [256, 256, 256, 1024]


def test_a_number_that_the_user_gives_is_kept_and_auto_survives_saving(tmp_path):
    (tmp_path / "saved.yaml").write_text(settings_as_yaml(load_recipe("cpu", ["encoder.max_steps={auto: 10}"])))
    recipe = size_recipe(load_recipe(tmp_path / "saved.yaml", ["distillation.max_steps=7"]), DataSize(32_000, 40))
    assert (recipe.encoder.max_steps, recipe.distillation.max_steps) == (20, 7)


@pytest.mark.parametrize(
    "setting", ["encoder.batch_size={auto: 8}", "encoder.auto=[epochs]", "sft.max_steps={auto: -1}"]
)
def test_auto_where_it_has_no_meaning_is_refused(setting):
    with pytest.raises(InputError, match="settings are wrong"):
        load_recipe("cpu", [setting])


def test_a_run_first_says_its_plan_and_what_cuts_it_short(tiny_hospital, tiny_recipe, tmp_path, capsys):
    run_recipe(tiny_hospital, tmp_path, load_recipe(tiny_recipe, ["vocabulary.max_positions=8"]), "encoder")
    plan, stages = capsys.readouterr().err.split("\nvocabulary\n")
    assert "encoder: about 3 steps of 4, cut by max_steps" in plan and "Expected time" in plan and "grpo" not in plan
    assert "fill all 8 positions" in stages
