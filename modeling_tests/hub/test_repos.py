"""`gloc publish --hub`, with the real client against the stand-in."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import ModelCard

from modeling_tests.checkpoints import VISITS, edit_json, gloc_ehr, hbert, saved
from modeling_tests.command import gloc
from modeling_tests.hub.stand_in import Repo
from transformers_gloc.inference.loading import load_pipeline

UPLOADS = {"validate", "preupload", "batch", "store", "commit"}
RECORD = [{"time": "2024-03-01 08:10", "code": "LOINC/2524-7", "numeric_value": 6.1, "unit": "mmol/L"}]
WITHOUT_THE_PACKAGE = """
import json, os, sys

def only_the_stand_in(event, arguments):
    if event == "socket.getaddrinfo":
        assert f"http://{arguments[0]}:{arguments[1]}" == os.environ["HF_ENDPOINT"], arguments

sys.addaudithook(only_the_stand_in)
sys.modules["transformers_gloc"] = None
from transformers import AutoModelForSequenceClassification, AutoProcessor, pipeline

record, visits = json.loads(sys.argv[1])
ask = pipeline("ehr-question-answering", model="lab/gloc", trust_remote_code=True)
processor = AutoProcessor.from_pretrained("lab/hbert", trust_remote_code=True)
classifier = AutoModelForSequenceClassification.from_pretrained("lab/hbert", trust_remote_code=True)
refusals = []
for part in (processor, classifier):
    try:
        part.push_to_hub("lab/leak")
    except PermissionError as error:
        refusals.append(str(error))
print(json.dumps([ask(record=record, task="mortality"), classifier(**processor(visits)).logits[0].tolist(), refusals]))
"""


@pytest.fixture
def checkpoint(tmp_path):
    return saved(tmp_path / "model", hbert())


def test_a_published_model_loads_by_name_where_the_package_is_not_installed(hub, tiny_run, tmp_path):
    model, processor = hbert("credentialed")
    assert "private and gated" in gloc("publish", tiny_run.out, "--hub", "lab/gloc")
    assert hub.requests[:4] == ["create", "info", "settings", "info"] and hub.requests.count("commit") == 1
    gloc("publish", saved(tmp_path / "hbert", (model, processor)), "--hub", "lab/hbert", "--terms-allow-hub")
    for repo in hub.repos.values():
        assert (repo.private, repo.gated) == (True, "manual")
        assert "research only" in ModelCard(repo.files["README.md"].decode()).data.extra_gated_prompt
    assert b"has stated" in hub.repos["lab/hbert"].files["README.md"]
    assert "description_backbone/model.safetensors" in hub.repos["lab/gloc"].files

    command = [sys.executable, "-c", WITHOUT_THE_PACKAGE, json.dumps([RECORD, VISITS])]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    answer, logits, refusals = json.loads(done.stdout.splitlines()[-1])
    expected = load_pipeline(tiny_run.out)(record=RECORD, task="mortality")
    assert answer == expected | {"probability": pytest.approx(expected["probability"], abs=1e-5)}
    assert logits == pytest.approx(model(**processor(VISITS)).logits[0].tolist(), abs=1e-5)
    assert ["gloc publish" in refusal for refusal in refusals] == [True, True] and "lab/leak" not in hub.repos


@pytest.mark.parametrize("fault", ["ignored", "dropped"])
def test_nothing_is_sent_unless_gating_is_confirmed(hub, checkpoint, fault):
    getattr(hub, fault).add("settings")
    assert "stopped" in gloc("publish", checkpoint, "--hub", "lab/model", fails=True)
    assert "settings" in hub.requests and not UPLOADS & set(hub.requests)


@pytest.mark.parametrize("gated", [False, "auto", "manual"])
def test_an_open_repo_is_refused_and_left_as_it_is(hub, checkpoint, gated):
    hub.repos["lab/model"] = Repo(private=False, gated=gated)
    assert "is an open repo" in gloc("publish", checkpoint, "--hub", "lab/model", fails=True)
    assert hub.repos["lab/model"] == Repo(private=False, gated=gated) and not UPLOADS & set(hub.requests)


def test_an_interrupted_upload_can_be_run_again(hub, checkpoint):
    hub.dropped.add("commit")
    assert "can be run again" in gloc("publish", checkpoint, "--hub", "model", fails=True)
    assert hub.blobs and not hub.repos["me/model"].files
    hub.dropped.clear()
    gloc("publish", checkpoint, "--hub", "model")
    assert hub.repos["me/model"].files["model.safetensors"] == (checkpoint / "model.safetensors").read_bytes()
    assert hub.requests.count("store") == 1


def test_a_new_release_removes_the_stale_files_of_the_last_and_names_the_rest(hub, checkpoint):
    stale = {"model.safetensors.index.json": b"{}", "description_backbone/config.json": b"{}", "modeling_old.py": b""}
    repo = hub.repos["lab/model"] = Repo(private=True, files={**stale, "notes.md": b"ours"})
    removed, kept, _ = gloc("publish", checkpoint, "--hub", "lab/model").splitlines()[-3:]
    assert all(name in removed and name not in repo.files for name in stale)
    assert kept.endswith("notes.md") and repo.files["notes.md"] == b"ours"


@pytest.mark.parametrize("build", [gloc_ehr, hbert])
@pytest.mark.parametrize("terms", ["credentialed", "unknown"])
def test_other_terms_need_the_users_statement_and_are_never_public(hub, tmp_path, build, terms):
    arguments = ["publish", saved(tmp_path / "model", build(terms)), "--hub", "lab/model"]
    assert "--physionet" in gloc(*arguments, fails=True)
    assert "--terms-allow-hub" in gloc(*arguments, "--dry-run", fails=True)
    assert "can be made public" in gloc(*arguments, "--public", "--terms-allow-hub", fails=True)
    assert not hub.requests


def test_the_strictest_terms_in_any_file_hold(checkpoint):
    edit_json(checkpoint / "config.json", data_origins=[{"title": "MIMIC", "terms": "credentialed"}])
    assert "terms are credentialed" in gloc("publish", checkpoint, "--hub", "lab/model", "--public", fails=True)


def test_an_open_model_can_be_public_but_a_private_repos_history_is_never_opened(hub, checkpoint):
    for _ in range(2):
        gloc("publish", checkpoint, "--hub", "lab/open", "--public")
    assert (hub.repos["lab/open"].private, hub.repos["lab/open"].gated) == (False, False)
    assert b"extra_gated" not in hub.repos["lab/open"].files["README.md"]
    hub.repos["lab/closed"] = Repo(private=True)
    assert "history" in gloc("publish", checkpoint, "--hub", "lab/closed", "--public", fails=True)
    assert hub.repos["lab/closed"] == Repo(private=True)


def test_a_dry_run_lists_what_is_then_sent_and_asks_no_server(hub, checkpoint):
    listing = gloc("publish", checkpoint, "--hub", "lab/model", "--dry-run").splitlines()[2:-1]
    assert not hub.requests
    gloc("publish", checkpoint, "--hub", "lab/model")
    assert {line.split()[-1] for line in listing} == set(hub.repos["lab/model"].files)


def test_bad_arguments_get_a_message(hub, checkpoint, tmp_path):
    assert "Give one of" in gloc("publish", checkpoint, fails=True)
    assert "go with --hub" in gloc("publish", checkpoint, "--physionet", tmp_path / "out", "--public", fails=True)
    assert "USER/NAME" in gloc("publish", checkpoint, "--hub", "https://host/lab/model", fails=True)
    assert "holds no model" in gloc("publish", tmp_path / "absent", "--hub", "lab/model", fails=True)
    assert not hub.requests
