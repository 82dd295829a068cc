"""The processes of one launch by `torchrun` or `accelerate launch`. With a single process, these are plain calls.

Every process runs the same code. What writes, or cannot be shared, goes through `on_main`. torch is imported only
when it is needed, so that commands with no model start quickly.
"""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from datetime import timedelta
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, NamedTuple, ParamSpec, TypeVar

if TYPE_CHECKING:
    import torch

Arguments = ParamSpec("Arguments")
Item = TypeVar("Item")
Result = TypeVar("Result")
#: How long a training step waits for another process, which may be writing a checkpoint.
STEP_TIMEOUT = timedelta(hours=1)
_is_alone = ContextVar("is_alone", default=False)


class Processes(NamedTuple):
    device: "torch.device"
    process_index: int = 0
    num_processes: int = 1


def is_launched() -> bool:
    """Whether a launcher has started this process, perhaps as one of several."""
    return "WORLD_SIZE" in os.environ


def processes() -> Processes:
    """This process's device and index, and how many there are. In a launch, the first call joins the others."""
    import torch

    if not is_launched():
        return Processes(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    from accelerate import PartialState

    # An accelerate config may ask that only the first process load weights. The rest would work with empty ones.
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)
    state = PartialState(cpu=not torch.cuda.is_available(), timeout=STEP_TIMEOUT)
    return Processes(state.device, state.process_index, state.num_processes)


def is_main() -> bool:
    return not is_launched() or os.environ.get("RANK", "0") == "0"


def on_main(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`function`, run by the main process once all have come to it. The rest wait, and get a copy of its result.

    It may take any time. It must not start a `Trainer`, which needs every process.
    """

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if not _has_company():
            return function(*args, **kwargs)
        _exchange(None)
        token = _is_alone.set(True)
        try:
            result = function(*args, **kwargs) if is_main() else None
        finally:
            _is_alone.reset(token)
        return _exchange(result)[0]

    return run


def shared_map(function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
    """`function(items)`, which gives one result an item. Each process does a share, and gets all results."""
    if not _has_company():
        return function(items)
    count = processes().num_processes
    shares = _exchange(function(items[processes().process_index :: count]))
    return [shares[index % count][index // count] for index in range(len(items))]


def _has_company() -> bool:
    return is_launched() and processes().num_processes > 1 and not _is_alone.get()


def _exchange(own: Any) -> list[Any]:
    """What each process has, once all are here."""
    from torch import distributed

    everyones: list[Any] = [None] * processes().num_processes
    try:
        distributed.all_gather_object(everyones, own, _waiting_group())
    except RuntimeError as error:
        raise SystemExit(f"Process {processes().process_index} stops, having lost another: {error}") from None
    return everyones


@cache
def _waiting_group() -> Any:
    """A group on the CPU with no deadline to speak of. It keeps no GPU busy, and notices a process that has died."""
    from torch import distributed

    return distributed.new_group(backend="gloo", timeout=timedelta(days=365))
