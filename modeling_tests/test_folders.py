import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from modeling_tests.command import gloc
from transformers_gloc.errors import InputError
from transformers_gloc.folders import move, reporting_full_disk, scratch_folder, write_text, writing

#: `gloc predict` on a raw source, which gets a signal once its copy of the records exists. No model is needed by then.
SIGNALLED = """
import os, sys
from pathlib import Path
from types import SimpleNamespace as Fake
from transformers_gloc import cli
from transformers_gloc.cli import asking

NO_MODEL = Fake(model=Fake(config=Fake(source_reading=None)))

def predict(source: Path, folder: Path, number: int):
    with asking.open_dataset(NO_MODEL, source, folder, None) as dataset:
        assert dataset.event_files
        os.kill(os.getpid(), number)

cli.app.command("signalled")(predict)
cli.main()
"""


@pytest.mark.parametrize(("number", "is_left"), [(signal.SIGTERM, False), (signal.SIGKILL, True)])
def test_no_copy_of_the_records_outlives_a_signal_and_the_next_command(tiny_hospital, tmp_path, number, is_left):
    command = [sys.executable, "-c", SIGNALLED, "signalled", tiny_hospital, tmp_path, str(int(number))]
    assert subprocess.run(command, timeout=120).returncode in (-number, 128 + number)
    assert bool(list(tmp_path.rglob("*.parquet"))) == is_left
    gloc("simulate", "--patients", 5, "--out", tmp_path / "next")
    assert [path.name for path in tmp_path.iterdir()] == ["next"]


def test_a_scratch_folder_is_private_and_safe_from_the_cleaning_of_others(tmp_path):
    with scratch_folder(tmp_path) as first:
        (first / "records").touch()
        write_text(tmp_path / "other", "text")
        assert (first / "records").exists() and first.parent.stat().st_mode & 0o77 == 0
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_an_interrupted_write_or_move_keeps_what_was_there(tmp_path):
    write_text(tmp_path / "model" / "weights", "old")
    with pytest.raises(KeyboardInterrupt), writing(tmp_path / "model" / "weights") as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    with pytest.raises(FileNotFoundError):
        move(tmp_path / "never-made", tmp_path / "model")
    assert [path.name for path in tmp_path.rglob("*")] == ["model", "weights"]
    assert (tmp_path / "model" / "weights").read_text() == "old"


def test_an_output_that_a_kill_caught_between_two_renames_is_put_back(tmp_path):
    write_text(tmp_path / ".model.preparing" / "work" / "replaced" / "weights", "old")
    write_text(tmp_path / "other", "text")
    assert (tmp_path / "model" / "weights").read_text() == "old"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
@pytest.mark.parametrize("write", [torch.save, lambda weights, file: file.write_bytes(save(weights))])
def test_a_full_disk_gets_a_message(tmp_path, write):
    (tmp_path / "weights").symlink_to("/dev/full")
    with pytest.raises(InputError, match="is full"), reporting_full_disk(tmp_path):
        write({"weight": torch.zeros(10_000)}, tmp_path / "weights")
    with pytest.raises(ZeroDivisionError), reporting_full_disk(tmp_path):
        _ = 1 / 0
