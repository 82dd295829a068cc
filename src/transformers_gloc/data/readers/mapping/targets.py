"""From a target column to tasks: their labels, their names and questions, and times to event."""

import re
import unicodedata
from dataclasses import replace

from ....errors import InputError
from ...dataset import Task
from ...etl.labels import default_question
from ...extract import Extract
from ...io.database import listed, quote
from ...io.spellings import flag
from .cells import Condition, is_among
from .censoring import label_at_horizon, spoken
from .language import Label, Span
from .profiles import readable, split_unit, words
from .rows import Rows

MAX_CLASSES = 20
_COMPARISONS = {"=": "be", "!=": "not be", ">": "be above", ">=": "be at least", "<": "be below", "<=": "be at most"}
_DEATH = r"(is |all cause )?(died|death|dead|deceased|expired?|mortality)( event| flag| status)?"


def task_name(text: str) -> str:
    """`text` as the name of a task, which is also a file's."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9_-]+", "_", plain).strip("_-")[:80] or "target"


def question_about(condition: Condition, name: str) -> str:
    """The question for task `name`, without its question mark. `--question` replaces one that reads badly."""
    written, unit = split_unit(condition.column)
    if condition.operator:
        value = condition.value.replace("|", " or ") + (f" {unit}" if unit else "")
        return f"Will this patient's {_mid_sentence(written)} {_COMPARISONS[condition.operator]} {value}"
    plain = words(name)
    if re.fullmatch(_DEATH, plain):
        return "Will this patient die"
    if re.fullmatch(rf"(in ?)?hospital {_DEATH}|{_DEATH} in hospital", plain):
        return "Will this patient die in hospital"
    if re.fullmatch(r"target|label|outcome|class|status|event|y", plain):
        return "Will this patient have the outcome"
    if plain == "survived":
        return "Will this patient survive"
    if re.fullmatch(r"\w{3,}[^e\W]ed", plain.split()[0]):
        return f"Will this patient be {plain}"
    if plain in ("readmission", "long stay"):  # The built-in questions state limits that this column need not have.
        return f"Will this patient have a {plain}"
    return default_question(_mid_sentence(name)).removesuffix("?")


def _mid_sentence(name: str) -> str:
    name = readable(name)
    return name.lower() if name[1:].islower() else name


class Target:
    """Notes the columns of one label. Once the rows are loaded, `add` hands over its task, or one for each class."""

    def __init__(self, rows: Rows, name: str, label: Label) -> None:
        self.rows, self.name, self.label = rows, name, label
        cells = rows.cells
        self.condition = cells.parse(label.target)
        text = cells.text(self.condition.column)
        self.text = f"plain_id(CASE WHEN lower({text}) NOT IN {listed(['unknown', 'missing'])} THEN {text} END)"
        self.value = flag(self.text)
        if self.condition.operator:
            self.value = f"CASE WHEN {self.text} IS NOT NULL THEN {cells.holds(self.condition)} END"
        self.time = rows.time(label.time)[0] if label.time else "known_at"
        span = Span.parse(label.duration or "")
        self.hours = cells.hours(span) if span else None
        #: Each task that `add` has made, as a label that leaves nothing to be chosen.
        self.settled: dict[str, Label] = {}
        self.kept = f"FROM {rows.view} WHERE (dropped IS NULL OR dropped = 'thinned')"

    def add(self, extract: Extract, must_vary: bool) -> None:
        """With `must_vary`, a target that has one class is an error, as it is in a user's label file."""
        db, condition = extract.db, self.condition
        where = f"Target {condition.column} of table {self.rows.name}"
        classes = db.rows(f"""SELECT min({self.text}) AS class, any_value({self.value}), count(*) {self.kept}
            AND {self.text} IS NOT NULL GROUP BY lower({self.text}) ORDER BY 1 LIMIT {MAX_CLASSES + 1}""")
        values = [value for value, *_ in classes]
        holding = f"It holds: {', '.join(values)[:300] or 'nothing'}." if len(values) <= MAX_CLASSES else ""
        others = sum(rows for _, answer, rows in classes if answer is None)
        is_stray = others == 1 and sum(rows for *_, rows in classes) > 10  # A typing error, or a row of totals.
        if condition.operator or not others:
            if must_vary and db.value(f"SELECT count(DISTINCT {self.value}) {self.kept}") < 2:
                raise InputError(f"{where} needs two classes, and {self.label.target} gives one or none. {holding}")
            self._add_task(
                extract,
                self.name,
                self.label.question or question_about(condition, self.name),
                self.value,
                self.label.target,
                must_vary,
            )
        elif not holding or is_stray or self.hours or self.label.question or len(values) == 1:
            example = (
                f"{condition.column}={'1' if '1' in values else values[-1]}" if holding else f"{condition.column}>7"
            )
            found = holding or f"It has over {MAX_CLASSES} values."
            raise InputError(f"{where} is not yes or no. {found} Say what Yes is, as in '{example}'.")
        else:
            for value in values:
                worded = re.sub("[<>+]", lambda sign: {"<": "under_", ">": "over_", "+": "_plus"}[sign[0]], value)
                name = task_name(f"{self.name}_{re.sub('^-', 'minus_', worded)}")
                question = question_about(replace(condition, operator="=", value=value), name)
                self._add_task(
                    extract, name, question, is_among(self.text, [value]), f"{condition.column}={value}", must_vary
                )

    def _add_task(self, extract: Extract, name: str, question: str, value: str, target: str, must_vary: bool) -> None:
        if name.lower() in map(str.lower, extract.tasks):
            raise InputError(f"Table {self.rows.name}: two targets or classes would both be task {name}. Rename one.")
        horizon = None
        if self.hours:
            horizon = self._add_durations(extract, name, value)
            followed = f"SELECT count(*) FROM source_durations WHERE task = {quote(name)} AND hours >= {horizon}"
            if must_vary and not extract.db.value(followed):
                raise InputError(f"No case of {name} was followed for {spoken(horizon)}. Give a shorter horizon.")
        else:
            extract.db.run(f"""INSERT INTO source_labels (task, subject, time, value)
                SELECT {quote(name)}, subject, {self.time}, {value} {self.kept}""")
        if not self.label.question:
            question += f" within {spoken(horizon)}?" if horizon else "?"
        extract.tasks[name] = Task(name, " ".join(question.split()), horizon_hours=horizon)
        chosen = {"target": target, "question": question, "horizon": horizon and f"{horizon:f}:hours"}
        self.settled[name] = self.label.model_copy(update=chosen)

    def _add_durations(self, extract: Extract, name: str, observed: str) -> float:
        """Store every case's time to the event or to censoring, label them, and return the horizon in hours."""
        db = extract.db
        if row := db.value(f"SELECT min(source_row) {self.kept} AND {self.hours} < 0"):
            raise InputError(f"Table {self.rows.name}, data row {row}: the duration {self.label.duration} is negative.")
        is_whole = f"{self.hours} IS NOT NULL AND {observed} IS NOT NULL AND {self.time} IS NOT NULL"
        case = f"SELECT {quote(name)}, subject, {self.time}"
        db.run(f"""INSERT INTO source_durations {case}, round({self.hours}, 6), {observed} {self.kept} AND {is_whole};
            INSERT INTO source_labels (task, subject, time) {case} {self.kept} AND NOT ({is_whole})""")
        span = Span.parse(self.label.horizon or "")
        return label_at_horizon(extract, name, round(span.fixed_hours or 0, 6) if span else None)
