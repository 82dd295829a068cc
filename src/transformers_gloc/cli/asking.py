"""The commands that put a dataset to a finished model."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ..errors import InputError
from ..folders import replacing, scratch_folder
from ..process_state import tune_memory
from .options import At, DataOverrides, Matches, Model, OutFolder, Question, Source, TaskName, console

if TYPE_CHECKING:
    import pyarrow as pa

    from ..data import PreparedDataset
    from ..models import EhrQuestionAnsweringPipeline

OutFile = Annotated[Path, Option(help="A .parquet, .csv or .jsonl file.")]
Every = Annotated[str | None, Option(metavar="SPAN", help="Ask through each stay at this interval, such as 1h.")]
Event = Annotated[str | None, Option(help="An event to forecast: a code, a name, death, discharge or admission.")]
Below = Annotated[str | None, Option(metavar="LIMIT", help="For a test: the limit that it may fall below.")]
Above = Annotated[str | None, Option(metavar="LIMIT", help="For a test: the limit that it may rise above.")]
Within = Annotated[list[str] | None, Option(metavar="SPAN", help="The forecast's horizon, such as 12h. Repeatable.")]
CaseFile = Annotated[Path | None, Option(metavar="FILE", help="Ask at each subject_id and prediction_time of a table.")]


def predict(
    model: Model,
    data: Source,
    out: OutFile,
    task: TaskName = None,
    question: Question = None,
    event: Event = None,
    below: Below = None,
    above: Above = None,
    within: Within = None,
    at: At = None,
    every: Every = None,
    cases: CaseFile = None,
    explain: Annotated[bool, Option("--explain", help="Answer with evidence and reasoning.")] = False,
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Answer for every stay that has reached the task's prediction time, or at the times that you give."""
    from ..inference.adaptation import adapt
    from ..inference.predict import check_answer_file, points_to_ask, write_answers

    check_answer_file(out)
    interval, ask = _interval(at, every, cases), load_model(model)
    questions = _questions(ask, within, task=task, question=question, event=event, below=below, above=above)
    with open_dataset(ask, data, out.parent, overrides) as dataset:
        console.print(adapt(ask, dataset, matches).summary())
        points = _listed_points(dataset, interval, cases, out.parent, overrides)
        if points is None:
            points = points_to_ask(ask, dataset, questions[0], at and dataset.on_clock(at))
        unanswered = write_answers(ask, dataset, points, out, questions, explain)
    console.print(f"Wrote {len(points) * len(questions):,} cases to {out}", markup=False)
    if unanswered:
        console.print(f"{unanswered:,} of them have no answer: no known event by then, or no stay left to forecast.")


