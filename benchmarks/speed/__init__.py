"""Speed, side by side with a peer: `python -m benchmarks.speed SCRATCH [NAME ...]`."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path

BENCHMARKS = ("answering", "grpo_step", "pretraining", "commands")


def run_all(scratch: Path, device: str, names: Sequence[str] = BENCHMARKS) -> Iterator[dict]:
    """Rows of `what`, `records`, `ours`, `peer`, `unit` and `ratio`. Where there is no peer, the last is None too."""
    for name in names:
        yield from import_module(f"{__name__}.{name}").compare(scratch, device)


def print_row(row: dict) -> None:
    against = "" if row["peer"] is None else " against {peer:.4g}: {ratio:.2f} times as fast".format(**row)
    print("{what} | {records} | {ours:.4g} {unit}".format(**row) + against, flush=True)
