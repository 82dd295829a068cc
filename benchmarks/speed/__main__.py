import argparse
from pathlib import Path

from transformers_gloc.distributed import processes

from . import BENCHMARKS, print_row, run_all

parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description="Speed, side by side with a peer.")
parser.add_argument("scratch", type=Path, help="keeps the records and the briefly trained models between runs")
parser.add_argument("names", nargs="*", metavar="name", help=f"some of {', '.join(BENCHMARKS)}")
arguments = parser.parse_args()
for row in run_all(arguments.scratch, str(processes().device), arguments.names or BENCHMARKS):
    print_row(row)
