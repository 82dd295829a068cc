"""The pages of `gloc serve`: the list of patients, and each patient's case."""

import asyncio
import math
from contextlib import suppress
from datetime import datetime, timedelta
from importlib.resources import files
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import pyarrow.compute as pc
from fastapi import APIRouter, Query
from fastapi.responses import HTMLResponse, Response

from ..data import PreparedDataset
from ..errors import InputError
from ..evaluation.reports.case_page import page_values
from ..evaluation.reports.formatting import percent, readable
from ..evaluation.reports.templates import environment
from ..inference.explain import CaseExplainer
from ..models import EhrQuestionAnsweringPipeline, RecordError
from .batcher import Batcher
from .patient_list import PatientList

PATIENTS_A_PAGE, EXAMPLES_A_KIND = 50, 30
#: A list that takes longer to score shows its progress instead, and reloads itself.
SECONDS_TO_WAIT = 2
EXAMPLE_HORIZONS = {"outcome": "1y", "admission": "30d"}
Order = Literal["risk", "-risk", "patient", "-patient", "time", "-time"]


def render(template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
    values = {"percent": percent, "readable": readable, "address": _address, "middle_of": middle_of} | values
    return HTMLResponse(environment(__package__).get_template(template).render(values), status)


def middle_of(stay: tuple[datetime, datetime]) -> datetime:
    """The middle of a stay, at a whole number of hours from its start."""
    return stay[0] + timedelta(hours=(stay[1] - stay[0]) // timedelta(hours=2))


def _address(path: str, **query: Any) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value})}"


def example_forecasts(ask: EhrQuestionAnsweringPipeline) -> list[str]:
    """Questions to pick from, some of each kind of event that the model can forecast."""
    names, worded = ask.processor.forecasts.names if ask.processor.forecasts else {}, []
    for kind, events in sorted(names.items(), key=lambda item: item[0] != "test"):
        for event in events[:EXAMPLES_A_KIND]:
            with suppress(RecordError):
                if kind == "test":
                    question = f"Will {event} be high within 24 hours?"
                else:
                    question = ask.processor.find_task(event=event, within=EXAMPLE_HORIZONS.get(kind, "24h")).question
                ask.processor.find_task(question=question)
                worded.append(question)
    return worded


class Pages:
    """The routes for exploring `dataset`."""

    def __init__(self, batcher: Batcher, dataset: PreparedDataset):
        self.batcher, self.dataset, self.tasks = batcher, dataset, batcher.ask.processor.tasks
        self.explainer = CaseExplainer(batcher.ask, dataset)
        self.first_task = "mortality" if "mortality" in self.tasks else next(iter(self.tasks))
        self.examples = example_forecasts(batcher.ask)
        self._lists: dict[str, PatientList] = {}

    def router(self) -> APIRouter:
        router, script = APIRouter(), files(__package__).joinpath("templates/explore.js").read_bytes()
        router.get("/explore.js")(lambda: Response(script, media_type="text/javascript"))
        router.get("/")(self.patients)
        router.get("/patient")(self.patient)
        return router

    async def patients(
        self, task: str = "", order: Order = "-risk", search: str = "", page: Annotated[int, Query(ge=1)] = 1
    ) -> Response:
        if (task := task or self.first_task) not in self.tasks:
            return render("problem.html.jinja", 404, problem=f"The model has no task {task!r}.")
        if task not in self._lists:
            self._lists[task] = PatientList(self.batcher, self.dataset, task)
        listed = self._lists[task]
        await asyncio.wait([listed.scoring], timeout=SECONDS_TO_WAIT)
        if not listed.scoring.done():
            return render("scoring.html.jinja", 202, question=self.tasks[task].question, listed=listed)
        listed.scoring.result()  # This raises if it has failed.
        rows = listed.rows(search.strip(), order)
        pages = max(1, math.ceil(len(rows) / PATIENTS_A_PAGE))
        page = min(page, pages)
        shown = rows[(page - 1) * PATIENTS_A_PAGE : page * PATIENTS_A_PAGE]
        state = {"task": task, "order": order, "search": search, "page": page, "pages": pages, "count": len(rows)}
        return render("patients.html.jinja", dataset=self.dataset.name, tasks=self.tasks, rows=shown, **state)

    async def patient(self, id: str, question: Annotated[str, Query(max_length=2000)] = "", at: str = "") -> Response:
        """The case page, under controls for the question and the time."""
        return await self.batcher.run(self._case, id, question.strip() or self.tasks[self.first_task].question, at)

    def _case(self, name: str, question: str, at: str) -> Response:
        asked = {"task": question} if question in self.tasks else {"question": question}
        try:
            subject = self.dataset.subject_id(name)
        except InputError as error:
            return render("problem.html.jinja", 404, problem=str(error))
        try:
            time = self._given_time(at) if at else self._default_time(subject, asked)
        except InputError as error:
            return render("problem.html.jinja", 422, problem=str(error))
        controls = {"subject": name, "asked": question, "at": time, "tasks": self.tasks, "examples": self.examples}
        controls |= {"stays": self.explainer.stays(subject), "stay": self.explainer.stay_at(subject, time)}
        try:
            case = page_values(**self.explainer.explain(subject, asked, time, whole_stay=True))
        except (RecordError, InputError) as error:
            return render("explore.html.jinja", 422, problem=str(error), **controls)
        return render("explore.html.jinja", problem=None, **case | controls)

    def _given_time(self, text: str) -> datetime:
        """The pages show times on the dataset's own clock, so one with no zone is read on it."""
        try:
            time = datetime.fromisoformat(text)
        except ValueError:
            raise InputError(f"{text!r} is no time. Write it as 2024-03-02T08:00.") from None
        return self.dataset.on_clock(time) if time.tzinfo else time

    def _default_time(self, subject: int, asked: dict[str, str]) -> datetime:
        """The task's own time or, failing that, the middle of the latest stay or the end of the record."""
        try:
            return self.explainer.own_time(subject, asked)
        except (RecordError, InputError):
            if stays := self.explainer.stays(subject):
                return middle_of(stays[-1])
            return pc.max(self.explainer.record(subject)["time"]).as_py() or self.dataset.end_of_source
