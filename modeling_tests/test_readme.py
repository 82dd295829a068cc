import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_example_runs_and_cites_its_record(tiny_run, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example.replace("runs/demo", str(tiny_run.out)), names)
    assert names["result"]["answer"] in capsys.readouterr().out
    assert {index for item in names["result"]["evidence"] for index in item["events"]} <= set(
        range(len(names["record"]))
    )
    assert len(names["result"]["evidence"]) >= 3


def test_every_relative_link_has_a_target():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("model_cards/*.md")]:
        for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name}: {link}"
