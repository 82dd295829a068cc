"""The application, and running it."""

import asyncio
import re
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from .. import __version__
from ..data import PreparedDataset
from ..errors import InputError
from ..models import EhrQuestionAnsweringPipeline, RecordError
from ..models.pipeline_gloc_ehr import OPTIONS
from .batcher import Batcher
from .guard import Guard, is_loopback
from .pages import Pages, render
from .schema import Answer, Ask, Problem

MIN_TOKEN_LENGTH = 16


def create_app(
    ask: EhrQuestionAnsweringPipeline, dataset: PreparedDataset | None = None, token: str | None = None
) -> FastAPI:
    """The ASGI application of `gloc serve`.

    Args:
        ask: The pipeline that answers. Nothing else may call it while the application runs.
        dataset: With one, there are pages for its patients.
        token: With one, every request must carry it. Without, only loopback host names are served.
    """
    batcher = Batcher(ask)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        serving = asyncio.create_task(batcher.serve())
        yield
        serving.cancel()

    app = FastAPI(
        title="GLoC-EHR",
        version=__version__,
        lifespan=lifespan,
        # FastAPI's own pages load their scripts from the network, and its telemetry could export a request.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.add_middleware(Guard, token=token)

    @app.post("/ask", response_model=Answer | list[Answer], responses={"4XX": {"model": Problem}})
    async def answer(body: Ask) -> Any:
        """Answer a question about one record, as the `ehr-question-answering` pipeline does."""
        given = {name: value for name, value in body if value is not None}
        options = {name: given.pop(name) for name in given.keys() & OPTIONS}
        try:
            return JSONResponse(await batcher.answer(given, options))
        except (RecordError, InputError) as error:
            return JSONResponse({"detail": str(error)}, 422)

    @app.exception_handler(RequestValidationError)
    async def name_the_cause(_: Request, error: RequestValidationError) -> JSONResponse:
        """FastAPI's own answer would repeat the whole record."""
        if isinstance(error.body, bytes):
            return JSONResponse({"detail": "Send the body as JSON, with Content-Type: application/json."}, 415)
        causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()[:5])
        return JSONResponse({"detail": "; ".join(causes).encode(errors="replace").decode()}, 422)

    if dataset is None:
        app.get("/", include_in_schema=False)(lambda: render("api.html.jinja", tasks=ask.processor.tasks))
    else:
        app.include_router(Pages(batcher, dataset).router(), include_in_schema=False)
    return app


def listen(host: str, port: int, token: str | None) -> socket.socket:
    """A listening socket. Any address but loopback needs a token."""
    if token is None and not is_loopback(host):
        raise InputError(
            f"Other machines can reach {host}, so the server needs a token. Set GLOC_TOKEN to a long random text."
        )
    if token is not None and not re.fullmatch(rf"[\w.~+/=-]{{{MIN_TOKEN_LENGTH},}}", token, re.ASCII):
        raise InputError(f"GLOC_TOKEN needs at least {MIN_TOKEN_LENGTH} characters: letters, digits and ._~+/=-")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Give another with --port.") from None
    # Connections inherit this. Without it, a response's body waits 40 ms for the client to acknowledge its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(app: FastAPI) -> uvicorn.Server:
    """A server that logs no request, since an address can name a patient."""
    config = uvicorn.Config(app, access_log=False, log_config=None, ws="none", timeout_graceful_shutdown=5)
    return uvicorn.Server(config)
