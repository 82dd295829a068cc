"""Starting one process for each GPU, among which every batch must be divisible."""

import math
import os
import sys
from collections.abc import Iterator, Sequence

import torch
from pydantic import BaseModel

from ..examples.sampling import examples_a_step, split_batch
from ..settings import Loop


def check_batches(settings: BaseModel, processes: int) -> None:
    """Refuse at the start what a later loop would refuse."""
    for name, loop in _loops(settings):
        split_batch(loop, processes, name)


def use_all_gpus(settings: BaseModel) -> None:
    """With several GPUs, run this `gloc` command anew on as many as divide every batch, and end when it does."""
    found = torch.cuda.device_count()
    if found < 2 or "LOCAL_RANK" in os.environ:
        return
    common = math.gcd(*(examples_a_step(loop) for _, loop in _loops(settings)))
    used = max(count for count in range(1, found + 1) if common % count == 0)
    reason = "" if used == found else ", the most among which every batch size can be divided"
    print(f"Using {used} of {found} GPUs{reason}.", file=sys.stderr)
    if used > 1:
        sys.exit(launch(used, ["--module", "transformers_gloc.cli", *sys.argv[1:]]))


def launch(processes: int, command: Sequence[str]) -> int:
    """Run `torchrun` on this machine alone, and give its exit status. A process that fails ends the others."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import main

    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // processes)))
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    try:
        main([f"--nproc-per-node={processes}", *meeting, *command])
    except ChildFailedError:
        return 1  # The process has said why.
    return 0


def _loops(settings: BaseModel) -> Iterator[tuple[str, Loop]]:
    return ((name, loop) for name, loop in settings if isinstance(loop, Loop) and loop.runs)
