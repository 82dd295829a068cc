from configparser import ConfigParser
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_of_the_package_goes_into_the_wheel():
    setup, source = ConfigParser(), ROOT / "src"
    setup.read(ROOT / "setup.cfg")
    shipped = set()
    for package in (file.parent for file in source.rglob("__init__.py")):
        name, data = ".".join(package.relative_to(source).parts), setup["options.package_data"]
        for pattern in f"*.py, {data['*']}, {data.get(name, '')}".replace(",", " ").split():
            shipped |= set(package.glob(pattern))
    files = {file for file in (source / "transformers_gloc").rglob("*") if file.is_file() and file.suffix != ".pyc"}
    assert files == shipped
