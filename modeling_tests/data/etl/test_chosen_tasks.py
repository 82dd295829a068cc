"""The setting `tasks`."""

import pandas as pd
import pytest
from typer.testing import CliRunner

from modeling_tests.data.sources import prepared
from transformers_gloc.cli import app
from transformers_gloc.data import PreparedDataset, prepare
from transformers_gloc.errors import InputError


def test_only_the_chosen_tasks_have_labels(tmp_path, tiny_hospital):
    whole = prepared(tmp_path, tiny_hospital)
    flags = ["--out", str(tmp_path / "chosen"), "--task", "Mortality", "--task", "long_stay"]
    assert CliRunner().invoke(app, ["prepare", str(tiny_hospital), *flags]).exit_code == 0
    chosen = PreparedDataset(tmp_path / "chosen")
    assert list(chosen.tasks) == ["mortality", "long_stay"] and chosen.follows_patients

    one = prepared(tmp_path, chosen.path, tasks="long_stay")
    assert [file.stem for file in (one.path / "labels").iterdir()] == list(one.tasks) == ["long_stay"]
    assert one.follows_patients and one.labels("long_stay") == whole.labels("long_stay")
    assert len(PreparedDataset(chosen.path).tasks) == 2
    with pytest.raises(InputError, match="no task death. The tasks to choose from: mortality, long_stay, readmission"):
        prepared(tmp_path, whole.path, tasks=["death"])
    with pytest.raises(InputError, match="not among the chosen"):
        prepared(tmp_path, one.path, tasks=["mortality"])


def test_a_wide_table_may_name_its_only_task_and_another_target_is_no_input(tmp_path):
    frame = pd.DataFrame({"id": range(60), "weight": [60 + n % 7 for n in range(60)], "died": [0, 1] * 30})
    dataset = prepare(frame, tmp_path / "one", id_column="id", target="died", tasks=["died"])
    assert list(dataset.tasks) == ["died"] and not dataset.follows_patients
    frame["fell"] = [0, 0, 1] * 20
    dataset = prepare(frame, tmp_path / "two", id_column="id", target=["died", "fell"], tasks=["died"])
    assert list(dataset.tasks) == ["died"] and dataset.codes()["code"].to_pylist() == ["weight"]
