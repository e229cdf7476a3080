import sys
import warnings
from typing import NamedTuple

import pytest

from jackstay.cli import main
from jackstay.client import Client
from tests.client.batches import Batch
from tests.client.fakes import FakeOpenAI, FakeTriton


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def triton():
    fake = FakeTriton()
    yield fake
    fake.stop()


@pytest.fixture
def openai():
    fake = FakeOpenAI()
    yield fake
    fake.stop()


@pytest.fixture
def fake_client(triton):
    with Client(triton.url) as client:
        yield client


@pytest.fixture
def batch(tmp_path, cli, triton):
    batch = Batch(tmp_path, cli, triton.url)
    batch.give("abc")
    return batch


@pytest.fixture(params=["grpc_url", "http_url", "openai_url"])
def url(request, server):
    """Each way into the real server."""
    return getattr(server, request.param)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `jackstay` in this process."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["jackstay", *map(str, args)])
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Cyclopts application invoked without tokens")
                main()
            status = 0
        except SystemExit as stop:
            status = stop.code or 0
        out, err = capsys.readouterr()
        return (
            Outcome(1, out, err + status) if isinstance(status, str) else Outcome(status, out, err)
        )

    return run
