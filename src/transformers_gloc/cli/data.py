"""The commands that make and read records, and need no model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from .options import DataOverrides, OutFolder, Source, console, with_data_flags


def simulate(
    out: OutFolder,
    patients: Annotated[int, Option(min=1)] = 2500,
    seed: Annotated[int, Option(min=0)] = 0,
    gzip: Annotated[bool, Option("--gzip", help="Compress the tables.")] = False,
) -> None:
    """Write a synthetic hospital as OMOP 5.4, with its true risks and causes."""
    from ..data.simulator import simulate

    simulate(out, patients, seed, compress=gzip)
    console.print(f"Wrote {patients:,} patients to {out}", markup=False)


@with_data_flags
def prepare(source: Source, out: OutFolder, overrides: DataOverrides = None, *, data: dict[str, Any]) -> None:
    """Turn hospital records into a MEDS dataset, with labels, splits and an audit."""
    from ..data import prepare, print_audit
    from ..training.recipe import load_data_settings

    print_audit(prepare(source, out, load_data_settings(overrides or [], data)))


def draft_mapping(
    source: Annotated[str, Argument(help="A folder, zip or workbook of tables, or a database.")],
    out: Annotated[Path, Option(help="A new YAML file.")],
    overrides: DataOverrides = None,
) -> None:
    """Draft a mapping for a set of tables from their columns, to check and then pass to --mapping."""
    from ..data.drafting import draft_mapping
    from ..training.recipe import load_data_settings

    draft_mapping(source, out, load_data_settings(overrides or []))
    console.print(f"Wrote {out}. Check each table in it, and then pass it to --mapping.", markup=False)
