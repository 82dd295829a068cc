"""Self-contained HTML pages. Every value is escaped, and a page may neither run a script nor load anything."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from ....errors import InputError
from ....folders import write_text

_ENVIRONMENT = Environment(
    loader=PackageLoader(__name__, "."),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)


def write_page(path: Path | str, template: str, **values: Any) -> None:
    try:
        write_text(Path(path), render(template, **values))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
