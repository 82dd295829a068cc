"""What belongs to the whole process. A library call puts it back as it was; only a command changes it for good."""

import atexit
import ctypes
import gc
import os
import platform
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

from .distributed import is_launched
from .errors import InputError


@contextmanager
def isolated() -> Iterator[None]:
    """Quiet the libraries for a training run, and afterwards restore all that the run and its trainers have set.

    That is the environment, warning filters, log levels, progress bars, random generators, signal handlers and
    accelerate's state.
    """
    with ExitStack() as stack:
        stack.callback(_restore, os.environ, dict(os.environ))
        stack.enter_context(warnings.catch_warnings())
        stack.callback(random.setstate, random.getstate())
        if hasattr(signal, "SIGCHLD"):  # torch handles it for good once it has started a worker.
            stack.callback(_restore_handler, signal.SIGCHLD, signal.getsignal(signal.SIGCHLD))

        import datasets
        import numpy as np
        import torch
        from accelerate.state import AcceleratorState, GradientState, PartialState
        from transformers import logging

        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * (not is_launched()))))
        if not is_launched():  # The processes of a launch stay joined until they end.
            # accelerate keeps the first trainer's device and precision for all later ones, with no public way back.
            for state in (AcceleratorState, GradientState, PartialState):
                stack.callback(_restore, state._shared_state, dict(state._shared_state))
                state._shared_state.clear()

        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        if not datasets.are_progress_bars_disabled():
            stack.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # accelerate has no other way to set it.
        yield


def _restore(mapping: MutableMapping[str, Any], saved: dict[str, Any]) -> None:
    for key in mapping.keys() - saved.keys():
        del mapping[key]
    mapping.update(saved)


def _restore_handler(number: int, handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(number, handler)


@contextmanager
def as_command() -> Iterator[None]:
    """For `gloc` and the training scripts: bad input ends with a message, and SIGTERM with the usual cleaning up."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # torch and transformers make a million objects. Searching them for garbage would be a third of a command's start.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    # A signal that the caller has chosen to ignore, as `nohup` does, stays ignored.
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]

    def stop(received: int, _: Any) -> None:
        for number in numbers:  # A second signal must not interrupt the cleaning up.
            signal.signal(number, signal.SIG_IGN)
        sys.exit(128 + received)

    try:
        for number in numbers:
            signal.signal(number, stop)
        yield
    except (ValueError, OSError) as error:
        # `RecordError` travels in checkpoints, so it cannot be an `InputError`, and importing it would load torch.
        if not isinstance(error, (InputError, OSError)) and type(error).__name__ != "RecordError":
            raise
        sys.exit(f"Error: {error}")
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def tune_memory() -> None:
    """For a command that has imported its libraries, and is about to run a model for long.

    glibc hands each large tensor back to the kernel and faults it in again, a fifth of a small model's CPU time.
    """
    gc.freeze()  # Every `Trainer` collects garbage, which would search the libraries' objects each time.
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 28)
