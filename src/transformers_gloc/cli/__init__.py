"""The `gloc` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import typer

from ..process_state import as_command
from .asking import calibrate, embed, evaluate, explain, match, predict, threshold
from .data import draft_mapping, prepare, simulate
from .publishing import publish
from .serving import serve
from .training import demo, phenotype, run, summarize

app = typer.Typer(
    help="Calibrated clinical predictions, with evidence cited from the record. For research only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # Its tracebacks can show local variables, and so patient data.
)
for command in (
    *(demo, simulate, prepare, run),
    *(predict, explain, embed, serve, evaluate, match, calibrate, threshold),
    *(phenotype, summarize, publish),
):
    app.command()(command)
app.command("map")(draft_mapping)


@as_command()
def main() -> None:
    app()
