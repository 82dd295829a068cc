"""Every patient's risk for one task, which the list of patients sorts and searches."""

import asyncio
from typing import Any

from ..data import PreparedDataset
from ..errors import InputError
from ..inference.batching import Asked, ask_in_batches
from ..inference.predict import points_to_ask
from .batcher import Batcher


class PatientList:
    """Scores each patient at the task's latest prediction time, a batch at a time so that requests get their turn.

    Attributes:
        scoring: The background task, which starts at once.
        done, total: How many patients have been scored, and how many will be.
    """

    def __init__(self, batcher: Batcher, dataset: PreparedDataset, task: str):
        self.batcher, self.dataset, self.task, self.done, self.total = batcher, dataset, task, 0, 0
        splits = dataset.splits().to_pydict()
        names = dataset.source_ids(splits["subject_id"])
        self._rows: dict[int, dict[str, Any]] = {
            subject: {"name": name, "patient": (len(name), name), "split": split}
            for subject, name, split in zip(splits["subject_id"], names, splits["split"], strict=True)
        }
        self.scoring = asyncio.create_task(self._score())

    def rows(self, search: str, order: str) -> list[dict[str, Any]]:
        """The patients whose id contains `search`, sorted by the key `order`, with an exact match first."""
        rows = [row for row in self._rows.values() if search.casefold() in row["name"].casefold()]
        key = order.removeprefix("-")
        ranked = sorted((row for row in rows if key in row), key=lambda row: row[key], reverse=order != key)
        return sorted(ranked + [row for row in rows if key not in row], key=lambda row: row["name"] != search)

    async def _score(self) -> None:
        try:
            points = points_to_ask(self.batcher.ask, self.dataset, {"task": self.task}, None)
        except InputError:  # The task has no time of its own in this dataset, so the list shows no risks.
            return
        latest = points.group_by("subject_id").aggregate([("prediction_time", "max")])
        latest, self.total = latest.rename_columns({"prediction_time_max": "prediction_time"}), len(latest)
        batches = ask_in_batches(self.batcher.ask, self.dataset, latest, f"Scoring {self.task}", task=self.task)
        while batch := await self.batcher.run(lambda: next(batches, [])):
            await self.batcher.run(self._answer, batch)
            self.done += len(batch)

    def _answer(self, batch: list[Asked]) -> None:
        ask, known = self.batcher.ask, [(asked.point, asked.query) for asked in batch if asked.query]
        replies = ask.forward([query for _, query in known], explain=False) if known else []
        for (point, _), answer in zip(known, map(ask.postprocess, replies), strict=True):
            figures = {"time": point.prediction_time, "risk": answer["probability"], "answer": answer["answer"]}
            self._rows[point.subject_id] |= figures