def explain(
    model: Model,
    data: Source,
    subject: Annotated[str, Option(help="The patient's id, as the source writes it.")],
    task: TaskName = None,
    question: Question = None,
    event: Event = None,
    below: Below = None,
    above: Above = None,
    within: Within = None,
    at: At = None,
    html: Annotated[Path | None, Option(help="Also write the case as a page, with a risk curve and timeline.")] = None,
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Show one case with its evidence, and what removing each finding does to the probability."""
    from ..evaluation.reports.case_page import print_case, write_case_page
    from ..inference.adaptation import adapt
    from ..inference.explain import CaseExplainer

    if html and len(within or ()) > 1:
        raise InputError("A page shows one question. With --html, give --within once.")
    ask = load_model(model)
    questions = _questions(ask, within, task=task, question=question, event=event, below=below, above=above)
    with open_dataset(ask, data, html.parent if html else Path(), overrides) as dataset:
        console.print(adapt(ask, dataset, matches).summary())
        explainer, subject_id = CaseExplainer(ask, dataset), dataset.subject_id(subject)
        cases = [explainer.explain(subject_id, asked, at and dataset.on_clock(at)) for asked in questions]
    for case in cases:
        console.print()
        print_case(console, **case)
    if html:
        write_case_page(html, **cases[0])


def embed(
    model: Model,
    data: Source,
    out: OutFile,
    task: Annotated[str | None, Option(help="Only the cases of this task. By default, those of every task.")] = None,
    at: At = None,
    every: Every = None,
    cases: CaseFile = None,
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Write a vector for each case: a patient's record up to a prediction time."""
    from ..inference.adaptation import adapt
    from ..inference.embed import check_embedding_file, points_of_all_tasks, write_embeddings
    from ..inference.predict import points_to_ask

    check_embedding_file(out)
    interval, ask = _interval(at, every, cases), load_model(model)
    with open_dataset(ask, data, out.parent, overrides) as dataset:
        console.print(adapt(ask, dataset, matches).summary())
        points, at = _listed_points(dataset, interval, cases, out.parent, overrides), at and dataset.on_clock(at)
        if points is None:
            points = points_to_ask(ask, dataset, {"task": task}, at) if task else points_of_all_tasks(ask, dataset, at)
        empty = write_embeddings(ask, dataset, points, out)
    console.print(f"Wrote {len(points):,} cases to {out}", markup=False)
    if empty:
        console.print(f"{empty:,} of them have no event that the model knows, and so no vector.")


def evaluate(
    model: Model,
    data: Source,
    out: OutFolder,
    direct_only: Annotated[bool, Option("--direct-only", help="For a checkpoint from before SFT.")] = False,
    evidence_cases: Annotated[int, Option(min=0, help="Cases a task for the evidence analyses.")] = 500,
    chain_cases: Annotated[int, Option(min=1, help="Cases a task that are also answered with a chain.")] = 5000,
    chains: Annotated[int, Option(min=1, help="Free chains a case, as in the paper, which has 5.")] = 1,
    held_out: Annotated[bool, Option("--held-out", help="Only that split, if the model saw some of DATA.")] = False,
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Write metrics and a report: on every patient who neither trained nor calibrated the model."""
    from ..evaluation.external_validation import RESULTS_MARKER, evaluate_model
    from ..evaluation.reports.terminal import print_results
    from ..inference.adaptation import adapt

    options = {"chain_cases": 0 if direct_only else chain_cases, "evidence_cases": evidence_cases, "chains": chains}
    with (
        replacing(out, RESULTS_MARKER) as draft,
        open_dataset(ask := load_model(model), data, draft, overrides) as dataset,
    ):
        console.print((coverage := adapt(ask, dataset, matches)).summary())
        evaluate_model(ask, dataset, coverage, draft, held_out, model, **options)
    print_results(console, out)


def calibrate(
    model: Model, data: Source, out: OutFolder, matches: Matches = None, overrides: DataOverrides = None
) -> None:
    """Write a copy of the model that is calibrated on another hospital's tuning split."""
    from ..evaluation.external_validation import MODEL_MARKER, calibrate_copy
    from ..inference.adaptation import adapt

    with (
        replacing(out, MODEL_MARKER) as draft,
        open_dataset(ask := load_model(model), data, draft, overrides) as dataset,
    ):
        console.print(adapt(ask, dataset, matches).summary())
        calibrate_copy(ask, dataset, draft)
    for name, task in ask.processor.tasks.items():
        console.print(f"{name}: {'calibrated' if task.is_calibrated else 'not calibrated, for too few tuning cases'}")


def match(
    model: Model,
    data: Source,
    out: Annotated[Path, Option(help="A new .csv file.")],
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Write how the model reads another hospital's codes, for you to correct and pass back with --matches."""
    from ..inference.adaptation import find_matches, source_codes
    from ..inference.match_files import check_match_file, write_matches

    check_match_file(out)
    with open_dataset(ask := load_model(model), data, out.parent, overrides) as dataset:
        found = find_matches(ask, dataset, codes := source_codes(dataset), matches)
    write_matches(out, found, ((code.code, code.name, code.events) for code in codes), ask.processor.vocabulary)
    counts = ", ".join(f"{count:,} {status}" for status, count in Counter(m.status for m in found).most_common())
    console.print(f"Wrote {len(found):,} codes to {out}{f': {counts}' * bool(found)}.", markup=False)
    console.print("Correct the columns `use` and `match`, and give the file to other commands as --matches.")


def threshold(
    model: Annotated[Path, Argument(help="A run's folder, or a checkpoint's. It is changed in place.")],
    task: Annotated[str, Option(help="A task that the model was trained on.")],
    to: Annotated[str, Option(metavar="PROBABILITY", help="Such as 0.2 or 20%.")],
) -> None:
    """Set the probability from which a task is answered Yes. The report's table of thresholds helps to choose it."""
    from ..inference.thresholds import set_threshold

    try:
        probability = float(to.removesuffix("%")) / (100 if to.endswith("%") else 1)
    except ValueError:
        raise InputError(f"{to!r} is no probability. Write it as 0.2 or 20%.") from None
    before = set_threshold(model, task, probability)
    console.print(f"The threshold of {task} is now {probability:g}. It was {before:.4g}.", markup=False)


def load_model(model: str) -> "EhrQuestionAnsweringPipeline":
    from ..inference.loading import load_pipeline

    tune_memory()
    return load_pipeline(model)


@contextmanager
def open_dataset(
    ask: "EhrQuestionAnsweringPipeline", data: Any, beside: Path, overrides: list[str] | None
) -> Iterator["PreparedDataset"]:
    """A prepared dataset as it is. A raw source is prepared in the folder `beside`, and removed afterwards.

    Its units are left as they are: the model converts them to its own, and evidence shows the source's numbers.
    """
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
            return prepare(
                data,
                scratch / "data",
                load_data_settings(overrides or []),
                trained_reading=ask.model.config.source_reading,
                convert_units=is_prepared(data),
            )

        yield prepared()


def _given(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _questions(ask: "EhrQuestionAnsweringPipeline", within: list[str] | None, **keywords: Any) -> list[dict[str, Any]]:
    """The pipeline's keywords for each horizon. A wrong question is refused here, before any data is read."""
    from ..inference.batching import find_question

    horizons = [horizon.strip() for given in within or () for horizon in given.split(",")]
    questions = [_given(**keywords, within=horizon) for horizon in horizons] or [_given(**keywords)]
    for question in questions:
        find_question(ask, question)
    return questions


def _interval(at: datetime | None, every: str | None, cases: Path | None) -> timedelta | None:
    """The interval of `--every`, which excludes the other ways to give times."""
    from ..models import RecordError
    from ..models.question_parsing import parse_horizon

    if len(_given(at=at, every=every, cases=cases)) > 1:
        raise InputError("Give at most one of --at, --every and --cases.")
    if every is None:
        return None
    with suppress(RecordError, OverflowError):
        if (interval := timedelta(hours=parse_horizon(every))) >= timedelta(minutes=1):
            return interval
    raise InputError(f"--every needs a minute or more, with its unit, such as 30min, 1h or 1d, and not {every!r}.")


def _listed_points(
    dataset: "PreparedDataset", every: timedelta | None, cases: Path | None, beside: Path, overrides: list[str] | None
) -> "pa.Table | None":
    """The cases of `--every` or `--cases`, or None without either."""
    from ..data.case_lists import cases_through_stays, read_cases
    from ..training.recipe import load_data_settings

    if cases is None:
        return cases_through_stays(dataset, every) if every else None
    with scratch_folder(beside) as scratch:
        return read_cases(cases, dataset, load_data_settings(overrides or []), scratch)
