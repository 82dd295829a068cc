"""One case with its evidence, in the terminal or as a self-contained page."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .case_view import view_case
from .formatting import percent
from .risk_curve import lay_out_risks
from .templates import write_page
from .timeline import lay_out

BAR_WIDTH = 6
NOT_CALIBRATED = "This probability is not calibrated for this question and time. Do not read it as a risk."


def page_values(
    *,
    subject: str,
    question: str,
    prediction_time: datetime,
    result: dict,
    record: pa.Table,
    descriptions: Mapping[str, str],
    risks: Sequence[tuple[datetime, dict]] = (),
) -> dict[str, Any]:
    """What the case page's template shows. That holds neither a death nor an event after the prediction time.

    Args:
        subject: The patient's id, as the source writes it.
        question, prediction_time, result: What the pipeline was asked about `record`, and its answer.
        descriptions: The name of each code.
        risks: The pipeline's answers to the same question at other times, for the risk curve.
    """
    case = view_case(prediction_time, result, record, descriptions)
    return {
        "subject": subject,
        "question": question,
        "result": result,
        "case": case,
        "curve": lay_out_risks(risks, prediction_time),
        "timeline": lay_out(case.events, prediction_time),
        "percent": percent,
        "not_calibrated": NOT_CALIBRATED,
    }


def write_case_page(path: Path | str, **case: Any) -> None:
    """Write a case, given by the keywords of `page_values`, as one HTML file."""
    write_page(path, "case.html.jinja", **page_values(**case))


def print_case(
    console: Console,
    *,
    subject: str,
    question: str,
    prediction_time: datetime,
    result: dict,
    record: pa.Table,
    descriptions: Mapping[str, str],
    **_: Any,
) -> None:
    """Print the answer, and each finding with a summary of its events."""
    case = view_case(prediction_time, result, record, descriptions)
    console.print(_text(f"Patient {subject}, record up to {case.cut}", "dim"))
    console.print(_text(question, "bold"))
    figures = f"  probability {percent(result['probability'])}, threshold {percent(result['threshold'])}"
    console.print(_text(result["answer"], "bold cyan") + Text(figures, "not bold default"))
    if not result["calibrated"]:
        console.print(_text(NOT_CALIBRATED, "yellow"))

    if case.unread:
        console.print(_text(case.unread, "dim"))

    if case.findings:
        table = Table(box=None, pad_edge=False)
        table.add_column("", justify="right")
        table.add_column("Evidence", overflow="fold")
        table.add_column("lowers|raises", no_wrap=True)
        table.add_column("Without it", justify="right", no_wrap=True)
        for finding in case.findings:
            summary = _text(finding.summary, "dim" if finding.events else "yellow")
            summary.truncate(160, overflow="ellipsis")
            evidence = Text("\n").join([_text(finding.text), summary])
            table.add_row(str(finding.number), evidence, _bar(finding.bar), finding.without.replace(" (", "\n("))
        console.print("", table)
    if result.get("reasoning"):
        console.print()
        console.print(_text(result["reasoning"]))


def _bar(share: float) -> Text:
    """To the left of the axis for an effect that lowers the risk, and to its right for one that raises it."""
    blocks = "█" * math.ceil(BAR_WIDTH * abs(share))
    lowers, raises = (blocks, "") if share < 0 else ("", blocks)
    return Text.assemble((lowers.rjust(BAR_WIDTH), "blue"), ("|", "dim"), (raises, "red"))


def _text(text: str, style: str = "") -> Text:
    """Text that neither Rich reads as markup nor a terminal as control codes."""
    return Text("".join(character if character.isprintable() else " " for character in text), style)
