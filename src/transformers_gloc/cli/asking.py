"""The commands that put a dataset to a finished model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..folders import replacing, scratch_folder
from .options import At, DataOverrides, Model, OutFolder, Question, Source, TaskName, console

if TYPE_CHECKING:
    from ..data import PreparedDataset


def predict(
    model: Model,
    data: Source,
    out: Annotated[Path, Option(help="A .parquet, .csv or .jsonl file.")],
    task: TaskName = None,
    question: Question = None,
    at: At = None,
    explain: Annotated[bool, Option("--explain", help="Answer with evidence and reasoning.")] = False,
    overrides: DataOverrides = None,
) -> None:
    """Answer for every stay that has reached the task's prediction time, labelled or still open."""
    from ..inference.adaptation import adapt
    from ..inference.loading import load_pipeline
    from ..inference.predict import check_answer_file, points_to_ask, write_answers

    check_answer_file(out)
    ask = load_pipeline(model)
    ask.processor.find_task(task, question)
    with open_dataset(data, out.parent, overrides) as dataset:
        console.print(adapt(ask, dataset).summary())
        points = points_to_ask(ask, dataset, task, question, at)
        unanswered = write_answers(ask, dataset, points, out, explain, task=task, question=question)
    console.print(f"Wrote {len(points):,} cases to {out}", markup=False)
    if unanswered:
        console.print(f"{unanswered:,} of them have no event that the model knows, and so no answer.")


def explain(
    model: Model,
    data: Source,
    subject: Annotated[str, Option(help="The patient's id, as the source writes it.")],
    task: TaskName = None,
    question: Question = None,
    at: At = None,
    html: Annotated[Path | None, Option(help="Also write the case as a page, with a timeline.")] = None,
    overrides: DataOverrides = None,
) -> None:
    """Show one case with its evidence, and what removing each finding does to the probability."""
    from ..evaluation.reports.case_page import print_case, write_case_page
    from ..inference.adaptation import adapt
    from ..inference.loading import load_pipeline
    from ..inference.predict import explain_case

    ask = load_pipeline(model)
    ask.processor.find_task(task, question)
    with open_dataset(data, html.parent if html else Path(), overrides) as dataset:
        console.print(adapt(ask, dataset).summary())
        case = explain_case(ask, dataset, subject, task, question, at)
    print_case(console, **case)
    if html:
        write_case_page(html, **case)


def evaluate(
    model: Model,
    data: Source,
    out: OutFolder,
    direct_only: Annotated[bool, Option("--direct-only", help="For a checkpoint from before SFT.")] = False,
    evidence_cases: Annotated[int, Option(min=0, help="Cases a task for the evidence analyses.")] = 500,
    chain_cases: Annotated[int, Option(min=1, help="Cases a task that are also answered with a chain.")] = 5000,
    chains: Annotated[int, Option(min=1, help="Free chains a case, as in the paper, which has 5.")] = 1,
    overrides: DataOverrides = None,
) -> None:
    """Write metrics and a report for the held-out split, also of another hospital's data."""
    from ..evaluation.external_validation import RESULTS_MARKER, evaluate_model
    from ..evaluation.reports.terminal import print_results
    from ..inference.adaptation import adapt
    from ..inference.loading import load_pipeline

    options = {"chain_cases": 0 if direct_only else chain_cases, "evidence_cases": evidence_cases, "chains": chains}
    with replacing(out, RESULTS_MARKER) as draft, open_dataset(data, draft, overrides) as dataset:
        ask = load_pipeline(model)
        console.print((coverage := adapt(ask, dataset)).summary())
        evaluate_model(ask, dataset, coverage, draft, **options)
    print_results(console, out)


def calibrate(model: Model, data: Source, out: OutFolder, overrides: DataOverrides = None) -> None:
    """Write a copy of the model that is calibrated on another hospital's tuning split."""
    from ..evaluation.external_validation import MODEL_MARKER, calibrate_copy
    from ..inference.adaptation import adapt
    from ..inference.loading import load_pipeline

    with replacing(out, MODEL_MARKER) as draft, open_dataset(data, draft, overrides) as dataset:
        ask = load_pipeline(model)
        console.print(adapt(ask, dataset).summary())
        calibrate_copy(ask, dataset, draft)
    for name, task in ask.processor.tasks.items():
        console.print(f"{name}: {'calibrated' if task.is_calibrated else 'not calibrated, for too few tuning cases'}")


@contextmanager
def open_dataset(data: Path, beside: Path, overrides: list[str] | None) -> Iterator["PreparedDataset"]:
    """A prepared dataset as it is. A raw source is prepared beside the output, and removed afterwards."""
    from ..data import PreparedDataset, is_prepared, prepare
    from ..distributed import on_main
    from ..training.recipe import load_data_settings

    if is_prepared(data) and not overrides:
        yield PreparedDataset(data)
        return
    with ExitStack() as stack:

        @on_main
        def prepared() -> PreparedDataset:
            scratch = stack.enter_context(scratch_folder(beside))
            return prepare(data, scratch / "data", load_data_settings(overrides or []))

        yield prepared()
