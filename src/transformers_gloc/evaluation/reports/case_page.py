"""One case with its evidence, in the terminal or as a self-contained page."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .case_view import view_case
from .formatting import percent
from .templates import write_page
from .timeline import lay_out

NOT_CALIBRATED = "This probability is not calibrated for this question and time. Do not read it as a risk."


def write_case_page(
    path: Path | str,
    *,
    subject: str,
    question: str,
    prediction_time: datetime,
    result: dict,
    record: pa.Table,
    descriptions: Mapping[str, str],
) -> None:
    """Write the pipeline's `result` for `record` as HTML. Neither a death nor a later event is shown."""
    case = view_case(prediction_time, result, record, descriptions)
    write_page(
        path,
        "case.html.jinja",
        subject=subject,
        question=question,
        result=result,
        case=case,
        timeline=lay_out(case.events, prediction_time),
        percent=percent,
        not_calibrated=NOT_CALIBRATED,
    )


def print_case(
    console: Console,
    *,
    subject: str,
    question: str,
    prediction_time: datetime,
    result: dict,
    record: pa.Table,
    descriptions: Mapping[str, str],
) -> None:
    """Print the answer, and each finding with a summary of its events."""
    case = view_case(prediction_time, result, record, descriptions)
    console.print(_text(f"Patient {subject}, record up to {case.cut}", "dim"))
    console.print(_text(question, "bold"))
    figures = f"  probability {percent(result['probability'])}, Yes from {percent(result['threshold'])}"
    console.print(_text(result["answer"], "bold cyan") + Text(figures, "not bold default"))
    if not result["calibrated"]:
        console.print(_text(NOT_CALIBRATED, "yellow"))

    if case.findings:
        table = Table(box=None, pad_edge=False)
        table.add_column("", justify="right")
        table.add_column("Evidence", overflow="fold")
        if case.effect_note:
            table.add_column("Without it", justify="right", no_wrap=True)
        for finding in case.findings:
            summary = _text(finding.summary, "dim" if finding.events else "yellow")
            summary.truncate(160, overflow="ellipsis")
            cells = [Text(str(finding.number)), Text("\n").join([_text(finding.text), summary]), _text(finding.effect)]
            table.add_row(*cells[: len(table.columns)])
        console.print("", table)
    if case.effect_note:
        console.print(_text(case.effect_note, "dim"))
    if result.get("reasoning"):
        console.print()
        console.print(_text(result["reasoning"]))


def _text(text: str, style: str = "") -> Text:
    """Text that neither Rich reads as markup nor a terminal as control codes."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)
