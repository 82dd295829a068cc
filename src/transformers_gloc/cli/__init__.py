"""The `gloc` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import os
import sys

import typer

from ..errors import InputError
from .asking import calibrate, evaluate, explain, predict
from .publishing import publish
from .training import demo, phenotype, prepare, run, simulate, summarize

app = typer.Typer(
    help="Calibrated clinical predictions, with evidence cited from the record. For research only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so patient data.
)
for command in (demo, simulate, prepare, run, predict, explain, evaluate, calibrate, phenotype, summarize, publish):
    app.command()(command)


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
