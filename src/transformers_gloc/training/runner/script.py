"""What the scripts in `training_scripts/` share: one stage of a run, set by `--config` and by flags."""

import argparse
import json
import sys
from pathlib import Path

from ...distributed import on_main
from ...errors import InputError
from ..recipe import load_recipe
from ..settings import Recipe
from .run import run_recipe


def run_stage(stage: str, description: str | None, argv: list[str] | None = None) -> None:
    """Each setting of the stage's section is a flag, and an unknown flag is an error.

    Earlier stages are run first where they are missing or stale, with the flags that their scripts were last given.
    """
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--config", required=True, help="a recipe: a YAML file or a shipped name")
    parser.add_argument("--output_dir", "--out", required=True, type=Path, help="the run's folder")
    parser.add_argument("--source", type=Path, help="the records, unless the run has its data already")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="any other setting")
    names = list(getattr(Recipe(), stage).model_dump())
    for name in names:
        parser.add_argument(f"--{name}", help=f"sets {stage}.{name}")
    arguments = parser.parse_args(argv)

    memory = arguments.output_dir / "stages" / "script_flags.json"
    flags = json.loads(memory.read_text()) if memory.exists() else {}
    flags.pop(stage, None)
    own = [f"{stage}.{name}={value}" for name in names if (value := getattr(arguments, name)) is not None]
    flags[stage] = arguments.set + own
    try:
        recipe = load_recipe(arguments.config, [override for given in flags.values() for override in given])
        run_recipe(arguments.source, arguments.output_dir, recipe, until=stage)
    except InputError as error:
        sys.exit(f"Error: {error}")
    on_main(memory.write_text)(json.dumps(flags))
