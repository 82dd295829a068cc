import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from transformers_gloc.cli import app

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def test_the_example_gives_evidence_that_asking_again_confirms(tiny_run):
    (example,) = re.findall(r"```python\n(.*?)```", README, re.DOTALL)
    names = {}
    exec(example.replace("runs/demo", str(tiny_run.out)), names)
    ask, case, result, forecast = (names[name] for name in ("ask", "case", "result", "forecast"))
    assert result["question"] == "Will this patient die in hospital?" and result["unread"] == []
    assert forecast["question"].startswith("Will Serum sodium be below 135 mmol/L")
    assert any("sodium 139 mmol/L" in bullet["text"] for bullet in forecast["evidence"])
    for answer in (result, forecast):
        for bullet in answer["evidence"]:
            rest = [event for row, event in enumerate(case["record"]) if row not in bullet["events"]]
            again = ask(**case | {"record": rest}, question=answer["question"], explain=False)
            assert again["probability"] == pytest.approx(bullet["probability_without"], abs=1e-4)


def test_each_command_and_flag_that_the_manual_shows_exists():
    commands, pages = get_command(app).commands, [README, *(page.read_text() for page in ROOT.glob("docs/*.md"))]
    lines = [line for page in pages for line in re.findall(r"(?m)^gloc (.*)", page.replace("\\\n", " "))]
    assert len(lines) > 30
    for line in lines:
        name, *words = shlex.split(re.split(r" #| && ", line)[0])
        flags = {flag for parameter in commands[name].params for flag in parameter.opts}
        assert {word.strip("[]") for word in words if word.lstrip("[").startswith("--")} <= flags, line


def test_every_relative_link_has_a_target():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
