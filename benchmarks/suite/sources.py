"""The open datasets with their benchmark splits: patients whose id is 1 modulo 4 are tested, and the others train."""

import io
import json
import tarfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

#: A source, and the `data` settings with which it is read.
Source = tuple[Path, dict[str, Any]]
#: The stays of PhysioNet 2019's hospital B are numbered from here.
FIRST_OF_B = 100_000
FEW_STAYS = 1000
#: NHANES has complete follow-up for this many years up to each survey.
LAST_SURVEY = {5: 2013, 10: 2007}
FOLLOW_UP = {"target": "died", "duration": "followup_months:months"}
BY_HORIZON = {f"died_{years}y": FOLLOW_UP | {"horizon": f"{years}:years"} for years in LAST_SURVEY}


def is_tested(ids: Any) -> Any:
    return ids % 4 == 1


def _splits(ids: list[int], file: Path) -> Path:
    if not file.exists():
        splits = np.where(is_tested(np.array(ids)), "held_out", "train")
        pd.DataFrame({"subject_id": ids, "split": splits}).to_csv(file, index=False)
    return file


def nhanes(data: Path, folder: Path, labels: dict = BY_HORIZON) -> Source:
    ids = pd.read_csv(data / "nhanes" / "participants.csv.gz").participant_id.tolist()
    participants = {"columns": "all", "ignore": ["survey", "cause_of_death"], "labels": labels}
    tables = {"participants": participants, "prescriptions": {"code": "drug", "type": "drug"}}
    (mapping := folder / "nhanes.yaml").write_text(json.dumps({"id": "participant_id", "tables": tables}))
    return data / "nhanes", {"mapping": mapping, "splits": _splits(ids, folder / "nhanes.csv")}


def followed_in_full(data: Path) -> dict[str, list[int]]:
    """For each task of NHANES, the people of the surveys that were followed for its whole horizon."""
    surveys = pd.read_csv(data / "nhanes" / "participants.csv.gz", index_col="participant_id").survey
    return {f"died_{years}y": surveys.index[surveys <= last].tolist() for years, last in LAST_SURVEY.items()}


def sepsis(data: Path, folder: Path, name: str, trains: Callable[[int, bool], bool], tests_a: bool = True) -> Source:
    """An archive of the tested stays, and of those for which `trains(id, is one of the few of hospital B)`."""
    archive, splits = folder / name / "training_setA.tar.gz", folder / f"{name}.csv"
    if not splits.exists():
        stays = {}
        for path in sorted((data / "physionet2019").glob("*.tar.gz")):
            with tarfile.open(path) as packed:
                files = (member for member in packed if member.name.endswith(".psv"))
                stays |= {int(Path(member.name).stem[1:]): packed.extractfile(member).read() for member in files}
        of_b = sorted(stay for stay in stays if stay >= FIRST_OF_B and not is_tested(stay))
        few = set(np.random.default_rng(0).choice(of_b, FEW_STAYS, replace=False).tolist())
        kept = [s for s in stays if ((tests_a or s >= FIRST_OF_B) if is_tested(s) else trains(s, s in few))]
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            for stay in kept:
                member = tarfile.TarInfo(f"p{stay:06}.psv")
                member.size = len(stays[stay])
                packed.addfile(member, io.BytesIO(stays[stay]))
        _splits(kept, splits)
    return archive.parent, {"splits": splits}
