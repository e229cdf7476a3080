"""The API key and the administrative endpoints, on real Triton."""

import os
import re
import subprocess

import httpx
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from jackstay.client import Client
from jackstay.errors import AuthenticationError, SetupError
from jackstay.guides import Guide
from jackstay.launch.access import check_exposure
from jackstay.launch.options import ServerOptions
from tests.launch.traces import Traces, status_of
from tests.servers import port_flags, run_jackstay

# With characters that a shell acts on.
KEY = "k3y:with=odd,$(characters)'"
OTHER_KEY = "another-teams-key"
PROMPT = "a confidential prompt"
ADMIN_CALLS = [
    ("POST", "/v2/repository/index"),
    ("POST", "/v2/repository/models/ensemble/unload"),
    ("GET", "/v2/systemsharedmemory/status"),
    ("GET", "/v2/cudasharedmemory/status"),
    ("GET", "/v2/logging"),
    ("GET", "/v2/trace/setting"),
    ("GET", "/v2/models/ensemble/trace/setting"),
]


@pytest.fixture(scope="module")
def key_env(tmp_path_factory):
    file = tmp_path_factory.mktemp("key") / "key"
    file.write_text(f"\n{KEY}\n\n{OTHER_KEY}\r\n")
    return {"JACKSTAY_API_KEY_FILE": os.path.relpath(file)}


@pytest.fixture(scope="module")
def guarded(start_tiny, key_env):
    with start_tiny("--verbose", env=key_env) as server:
        yield server


@pytest.mark.parametrize("door", ["http_url", "grpc_url", "openai_url"])
def test_inference_needs_the_key(guarded, door):
    url = getattr(guarded, door)
    for wrong in ("", "wrong", KEY[:-1], f"{KEY}x", "*" * len(KEY)):
        with Client(url, api_key=wrong) as client, pytest.raises(AuthenticationError):
            client.generate(PROMPT, max_tokens=1)
    for key in (KEY, OTHER_KEY):
        with Client(url, api_key=key) as client:
            assert client.generate(PROMPT, Guide.choice(["a", "b"])) in ("a", "b")


@pytest.mark.parametrize("door", ["http_url", "grpc_url", "openai_url"])
def test_keys_share_no_prefix_even_with_the_same_salt(guarded, door):
    def num_cached(key):
        with Client(getattr(guarded, door), api_key=key) as client:
            return client.reply(PROMPT * 20, max_tokens=1, cache_salt=door).num_cached_tokens

    assert [num_cached(key) > 0 for key in (KEY, OTHER_KEY, KEY)] == [False, False, True]


def test_health_and_metrics_need_no_key(guarded):
    for path in ("/v2/health/live", "/v2/health/ready", "/v2/models/ensemble/ready"):
        assert status_of(guarded.http_url + path) == 200
    assert status_of(guarded.openai_url.replace("/v1", "/health")) == 200
    assert status_of(guarded.metrics_url) == 200
    with triton.InferenceServerClient(guarded.grpc_url.removeprefix("grpc://")) as client:
        assert client.is_server_ready()
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.get_model_config("ensemble")
    for path in ("/v2", "/v2/models/ensemble", "/v2/models/ensemble/config", "/v2/models/stats"):
        assert status_of(guarded.http_url + path) == 401
    assert status_of(f"{guarded.openai_url}/models") == 401


@pytest.mark.parametrize("name", ["server", "guarded"])
def test_admin_endpoints_are_closed_even_to_the_key(request, name):
    server = request.getfixturevalue(name)
    for method, path in ADMIN_CALLS:
        headers = {"authorization": f"Bearer {KEY}"}
        response = httpx.request(method, server.http_url + path, headers=headers, timeout=60)
        assert response.status_code == 403
        assert "--allow-admin" in response.text
    with triton.InferenceServerClient(server.grpc_url.removeprefix("grpc://")) as client:
        for call in (
            client.get_model_repository_index,
            client.get_system_shared_memory_status,
            client.get_log_settings,
            client.get_trace_settings,
        ):
            with pytest.raises(InferenceServerException, match="restricted"):
                call(headers={"triton-grpc-protocol-authorization": f"Bearer {KEY}"})


def test_the_key_and_prompts_stay_out_of_logs_files_and_process_listings(guarded, key_env):
    curl = re.search(r"^  (.*curl .*)$", guarded.log, re.MULTILINE)[1]
    assert b"text_output" in subprocess.check_output(curl, shell=True, env=os.environ | key_env)
    with Client(guarded.openai_url, api_key=KEY) as client:
        client.generate(PROMPT, max_tokens=1)
    traces = Traces(guarded.process.pid)
    listing = " ".join(word for process in traces.processes for word in process.cmdline())
    files = [path.read_text() for path in traces.folder.rglob("*.json")]
    assert "--model-repository" in listing
    assert not set(traces.triton.environ()) & set(key_env)
    for text in (guarded.log, listing, *files):
        assert KEY not in text
        assert OTHER_KEY not in text
        assert PROMPT not in text


def test_only_the_servers_user_can_open_its_shared_memory_and_sockets(guarded):
    traces = Traces(guarded.process.pid)
    assert len(traces.shared_memory) >= 2
    assert {path.stat().st_mode & 0o77 for path in (*traces.shared_memory, traces.folder)} == {0}
    assert not [each for each in traces.triton.net_connections() if each.status == "LISTEN"]


def test_two_servers_share_a_machine(server, guarded):
    ours, theirs = Traces(server.process.pid), Traces(guarded.process.pid)
    assert ours.shared_memory
    assert not set(ours.shared_memory) & set(theirs.shared_memory)
    for each, key in ((server, ""), (guarded, KEY)):
        with Client(each.grpc_url, api_key=key) as client:
            assert client.generate("Pick", Guide.regex("[0-9]")).isdigit()


def test_listening_beyond_loopback_needs_a_key_or_a_flag(monkeypatch):
    result = run_jackstay("serve", "no-such-model", "--host=0.0.0.0", *port_flags([0] * 4))
    assert result.returncode == 1
    assert "--allow-no-key" in result.stderr
    with pytest.raises(SetupError):
        check_exposure(ServerOptions(host="::"))
    check_exposure(ServerOptions(host="::1"))
    check_exposure(ServerOptions(host="0.0.0.0", allow_no_key=True))
    monkeypatch.setenv("JACKSTAY_API_KEY", "key")
    check_exposure(ServerOptions(host="0.0.0.0"))
