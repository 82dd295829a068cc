"""What the commands share: their options, and the terminal."""

import os
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from typer import Argument, Option

from ..errors import InputError

#: Of the processes that `torchrun` starts, only the first prints.
console = Console(highlight=False, quiet=os.environ.get("RANK", "0") != "0")


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text)


def path_or_url(text: str) -> Path | str:
    """A path, unless it is a URL, which `Path` would garble."""
    return text if "://" in text else Path(text)


Source = Annotated[Path, Argument(parser=path_or_url, help="A folder, a file, a database or a prepared dataset.")]
Model = Annotated[str, Argument(help="A run's folder, its model/ folder, or a Hub repo.")]
OutFolder = Annotated[Path, Option(help="A new folder, or one that this command wrote.")]
TaskName = Annotated[str | None, Option(help="A task that the model was trained on.")]
Question = Annotated[str | None, Option(help="A question, in place of --task.")]
At = Annotated[datetime | None, Option(parser=_time, metavar="TIME", help="Ask at this time: 2024-03-02T08:00.")]
Matches = Annotated[Path | None, Option(metavar="FILE", help="Your corrected copy of the file of `gloc match`.")]
DataOverrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting for reading data.")]


def _data_flag(flag: str, metavar: str, text: str, repeated: bool = False) -> Any:
    option = Option(flag, metavar=metavar, help=text, rich_help_panel="Reading the source")
    return Annotated[list[str] | None, option] if repeated else Annotated[str | None, option]


#: The flags for reading a source, by the field of `DataSettings` that each sets.
_DATA_FLAGS = {
    "format": _data_flag("--format", "NAME", "The source's format, if it is not recognised."),
    "mapping": _data_flag("--mapping", "FILE", "A YAML file that describes the tables. `gloc map` drafts one."),
    "id_column": _data_flag("--id-column", "COL", "Of a wide table: the column that names the patient."),
    "target": _data_flag("--target", "COL", "Its outcome. 'COL=VALUE' and 'COL>7' say what Yes is.", True),
    "duration": _data_flag("--duration", "COL:UNIT", "The time to that outcome or to censoring: followup:months."),
    "horizon": _data_flag(
        "--horizon", "N:UNIT", "Within which it counts as Yes. By default, one that most cases reach."
    ),
    "time_column": _data_flag("--time-column", "COL", "When each row was known: dates, or offsets as in COL:days."),
    "split_column": _data_flag("--split-column", "COL", "Each row's split, or 'COL=VALUE' for those held out."),
    "ignore": _data_flag("--ignore", "COL", "A column or a code that is no input.", True),
    "allow": _data_flag("--allow", "COL", "A column or a code that is an input, though it looks like a leak.", True),
    "splits": _data_flag("--splits", "FILE", "Your own splits: a table of subject_id and split."),
    "tasks": _data_flag("--task", "NAME", "Train and score only the tasks that are named so.", True),
    "labels": _data_flag("--labels", "NAME=FILE", "A task of your own, from a label file.", True),
    "questions": _data_flag("--question", "NAME=TEXT", "The question of a task.", True),
}


def with_data_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the flags for reading a source. It gets those that were given as one keyword, `data`."""

    @wraps(command)
    def with_flags(**arguments: Any) -> None:
        data = {key: value for key in _DATA_FLAGS if (value := arguments.pop(key))}
        for key in data.keys() & {"labels", "questions"}:
            data[key] = dict(map(named_value, data[key]))
        command(**arguments, data=data)

    own = [parameter for name, parameter in signature(command).parameters.items() if name != "data"]
    flags = [Parameter(key, Parameter.KEYWORD_ONLY, default=None, annotation=kind) for key, kind in _DATA_FLAGS.items()]
    with_flags.__signature__ = Signature(own + flags)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
    return with_flags


def named_value(pair: str, kind: str = "task") -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not equals:
        raise InputError(f"{pair!r} needs the name of its {kind} in front, as in NAME={pair}.")
    return name, value
