"""The whole path from a table to a cited answer learns what is there to be learned."""

import numpy as np
import pandas as pd
import pytest
import yaml

import transformers_gloc as gloc
from modeling_tests import tiny


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two planted causes of death, among columns of noise. The true risks have an AUROC of 0.88."""
    random, size, folder = np.random.default_rng(0), 1500, tmp_path_factory.mktemp("learning")
    tests = ("Lactate", "Albumin", "Urea", "Calcium")
    table = pd.DataFrame({name: random.normal(5, 1, size).round(1) for name in tests})
    table = table.assign(Shock=random.choice(["yes", "no"], size), Gout=random.choice(["yes", "no"], size))
    log_odds = 2 * (table.Lactate - 5) + 2 * (table.Shock == "yes") - 2
    table = table.assign(patient=range(size), died=random.logistic(size=size) < log_odds)
    learning = {"max_steps": 60, "epochs": 10, "batch_size": 32, "learning_rate": 0.01, "checkpoints": 1}
    recipe = tiny.RECIPE | {name: tiny.RECIPE[name] | learning for name in ("warmup", "distillation", "direct")}
    recipe["sft"] = recipe["sft"] | {"learning_rate": 1e-4}
    recipe |= {"baselines": {"systems": []}, "evaluation": {"evidence_cases": 0, "chain_cases": 1, "resamples": 1}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return gloc.train(table, folder / "run", recipe=folder / "recipe.yaml", id_column="patient", target="died")


def test_it_learns_the_planted_causes_and_cites_them_in_their_direction(run):
    scores = run.metrics.query("system == 'direct' and task == 'died'").set_index("metric").value
    assert scores["auroc"] > 0.83 and scores["calibration_error"] < 0.1

    ask, usual = run.pipeline(), {"Albumin": 5, "Urea": 5, "Calcium": 5, "Gout": "no"}
    for row, sign in (({"Lactate": 6.8, "Shock": "yes"}, 1), ({"Lactate": 3.2, "Shock": "no"}, -1)):
        answer = ask(record=run.record(usual | row), task="died")
        assert sign * (answer["probability"] - 0.5) > 0.25
        strongest = answer["evidence"][0]
        assert "Lactate" in strongest["text"] and sign * strongest["effect"] > 0
