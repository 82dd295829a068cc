"""The hierarchies that need no input: ICD-10-CM, ICD-9-CM within it, and ATC."""

import csv
import re
from collections import Counter, defaultdict
from functools import cache

from .. import icd
from ..spelling import icd_code

ATC_LEVELS = (1, 3, 4, 5, 7)


@cache
def icd10_tree() -> dict[str, tuple[str | None, str]]:
    """The parent and title of each node. Chapters and blocks are named by their range, as in `ICD10CM/I20-I25`."""
    import simple_icd_10_cm as source  # Takes a second.

    tree: dict[str, tuple[str | None, str]] = {}

    def add(name: str, parent: str | None, level: int) -> None:
        title = source.get_description(name, prioritize_blocks=level == 1)
        if level > 1:
            code = f"ICD10CM/{name}"
        else:
            span = (re.findall(r"\((\w{3}-\w{3})\)", title) or [name])[-1] if level == 0 else name
            code = f"ICD10CM/{span if '-' in span else f'{span}-{span}'}"
        tree.setdefault(code, (parent, title))
        for child in source.get_children(name, prioritize_blocks=level == 1):
            add(child, code, level + 1)

    for chapter in filter(str.isdigit, source.get_all_codes()):
        add(chapter, None, 0)
    return tree


def icd10_path(code: str) -> list[str]:
    """From the chapter down to `code`, written with or without its dot, or to its nearest known ancestor."""
    tree, rest = icd10_tree(), code.partition("/")[2].replace(".", "")
    starts = [f"ICD10CM/{rest}", *(icd_code("ICD10CM", rest[:length]) for length in range(len(rest), 2, -1))]
    path, node = [], next(filter(tree.__contains__, starts), None)
    while node is not None:
        path.append(node)
        node = tree[node][0]
    return path[::-1]


@cache
def _gems() -> dict[str, dict[int, list[str]]]:
    """The General Equivalence Mappings by choice list, for each dotless ICD-9-CM code and each of its categories."""
    gems: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    with icd.mapping_file("icd9toicd10cmgem.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            code, target = row["icd9cm"].upper(), f"ICD10CM/{row['icd10cm'].upper()}"
            for length in range(4 if code.startswith("E") else 3, len(code) + 1):
                choices = gems[code[:length]]
                if row["no_map"] == "0":
                    choices[max(1, int(row["choice_list"]))].append(target)
    return {code: dict(choices) for code, choices in gems.items() if choices}


def icd9_codes() -> list[str]:
    return [icd_code("ICD9CM", code) for code in _gems()]


def icd10_equivalents(code: str) -> list[list[str]]:
    """An ICD-9-CM code, or else its nearest category, is one ICD-10-CM code of each list. The first list leads."""
    rest = code.partition("/")[2].replace(".", "")
    while rest and rest not in _gems():
        rest = rest[:-1]
    return [targets for _, targets in sorted(_gems().get(rest, {}).items())]


def standard_parent(code: str) -> str | None:
    """An ICD-9-CM code hangs from the deepest ICD-10-CM node that covers most of its equivalents.

    One with no equivalent, such as an adverse effect of a drug, hangs from its own category.
    """
    system, _, rest = code.partition("/")
    if system == "ATC":
        return next((f"ATC/{rest[:length]}" for length in reversed(ATC_LEVELS) if length < len(rest)), None)
    if system in ("ICD10CM", "ICD10"):
        return next((node for node in reversed(icd10_path(code)) if node != code), None)
    if system != "ICD9CM":
        return None
    if not (choices := icd10_equivalents(code)):
        return code.partition(".")[0] if "." in code else None
    paths = [path for path in map(icd10_path, choices[0]) if path]
    counts = Counter(node for path in paths for node in path)
    covering = [node for node, count in counts.items() if 2 * count > len(paths)]
    return covering[-1] if covering else max(counts, key=counts.__getitem__, default=None)


def standard_title(code: str) -> str | None:
    if code.startswith("ICD10CM/") and code in icd10_tree():
        return icd10_tree()[code][1]
    return icd.title(code)
