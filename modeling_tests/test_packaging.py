import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_a_built_wheel_holds_every_file_of_the_package_and_runs(tmp_path):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, project)
    expected = {file.relative_to(project / "src").as_posix() for file in project.glob("src/**/*") if file.is_file()}
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=project, check=True, capture_output=True)
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(tmp_path / "installed")
    where = "import transformers_gloc.cli as cli; print(cli.__file__); cli.main()"
    shown = subprocess.check_output([sys.executable, "-c", where, "--help"], cwd=tmp_path / "installed", text=True)
    assert str(tmp_path / "installed") in shown and "predict" in shown
