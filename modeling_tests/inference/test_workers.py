import multiprocessing
import os
import signal
import sys

import pytest
import torch

from transformers_gloc.inference.workers import MIN_CASES, count_workers, map_in_workers
from transformers_gloc.process_state import isolated

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Workers are forked on Linux alone.")


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def processes_used():
    workers = count_workers(torch.device("cpu"), MIN_CASES)
    return len(set(map_in_workers(lambda _: os.getpid(), range(4).__iter__, workers)))


def test_a_library_call_that_starts_workers_leaves_the_signal_handlers(monkeypatch):
    monkeypatch.setattr("torch.utils.data._utils.signal_handling._SIGCHLD_handler_set", False)
    before = signal.getsignal(signal.SIGCHLD)
    with isolated():
        assert processes_used() == 2
    assert signal.getsignal(signal.SIGCHLD) == before


def test_a_worker_of_the_users_own_pool_works_alone():
    context = multiprocessing.get_context("fork")
    worker = context.Process(target=lambda: sys.exit(10 + processes_used()), daemon=True)
    worker.start()
    worker.join()
    assert worker.exitcode == 11
