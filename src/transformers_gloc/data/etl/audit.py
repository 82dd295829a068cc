"""The audit: what became of every row, and of every stay. It reads the counts of the other steps, and no table."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..dataset import SPLITS, PreparedDataset
from .leakage import describe_leak, leaks_of

_LISTED = 50


def account_for_rows(
    read: dict[str, int], kept: Counter[str], moved: Counter[tuple[str, str]], dropped: Counter[tuple[str, str]]
) -> dict[str, Any]:
    """The audit's `tables` and `rows`. Rows read and rows kept or dropped are counted apart, and must agree."""

    def by_reason(counts: Counter[tuple[str, str]], table: str | None) -> dict[str, int]:
        total: Counter[str] = Counter()
        for (name, reason), rows in sorted(counts.items()):
            if table in (None, name):
                total[reason] += rows
        return dict(total)

    def entry(table: str | None, rows_read: int, rows_kept: int) -> dict[str, Any]:
        reasons = by_reason(dropped, table)
        if rows_read != rows_kept + sum(reasons.values()):
            raise RuntimeError(f"{table}: {rows_read} rows read, but {rows_kept} kept and these dropped: {reasons}")
        return {"read": rows_read, "kept": rows_kept, "moved": by_reason(moved, table), "dropped": reasons}

    tables = {table: entry(table, rows, kept[table]) for table, rows in read.items()}
    return {"rows": entry(None, sum(read.values()), kept.total()), "tables": tables}


def _table(title: str, *headers: str) -> Table:
    table = Table(title=title, title_justify="left", title_style="bold", box=None, pad_edge=False)
    for number, header in enumerate(headers):
        table.add_column(header, justify="right" if number else "left", overflow="fold")
    return table


def _add(table: Table, *cells: object, style: str = "") -> None:
    table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in cells), style=style)


def _rows(audit: dict[str, Any]) -> Table:
    table = _table("Rows", "table", "read", "kept", "moved", "dropped")
    for name, entry in [*audit["tables"].items(), ("all", audit["rows"])]:
        moved, dropped = entry["moved"], entry["dropped"]
        _add(table, name, entry["read"], entry["kept"], sum(moved.values()), sum(dropped.values()))
        if name != "all":
            for reason, rows in moved.items():
                _add(table, f"  {reason}", "", "", rows, "", style="dim")
            for reason, rows in dropped.items():
                _add(table, f"  {reason}", "", "", "", rows, style="dim")
    return table


def _tasks(audit: dict[str, Any]) -> Table:
    table = _table("Tasks: cases (share positive)", "task", "all", *SPLITS)
    for name, entry in audit["tasks"].items():
        if "skipped" in entry and "flow" in entry:
            _add(table, name, "skipped", style="yellow")
        elif "skipped" not in entry:
            parts = [entry, *entry["splits"].values()]
            _add(
                table,
                name,
                *(f"{p['cases']:,} ({p['positives'] / p['cases']:.1%})" if p["cases"] else 0 for p in parts),
            )
        if flow := entry.get("flow"):
            _add(table, f"  {flow['from']}", flow["candidates"], style="dim")
            for reason, cases in flow["excluded"].items():
                _add(table, f"  {reason}", -cases, style="dim")
        for what, cases in entry.get("noted", {}).items():
            _add(table, f"  kept: {what}", cases, style="dim")
    return table


def _some(items: list[str]) -> str:
    more = f", and {len(items) - _LISTED:,} more in audit.json" if len(items) > _LISTED else ""
    return ", ".join(items[:_LISTED]) + more


def _unit_lines(tests: dict[str, dict[str, Any]]) -> Iterator[str]:
    converted = [(code, unit, how) for code, test in tests.items() for unit, how in test.get("converted", {}).items()]
    if converted:
        listed = [f"{code} from {unit} to {how['to']} ({how['rows']:,})" for code, unit, how in converted]
        yield f"Results converted to another unit, {sum(how['rows'] for *_, how in converted):,}: {_some(listed)}"
    for why in dict.fromkeys(test["why"] for test in tests.values() if "why" in test):
        listed = [f"{code} ({', '.join(test['apart'])})" for code, test in tests.items() if test.get("why") == why]
        yield f"Tests whose units stay apart ({why}), {len(listed):,}: {_some(listed)}"


def print_audit(dataset: PreparedDataset, console: Console | None = None) -> None:
    """Print the audit of `dataset`. Text from the source is never read as markup."""
    console, audit = console or Console(), dataset.audit

    def say(text: str, style: str = "") -> None:
        console.print(Text(text, style=style))

    stays, end = audit["stays"], audit["end_of_source"]
    say(
        f"{dataset.name} ({dataset.source_format}): {audit['subjects']:,} patients, {audit['events']:,} events, "
        f"{audit['codes']:,} codes",
        "bold",
    )
    say(f"Terms: {dataset.terms}. {dataset.origin.credit}".strip())
    say(f"{stays['stays']:,} stays from {stays['inpatient_visits']:,} inpatient visits, of {stays['visits']:,} visits")
    say(f"End of the source: {end['date']} ({'as set' if end['set_by_user'] else 'set end_of_source to change it'})")
    if (clock := audit.get("clock")) and (clock["time_zone"] or clock["utc_offset"] is not None):
        local = f"UTC, and a date ends at midnight in UTC{(clock['utc_offset'] or 0) / 60:+g} (time_zone changes that)"
        say(f"Times are in {clock['time_zone'] or local}")
    patients = ", ".join(f"{count:,} {split}" for split, count in audit["splits"]["subjects"].items())
    say(f"Splits, {audit['splits']['method']}: {patients}")
    console.print("", _rows(audit), "", _tasks(audit), "")
    skipped = {name: entry["skipped"] for name, entry in audit["tasks"].items() if "skipped" in entry}
    for reason in dict.fromkeys(skipped.values()):
        say(f"Skipped {', '.join(name for name in skipped if skipped[name] == reason)}: {reason}", "yellow")
    for line in _unit_lines(dataset.mixed_units):
        say(line)
    for what, count in audit["remarks"].items():
        say(f"{what[0].upper()}{what[1:]}: {count:,}")
    for table, columns in audit.get("columns", {}).items():
        for how in dict.fromkeys(columns.values()):
            say(f"Columns of {table}, {how}: {', '.join(name for name in columns if columns[name] == how)}")
    if untimed := [f"{name} ({rows:,})" for name, rows in audit.get("untimed", {}).items()]:
        say(f"Rows with no time, which are input at every prediction time: {_some(untimed)}")
    if audit["not_read"]:
        say(f"Not read: {', '.join(audit['not_read'])}", "dim")
    for name, entry in audit["tasks"].items():
        for leak in leaks_of(entry):
            say(describe_leak(name, leak), "yellow" if leak.get("allowed") else "bold red")
