"""A smaller PhysioNet 2012 for slow backbones: the first stays of each set, with mortality as the only task.

python benchmarks/physionet_sample.py PHYSIONET_2012 OUT STAYS_OF_SET_A STAYS_OF_SET_B
"""

import sys
import tarfile
from pathlib import Path

import pandas as pd


def main(source, out, *sizes):
    for letter, size in zip("ab", map(int, sizes), strict=True):
        outcomes = pd.read_csv(Path(source) / f"Outcomes-{letter}.txt").sort_values("RecordID")[:size]
        wanted = {f"{record}.txt" for record in outcomes["RecordID"]}
        with tarfile.open(Path(source) / f"set-{letter}.tar.gz") as archive:
            archive.extractall(out, [member for member in archive if Path(member.name).name in wanted], filter="data")
        outcomes.assign(Length_of_stay=-1).to_csv(Path(out) / f"Outcomes-{letter}.txt", index=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
