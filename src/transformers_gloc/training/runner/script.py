"""What the scripts in `training_scripts/` share: one stage of a run, set by `--config` and by flags."""

import argparse
import json
from pathlib import Path

from ...distributed import on_main
from ...folders import write_text
from ...process_state import as_command, tune_memory
from ..hbert.plan import run_phenotyping
from ..hbert.settings import load_settings
from ..recipe import load_recipe
from ..settings import Recipe
from .run import run_recipe

#: H-BERT's scripts, each with the stage that it ends with.
HBERT_SCRIPTS = {"hbert_pretraining": "pretrained", "hbert_phenotyping": "results"}


@as_command()
def run_stage(stage: str, description: str | None, argv: list[str] | None = None) -> None:
    """Run `stage` from the command line. Each setting of its section is a flag, and an unknown flag is an error.

    Earlier stages are run first where they are missing or stale, with the flags that their scripts were last given.
    """
    is_hbert = stage in HBERT_SCRIPTS
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--config", required=not is_hbert, help="a YAML file of settings, or a shipped recipe")
    parser.add_argument("--output_dir", "--out", required=True, type=Path, help="the run's folder")
    parser.add_argument("--source", help="the records, unless the run has its data already")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="any other setting")
    names = [] if is_hbert else list(getattr(Recipe(), stage).model_dump())
    for name in names:
        parser.add_argument(f"--{name}", help=f"sets {stage}.{name}")
    arguments = parser.parse_args(argv)
    tune_memory()

    memory = arguments.output_dir / "stages" / "script_flags.json"
    flags = json.loads(memory.read_text()) if memory.exists() else {}
    flags.pop(stage, None)
    own = [f"{stage}.{name}={value}" for name in names if (value := getattr(arguments, name)) is not None]
    flags[stage] = arguments.set + own
    overrides = [override for given in flags.values() for override in given]
    if is_hbert:
        settings = load_settings(arguments.config, overrides)
        run_phenotyping(arguments.source, arguments.output_dir, settings, HBERT_SCRIPTS[stage])
    else:
        run_recipe(arguments.source, arguments.output_dir, load_recipe(arguments.config, overrides), stage)
    on_main(write_text)(memory, json.dumps(flags))
