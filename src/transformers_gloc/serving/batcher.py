"""The one thread that runs the model, and answers requests that arrive together as one batch."""

import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from ..models import EhrQuestionAnsweringPipeline

Result = TypeVar("Result")
MAX_BATCH = 64
#: Clients that were answered together tend to ask again together. They are waited for this long at most.
MAX_WAIT_SECONDS = 0.02


@dataclass
class _Request:
    case: dict[str, Any]
    options: dict[str, Any]
    answer: asyncio.Future


class Batcher:
    """`serve` must be running in the event loop that calls `answer`."""

    def __init__(self, ask: EhrQuestionAnsweringPipeline):
        self.ask, self._thread = ask, ThreadPoolExecutor(1, thread_name_prefix="gloc-model")
        self._waiting: asyncio.Queue[_Request] = asyncio.Queue()

    async def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` in the model's thread, between two batches."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def answer(self, case: dict[str, Any], options: dict[str, Any]) -> Any:
        """What `ask(case, **options)` returns or raises."""
        self._waiting.put_nowait(request := _Request(case, options, asyncio.get_running_loop().create_future()))
        return await request.answer

    async def serve(self) -> None:
        expected = 1
        while True:
            batch = await self._gather(expected)
            groups = defaultdict(list)
            for request in batch:
                # A seeded chain is sampled alone, so that the seed gives the same answer whoever else is asking.
                is_seeded = request.options.get("seed") is not None
                groups[id(request) if is_seeded else json.dumps(request.options, sort_keys=True)].append(request)
            for group in groups.values():
                for request, outcome in zip(group, await self.run(self._outcomes, group), strict=True):
                    with suppress(asyncio.InvalidStateError):  # The request has been cancelled.
                        is_error = isinstance(outcome, Exception)
                        (request.answer.set_exception if is_error else request.answer.set_result)(outcome)
            expected = len(batch) + self._waiting.qsize()

    async def _gather(self, expected: int) -> list[_Request]:
        batch, deadline = [await self._waiting.get()], time.monotonic() + MAX_WAIT_SECONDS
        with suppress(TimeoutError):
            while len(batch) < MAX_BATCH and (len(batch) < expected or not self._waiting.empty()):
                async with asyncio.timeout(deadline - time.monotonic()):
                    batch.append(await self._waiting.get())
        return batch

    def _outcomes(self, group: list[_Request]) -> list[Any]:
        """Each request's answer or error. A group that fails is halved, until the bad request stands alone."""
        try:
            return self.ask([request.case for request in group], batch_size=MAX_BATCH, **group[0].options)
        except Exception as error:
            if len(group) == 1:
                return [error]
        return self._outcomes(group[: len(group) // 2]) + self._outcomes(group[len(group) // 2 :])
