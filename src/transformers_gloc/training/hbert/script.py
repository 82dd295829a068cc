"""What H-BERT's scripts in `training_scripts/` share."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from ...errors import InputError
from .settings import PhenotypeSettings, load_settings


def run_script(
    run: Callable[[Path, Path, PhenotypeSettings], None], description: str | None, argv: list[str] | None = None
) -> None:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--source", required=True, type=Path, help="the records, raw or prepared")
    parser.add_argument("--output_dir", "--out", required=True, type=Path, help="the run's folder")
    parser.add_argument("--config", type=Path, help="a YAML file of settings")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help="one setting")
    arguments = parser.parse_args(argv)
    try:
        run(arguments.source, arguments.output_dir, load_settings(arguments.config, arguments.set))
    except InputError as error:
        sys.exit(f"Error: {error}")
