"""What the commands share: their options, and the terminal."""

import os
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from ..errors import InputError

#: Of the processes that `torchrun` starts, only the first prints.
console = Console(highlight=False, quiet=os.environ.get("RANK", "0") != "0")


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text)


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


def data_flags(source_format: str | None, labels: list[str] | None, questions: list[str] | None) -> dict[str, Any]:
    flags: dict[str, Any] = {"format": source_format} if source_format else {}
    for key, pairs in (("labels", labels), ("questions", questions)):
        for pair in pairs or []:
            name, equals, value = pair.partition("=")
            if not equals:
                raise InputError(f"{pair!r} needs the name of its task in front, as in sepsis={pair}.")
            flags.setdefault(key, {})[name] = value
    return flags
