"""The `gloc` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer import Argument, Option

from .errors import InputError
from .folders import replacing

if TYPE_CHECKING:
    from .data import PreparedDataset

app = typer.Typer(
    help="Calibrated clinical predictions, with evidence cited from the record. For research only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so patient data.
)
console = Console(highlight=False)


def _time(text: str) -> datetime:
    moment = datetime.fromisoformat(text)
    return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment


Source = Annotated[Path, Argument(help="A folder or file of records, or a prepared dataset.")]
Model = Annotated[str, Argument(help="A run's folder, its model/ folder, or a Hub repo.")]
OutFolder = Annotated[Path, Option(help="A new folder, or one that this command wrote.")]
TaskName = Annotated[str | None, Option(help="A task that the model was trained on.")]
Question = Annotated[str | None, Option(help="A question, in place of --task.")]
At = Annotated[datetime | None, Option(parser=_time, metavar="TIME", help="Ask at this time: 2024-03-02T08:00.")]
Format = Annotated[str | None, Option("--format", help="The source's format, if it is not recognised.")]
Labels = Annotated[list[str] | None, Option(metavar="NAME=FILE", help="A task of your own, from a label file.")]
Questions = Annotated[list[str] | None, Option("--question", metavar="NAME=TEXT", help="The question of a task.")]
DataOverrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting for reading data.")]


@app.command()
def demo(out: OutFolder = Path("gloc-demo")) -> None:
    """Simulate a hospital, train on it for a few minutes, and show one cited answer."""
    from .evaluation.answers import explain_case
    from .evaluation.asking import load_pipeline
    from .evaluation.case_page import print_case
    from .evaluation.results import print_results
    from .training.demo import TASK, pick_case, run_demo

    dataset = run_demo(out).dataset
    print_results(console, out)
    case = pick_case(out)
    console.print()
    shown = explain_case(load_pipeline(out), dataset, str(case["subject_id"]), TASK, None, case["prediction_time"])
    print_case(console, **shown)


@app.command()
def simulate(
    out: OutFolder,
    patients: Annotated[int, Option(min=1)] = 2500,
    seed: Annotated[int, Option(min=0)] = 0,
    gzip: Annotated[bool, Option("--gzip", help="Compress the tables.")] = False,
) -> None:
    """Write a synthetic hospital as OMOP 5.4, with its true risks and causes."""
    from .data.simulator import simulate

    simulate(out, patients, seed, compress=gzip)
    console.print(f"Wrote {patients:,} patients to {out}", markup=False)


@app.command()
def prepare(
    source: Source,
    out: OutFolder,
    source_format: Format = None,
    labels: Labels = None,
    questions: Questions = None,
    overrides: DataOverrides = None,
) -> None:
    """Turn hospital records into a MEDS dataset, with labels, splits and an audit."""
    from .data import prepare, print_audit
    from .training.recipe import load_data_settings

    print_audit(
        prepare(source, out, load_data_settings(overrides or [], _data_flags(source_format, labels, questions)))
    )


@app.command()
def run(
    source: Source,
    out: OutFolder,
    recipe: Annotated[str | None, Option(help="A name or a YAML file. By default qwen3 on a GPU, else cpu.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as grpo.beta=0.1.")] = None,
    source_format: Format = None,
    labels: Labels = None,
    questions: Questions = None,
    until: Annotated[str, Option(metavar="STAGE", help="Stop after this stage.")] = "evaluation",
) -> None:
    """Run every stage, then evaluate. Run again, it resumes, and redoes only what a changed setting affects."""
    from .training.recipe import default_recipe, load_recipe

    flags = {"data": _data_flags(source_format, labels, questions)}
    settings = load_recipe(recipe or default_recipe(), overrides or [], flags)

    from .evaluation.results import print_results
    from .training.runner import run_recipe

    run_recipe(source, out, settings, until)
    if until == "evaluation":
        print_results(console, out)


@app.command()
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
    from .evaluation.answers import check_answer_file, points_to_ask, write_answers
    from .evaluation.asking import load_pipeline
    from .evaluation.transfer import adapt

    check_answer_file(out)
    ask = load_pipeline(model)
    ask.processor.find_task(task, question)
    with _dataset(data, out.parent, overrides) as dataset:
        console.print(adapt(ask, dataset).summary())
        points = points_to_ask(ask, dataset, task, question, at)
        unanswered = write_answers(ask, dataset, points, out, explain, task=task, question=question)
    console.print(f"Wrote {len(points):,} cases to {out}", markup=False)
    if unanswered:
        console.print(f"{unanswered:,} of them have no event that the model knows, and so no answer.")


@app.command()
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
    from .evaluation.answers import explain_case
    from .evaluation.asking import load_pipeline
    from .evaluation.case_page import print_case, write_case_page
    from .evaluation.transfer import adapt

    ask = load_pipeline(model)
    ask.processor.find_task(task, question)
    with _dataset(data, html.parent if html else Path(), overrides) as dataset:
        console.print(adapt(ask, dataset).summary())
        case = explain_case(ask, dataset, subject, task, question, at)
    print_case(console, **case)
    if html:
        write_case_page(html, **case)


@app.command()
def evaluate(
    model: Model,
    data: Source,
    out: OutFolder,
    direct_only: Annotated[bool, Option("--direct-only", help="For a checkpoint from before SFT.")] = False,
    evidence_cases: Annotated[int, Option(min=0, help="Cases a task for the evidence analyses.")] = 500,
    chains: Annotated[int, Option(min=1, help="Free chains a case, as in the paper, which has 5.")] = 1,
    overrides: DataOverrides = None,
) -> None:
    """Write metrics and a report for the held-out split, also of another hospital's data."""
    from .evaluation.asking import load_pipeline
    from .evaluation.elsewhere import RESULTS_MARKER, evaluate_model
    from .evaluation.results import print_results
    from .evaluation.transfer import adapt

    with replacing(out, RESULTS_MARKER) as draft, _dataset(data, draft, overrides) as dataset:
        ask = load_pipeline(model)
        console.print((coverage := adapt(ask, dataset)).summary())
        evaluate_model(ask, dataset, coverage, draft, direct_only, evidence_cases, chains)
    print_results(console, out)


