"""Deaths, hangs and signals, on real Triton."""

import json
import shutil
import signal
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from jackstay.client import Client
from jackstay.errors import JackstayError, ServerError, UnavailableError
from jackstay.launch import supervisor
from tests.launch.traces import ENDLESS, Traces, eventually, occupying, start_requests, status_of

FAULTS = {
    ("runtime", "dies"): "process died",
    ("triton", "dies"): "Triton was ended by signal 9",
    ("gateway", "dies"): "The gateway was ended by signal 9",
    ("runtime", "hangs"): "Triton or its runtime hangs",
    ("triton", "hangs"): "Triton or its runtime hangs",
    ("gateway", "hangs"): "The gateway hangs",
    ("supervisor", "dies"): None,
}


def doors(server):
    return [server.http_url, server.grpc_url, server.openai_url]


@pytest.fixture(scope="module")
def struck(start_tiny):
    """A busy server for each fault, just struck by it. They run side by side to share the waits."""
    with ExitStack() as stack:
        servers = {}
        for victim, fate in FAULTS:
            patience = ["--hang-timeout-s=5"] if fate == "hangs" else []
            servers[victim, fate] = stack.enter_context(start_tiny(*patience, wait=False))
        for server in servers.values():
            server.wait_for("Try it:")
        scenes = {}
        for (victim, fate), server in servers.items():
            traces = Traces(server.process.pid)
            assert traces.shared_memory
            requests = start_requests(server, doors(server), num_tokens=ENDLESS)
            getattr(traces, victim).send_signal(
                signal.SIGKILL if fate == "dies" else signal.SIGSTOP
            )
            scenes[victim, fate] = server, traces, requests
        yield scenes


@pytest.mark.parametrize("fault", FAULTS, ids=" ".join)
def test_a_fault_ends_the_server_and_its_requests_and_leaves_nothing(struck, fault):
    server, traces, requests = struck[fault]
    status = server.process.wait()
    if cause := FAULTS[fault]:
        assert status == 1
        assert cause in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
        assert traces.left() == []
    else:
        eventually(lambda: not traces.left())
    assert status_of(f"{server.http_url}/v2/health/ready") is None
    assert status_of(server.openai_url.replace("/v1", "/health")) is None
    for request in requests:
        assert isinstance(request.exception(), JackstayError)


def test_sigterm_lets_requests_finish_and_takes_no_new_ones(start_tiny):
    with start_tiny("--drain-timeout-s=200", "--max-batch-size=1") as server:
        traces = Traces(server.process.pid)
        with occupying(server):
            requests = start_requests(server, doors(server), num_tokens=20)
            server.process.terminate()
            server.wait_for("Stopping")
            server.process.terminate()  # as `timeout` and `make` do
            eventually(lambda: status_of(server.openai_url.replace("/v1", "/health")) == 503)
            for url in (server.http_url, server.openai_url):
                with Client(url, max_retries=0) as client, pytest.raises(UnavailableError):
                    client.generate("Too late")
            assert not any(request.done() for request in requests)

        assert [request.result().num_output_tokens for request in requests] == [20] * 3
        assert server.process.wait() == 0
        assert traces.left() == []


def test_a_probe_that_raises_goes_on_and_in_the_end_is_a_fault(monkeypatch):
    monkeypatch.setattr(supervisor, "_PROBE_INTERVAL_S", 0.001)
    outcomes = [KeyError("once"), None, ServerError("stuck")]

    def check():
        if outcome := outcomes.pop(0) if outcomes else KeyError("always"):
            raise outcome

    faults = [supervisor.probe_until_fault("It", check, 0.01, threading.Event()) for _ in range(2)]
    assert list(map(str, faults)) == [
        "stuck",
        "It has failed its probes for 0.01 s: KeyError('always')",
    ]


def test_ctrl_c_while_loading_leaves_nothing(start_tiny):
    with start_tiny(wait=False) as server:

        def loading():
            with suppress(LookupError, psutil.Error):
                return (traces := Traces(server.process.pid)).shared_memory and traces

        traces = eventually(loading)
        server.process.send_signal(signal.SIGINT)
        server.process.wait()
        assert traces.left() == []
        assert "Traceback" not in server.log


def test_a_failed_load_shows_its_cause(start_server, tiny_model, tiny_env, tmp_path, own_tmpdir):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["model"]["merges"].append(["no such", "pieces"])
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with start_server(model, "--backend=cpu", env=tiny_env | own_tmpdir, wait=False) as server:
        assert server.process.wait() == 1
        assert "no such" in server.log.rpartition("\nerror: ")[2]
        assert "Ready" not in server.log
    assert not list(tmp_path.parent.glob("run*/jackstay-server-*"))
