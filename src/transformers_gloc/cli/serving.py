"""The command that serves a model."""

import os
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError
from .asking import load_model, open_dataset
from .options import DataOverrides, Matches, Model, console, path_or_url


def serve(
    model: Model,
    data: Annotated[Path | None, Argument(parser=path_or_url, help="Records to explore in the browser.")] = None,
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    host: Annotated[str, Option(help="Any address but loopback needs a token in GLOC_TOKEN.")] = "127.0.0.1",
    matches: Matches = None,
    overrides: DataOverrides = None,
) -> None:
    """Answer POST /ask and, with DATA, show its patients in the browser."""
    if not (find_spec("fastapi") and find_spec("uvicorn")):
        raise InputError("Serving needs FastAPI and uvicorn: pip install 'transformers_gloc[serve]'")
    from ..inference.adaptation import adapt
    from ..serving.app import create_app, listen, make_server

    if matches and data is None:
        raise InputError("--matches needs DATA. To keep the matches in a model, use `gloc calibrate`.")
    token, dataset = os.environ.get("GLOC_TOKEN") or None, None
    with listen(host, port, token) as listener, ExitStack() as stack:
        ask = load_model(model)
        if data is not None:
            dataset = stack.enter_context(open_dataset(ask, data, Path(), overrides))
            console.print(adapt(ask, dataset, matches).summary())
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        hint = " In a browser, add ?token= and the token." * bool(token)
        console.print(f"Serving at {address} until Ctrl-C.{hint}", markup=False, soft_wrap=True)
        make_server(create_app(ask, dataset, token)).run([listener])
