"""Deciding how each column of a wide table is read, where the mapping leaves that open."""

import re
from dataclasses import dataclass, field

from ...spelling import canonical_column, milestone_of, sex_of
from .language import Column, Sex, Span
from .profiles import Profile, profile, readable, split_unit
from .rows import Rows

_PHRASES = {"number": "numbers", "category": "categories", "icd": "ICD diagnosis codes"}


@dataclass
class ColumnPlan:
    """How a table's columns are read.

    Attributes:
        events: The columns that are events, by header, with nothing left open.
        read_as: For the audit: what became of each column, by header.
        suspects: The columns that stop the run, each with the reason.
        unchosen: The code of each column that is an input only because the mapping says `all`.
    """

    events: dict[str, Column] = field(default_factory=dict)
    read_as: dict[str, str] = field(default_factory=dict)
    suspects: dict[str, str] = field(default_factory=dict)
    unchosen: dict[str, str] = field(default_factory=dict)


def plan_columns(rows: Rows) -> ColumnPlan:
    """Settle every column. An age, a sex or a date of birth that is found is entered in the table's mapping."""
    table, cells, settings = rows.table, rows.cells, rows.db.settings
    roles = _roles(rows)
    plan = ColumnPlan(read_as=dict.fromkeys(filter(None, cells.headers.values()), "not read") | roles)
    ignored = {cells.header(column) for column in (*table.ignore, *filter(cells.has, settings.ignore))}
    plan.read_as |= dict.fromkeys(ignored - roles.keys(), "ignored")
    chosen = {cells.header(column): spec for column, spec in table.columns.items()}
    others = [
        header
        for name, header in cells.headers.items()
        if table.all_columns and header not in roles and not re.fullmatch(r"|unnamed:_\d+|__index_level_\d__", name)
    ]
    specs = {header: chosen.get(header, Column()) for header in (*chosen, *others) if header not in ignored}
    open_ = [header for header, spec in specs.items() if not _stated_kind(spec)]
    id_column = [cells.header(rows.id_column)] if rows.id_column and others else []
    profiles = profile(cells, list(dict.fromkeys([*open_, *id_column])))
    allowed = set(map(canonical_column, settings.allow))
    has_labels = any(other.labels for other in rows.mapping.tables.values())
    for header, spec in specs.items():
        found = profiles.get(header, Profile(header))
        kind = _stated_kind(spec) or found.kind
        if header not in chosen:
            if role := _demographic(rows, found):
                plan.read_as[header] = role
                continue
            suspicion = found.suspicion(profiles[id_column[0]].distinct if id_column else 0)
            if suspicion and canonical_column(header) not in allowed:
                plan.read_as[header] = f"not read: {suspicion}"
                plan.suspects |= {header: suspicion} if has_labels else {}
                continue
        if kind in ("empty", "date"):
            plan.read_as[header] = f"not read: {'empty' if kind == 'empty' else 'dates'}"
            continue
        column = plan.events[header] = _complete(header, spec, kind, table.type)
        plan.read_as[header] = f"numbers in {column.unit}" if column.unit else _PHRASES[kind]
        if header not in chosen and column.code:
            plan.unchosen[header] = column.code
    return plan


def _stated_kind(spec: Column) -> str | None:
    has_unit = spec.unit or spec.name and split_unit(spec.name)[1]
    return spec.kind or ("category" if spec.values else "number" if has_unit else None)


def _complete(header: str, spec: Column, kind: str, table_type: str | None) -> Column:
    name, unit = split_unit(spec.name or header) if kind == "number" else (spec.name or header, None)
    usual_type = {"number": "measurement", "category": "observation", "icd": "condition"}[kind]
    code = f"COLUMN//{name}" if milestone_of(name) or sex_of(name) else name  # `sex_male` may well be 0.
    filled = {"name": readable(name), "unit": spec.unit or unit, "code": spec.code or code, "kind": kind}
    return spec.model_copy(update=filled | {"type": spec.type or table_type or usual_type})


def _demographic(rows: Rows, found: Profile) -> str | None:
    table = rows.table
    is_timed = table.time or not rows.mapping.is_dated
    if found.is_sex and not table.sex:
        table.sex = Sex(column=found.header)
        return "the sex"
    if found.is_age and is_timed and not table.age and not table.birth:
        table.age = found.header
        return "the age"
    if found.is_birth and rows.mapping.is_dated and not table.age and not table.birth:
        table.birth = found.header
        return "the date of birth"
    return None


def _roles(rows: Rows) -> dict[str, str]:
    """The columns that the mapping gives a role, by header. `columns: all` leaves them out."""
    table, cells = rows.table, rows.cells

    def column_of(time: str | None) -> str | None:
        span = Span.parse(time or "")
        return time if span is None else span.amount if span.fixed_hours is None else None

    def tested(condition: str | None) -> str | None:
        return cells.parse(condition).column if condition else None

    stay, labels = table.stay, table.labels.values()
    roles = {
        "a filter on rows": list(map(tested, table.where)),
        "the event": [*table.code, table.name],
        "the event's result": [table.value, table.text, table.unit, table.low, table.high],
        "the stay": [column_of(stay.start), column_of(stay.end), tested(stay.died)] if stay else [],
        "the time": [column_of(time) for time in (table.time, table.known, table.end, *(each.time for each in labels))],
        "the date of birth": [table.birth],
        "the age": [table.age],
        "the sex": [table.sex.column if table.sex else None],
        "the time of death": [column_of(table.death)],
        "the split": [tested(table.split)],
        "an id": [rows.id_column, table.patient, table.visit],
        "the time to the event": [column_of(label.duration) for label in labels],
        "the target": [tested(label.target) for label in labels],
    }
    return {cells.header(column): role for role, columns in roles.items() for column in columns if column}