@app.command()
def calibrate(model: Model, data: Source, out: OutFolder, overrides: DataOverrides = None) -> None:
    """Write a copy of the model that is calibrated on another hospital's tuning split."""
    from .evaluation.asking import load_pipeline
    from .evaluation.elsewhere import MODEL_MARKER, calibrate_copy
    from .evaluation.transfer import adapt

    with replacing(out, MODEL_MARKER) as draft, _dataset(data, draft, overrides) as dataset:
        ask = load_pipeline(model)
        console.print(adapt(ask, dataset).summary())
        calibrate_copy(ask, dataset, draft)
    for name, task in ask.processor.tasks.items():
        console.print(f"{name}: {'calibrated' if task.is_calibrated else 'not calibrated, for too few tuning cases'}")


@app.command()
def phenotype(
    source: Source,
    out: OutFolder,
    cohort: Annotated[list[str] | None, Option(metavar="NAME=CODE,CODE", help="A class of your own.")] = None,
    compare: Annotated[bool, Option("--compare", help="Train all four models of the paper.")] = False,
    ccsr: Annotated[Path | None, Option(help="AHRQ's full CCSR mapping, as CSV.")] = None,
    hierarchy: Annotated[list[Path] | None, Option(help="Further parents and titles of codes.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of settings.")] = None,
    overrides: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="As codes.max_depth=3.")] = None,
) -> None:
    """Train H-BERT on code hierarchies, and write its scores, patient embeddings and a plot of cohorts."""
    from .training.phenotyping.settings import load_settings

    settings = load_settings(config, overrides or [], cohort or [], ccsr, hierarchy or [], compare)

    from .evaluation.phenotype_report import print_phenotype_results
    from .training.phenotyping.runner import run_phenotyping

    run_phenotyping(source, out, settings)
    print_phenotype_results(console, out)


@app.command()
def summarize(
    runs: Annotated[list[Path], Argument(help="Finished runs on the same held-out cases.")],
    out: Annotated[Path | None, Option(help="Also write every figure to this .json file.")] = None,
) -> None:
    """Give the mean and SD of the results of several runs, such as one recipe with several seeds."""
    from .evaluation.seeds import print_summary, summarize_runs, write_summary

    rows = summarize_runs(runs)
    if out:
        write_summary(out, rows)
    print_summary(console, rows)


def _data_flags(source_format: str | None, labels: list[str] | None, questions: list[str] | None) -> dict[str, Any]:
    flags: dict[str, Any] = {"format": source_format} if source_format else {}
    for key, pairs in (("labels", labels), ("questions", questions)):
        for pair in pairs or []:
            name, equals, value = pair.partition("=")
            if not equals:
                raise InputError(f"{pair!r} needs the name of its task in front, as in sepsis={pair}.")
            flags.setdefault(key, {})[name] = value
    return flags


@contextmanager
def _dataset(data: Path, beside: Path, overrides: list[str] | None) -> Iterator["PreparedDataset"]:
    """A prepared dataset as it is. A raw source is prepared beside the output, and removed afterwards."""
    from .data import PreparedDataset, is_prepared, prepare
    from .training.recipe import load_data_settings

    if is_prepared(data) and not overrides:
        yield PreparedDataset(data)
        return
    beside.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".gloc-", dir=beside) as scratch:
        yield prepare(data, Path(scratch) / "data", load_data_settings(overrides or []))


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app()
    except (ValueError, OSError) as error:
        # `RecordError` travels in checkpoints, so it cannot be an `InputError`, and importing it would load torch.
        if not isinstance(error, (InputError, OSError)) and type(error).__name__ != "RecordError":
            raise
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
