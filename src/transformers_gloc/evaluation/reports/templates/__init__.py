"""Self-contained HTML pages. Every value is escaped, and a page on disk may neither run a script nor load anything."""

from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from ....errors import InputError
from ....folders import write_text


@cache
def environment(*packages: str) -> Environment:
    """The templates here, and those in the folder `templates` of `packages`, which may extend them."""
    loader = ChoiceLoader([PackageLoader(__name__, "."), *map(PackageLoader, packages)])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)


def write_page(path: Path | str, template: str, **values: Any) -> None:
    try:
        write_text(Path(path), environment().get_template(template).render(values))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
