"""Training from Python. The heavy libraries are imported when a call needs them."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .data import PreparedDataset
from .errors import InputError
from .folders import scratch_folder
from .process_state import isolated
from .training.recipe import RECIPE_FILE, fold_folders, load_recipe, merge, read_settings, recipe_of_run, run_flags

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from .models import EhrQuestionAnsweringPipeline


@dataclass
class Run:
    """A run's folder, as [`train`] returns it. `Run(folder)` opens an earlier one, also of the `gloc run` command."""

    folder: Path

    def __post_init__(self) -> None:
        self.folder = Path(self.folder).absolute()

    @property
    def metrics(self) -> "pd.DataFrame":
        """The held-out results, with the columns `system, task, metric, value, low, high`."""
        import pandas as pd

        if not (file := self.folder / "metrics.json").is_file():
            raise InputError(f"{self.folder} has no results yet. They come with its last stage, `evaluation`.")
        return pd.DataFrame(json.loads(file.read_text(encoding="utf-8")))

    @property
    def dataset(self) -> PreparedDataset:
        """The prepared records, with their labels, splits and audit."""
        return PreparedDataset(self.folder / "data")

    @property
    def folds(self) -> list["Run"]:
        """The run of each fold of a cross-validation, which has that fold's model."""
        folds = read_settings(self.folder / RECIPE_FILE).get("folds")
        return list(map(Run, fold_folders(self.folder, folds or 0)))

    def pipeline(self) -> "EhrQuestionAnsweringPipeline":
        """Load the finished model as an `ehr-question-answering` pipeline, on the GPU where there is one."""
        with isolated():
            from .inference.loading import load_pipeline

            return load_pipeline(self.folder)

    def predict(self, rows: Any, *, explain: bool = False, **question: Any) -> "pd.DataFrame":
        """Answer for new rows, which are read as the run's own source was. They need no outcome and no id.

        Args:
            rows: A data frame, one row as a dict or a Series, or anything else that [`prepare`] reads.
            explain (`bool`, *optional*, defaults to `False`): Adds `reasoning` and `evidence`.
            question: The pipeline's keywords, such as `task="died"`.

        Returns:
            `pandas.DataFrame`: The columns of `gloc predict`, with a row for each case. `source_id` is the patient's
            id or, where the rows have none, the row's number from 1.
        """
        import pandas as pd

        ask = self.pipeline()
        with isolated(), self._prepared(rows) as dataset:
            from .inference.adaptation import adapt_units
            from .inference.predict import points_to_ask, write_answers

            adapt_units(ask.processor.vocabulary, dataset)
            file = dataset.path.with_name("answers.parquet")
            write_answers(ask, dataset, points_to_ask(ask, dataset, question, None), file, [question], explain)
            answers = pd.read_parquet(file)
        return answers.sort_values(["subject_id", "prediction_time"], ignore_index=True)

    def record(self, row: Any) -> "pa.Table":
        """One patient's row or rows of a table like the run's own, as the `record` that the pipeline takes."""
        with self._prepared(row) as dataset:
            records = [record for _, record in dataset.records()]
        if len(records) > 1:
            raise InputError(f"These rows are {len(records)} records. Give one, or use `predict`.")
        return records[0]

    @contextmanager
    def _prepared(self, rows: Any) -> Iterator[PreparedDataset]:
        from .data import prepare

        with scratch_folder(self.folder) as scratch:
            yield prepare(rows, scratch / "data", trained_reading=self.dataset.reading, convert_units=False)


def train(
    source: "str | os.PathLike | PreparedDataset | pd.DataFrame",
    out: str | os.PathLike,
    recipe: str | os.PathLike | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    until: str = "evaluation",
    from_model: "str | os.PathLike | Run | None" = None,
    folds: int | None = None,
    comparators: Mapping[str, Any] | None = None,
    **data: Any,
) -> Run:
    """Run every stage of a recipe and evaluate the model, as `gloc run` does.

    Called again, it resumes, and redoes only the stages that a changed source or setting affects. It leaves the
    process's logging, warnings, environment and random generators as they were.

    Args:
        source (`str`, `os.PathLike`, [`PreparedDataset`] or `pandas.DataFrame`):
            Anything that [`prepare`] reads: raw records, a database, a table or a prepared dataset.
        out (`str` or `os.PathLike`):
            The run's folder: new, empty or an earlier run. It will hold patient data.
        recipe (`str` or `os.PathLike`, *optional*):
            A shipped recipe or a YAML file. By default the settings of the run in `out`, or else `"cpu"`.
        settings (`dict`, *optional*):
            Changes to the recipe, by section, such as `{"seed": 1, "grpo": {"beta": 0.1}}`.
        until (`str`, *optional*, defaults to `"evaluation"`):
            The last stage to run.
        from_model (`str`, `os.PathLike` or [`Run`], *optional*):
            A checkpoint to fine-tune on this source: a run, its `model` folder or a Hub repo.
        folds (`int`, *optional*):
            Cross-validate by patient. The metrics are those of all held-out predictions together, and the models are
            in the run's `folds`.
        comparators (`dict`, *optional*):
            Existing scores to compare with, by name: a column of the source, a file, or `"FILE:COLUMN"`.
        data:
            Keys of the recipe's `data` section, such as `id_column`, `target`, `tasks` or `labels`.

    Returns:
        [`Run`]: The run, with its `metrics` and its `pipeline()`.

    Raises:
        [`InputError`]: The source or a setting is wrong. The message names the cause.

    Example:

    ```python
    >>> import transformers_gloc as gloc

    >>> run = gloc.train(patients, "run", id_column="id", target="died")
    >>> run.metrics.query("metric == 'auroc'")
    >>> ask = run.pipeline()
    ```
    """
    out = Path(out)
    parent = from_model.folder if isinstance(from_model, Run) else from_model
    flags = merge(dict(settings or {}), run_flags(parent, folds, comparators) | {"data": data})
    loaded = load_recipe(recipe or recipe_of_run(out), (), flags)
    with isolated():
        from .training.runner.run import run_recipe

        run_recipe(source, out, loaded, until)
    return Run(out)
