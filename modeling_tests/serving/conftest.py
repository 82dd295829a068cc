from contextlib import contextmanager
from threading import Thread

import pytest

from transformers_gloc.serving.app import create_app, listen, make_server


@pytest.fixture(scope="session")
def serving():
    """Runs a real server on a free loopback port, and gives its address."""

    @contextmanager
    def serve(ask, dataset=None, token=None):
        server = make_server(create_app(ask, dataset, token))
        with listen("127.0.0.1", 0, token) as listener:
            thread = Thread(target=server.run, args=([listener],), daemon=True)
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                server.should_exit = True
                thread.join(30)

    return serve
