import os
import socket
from threading import Thread

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_api
from transformers.utils import hub as transformers_hub

from modeling_tests.hub.stand_in import TOKEN, StandInHub


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    """A stand-in Hub, which is the only address that this process can look up, and the endpoint of its children."""
    server, look_up = StandInHub(), socket.getaddrinfo

    def only_the_stand_in(host, port, *args, **kwargs):
        assert (host, port) == server.server_address, f"A test tried to reach {host}:{port}"
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_stand_in)
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith(("HF_", "HUGGING", "TRANSFORMERS_OFFLINE")):
            monkeypatch.delenv(name)
    settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": tmp_path / "hf", "HF_HUB_DISABLE_XET": 1}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    # These were read from the environment on import.
    for name, value in {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hf" / "hub"),
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(constants, name, value)
    for api in (hf_api.api, transformers_hub.hf_api()):
        monkeypatch.setattr(api, "endpoint", server.url)
    huggingface_hub.close_session()
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()
