"""`jackstay serve` as a user meets it."""

import json
import re
import socket
import subprocess

import httpx
import pytest

from jackstay.errors import SetupError
from jackstay.launch.network import resolve_ports
from jackstay.launch.options import ServerOptions
from jackstay.launch.workspace import open_workspace, sweep_workspaces
from tests.launch.traces import Traces
from tests.servers import free_ports, port_flags, run_jackstay


def test_it_prints_its_urls_limits_and_a_curl_line_that_works(server):
    for url in (server.http_url, server.grpc_url, server.openai_url, server.metrics_url):
        assert url in server.log
    assert "64 sequences at once, of 8192 tokens; prompts of 8191" in server.log
    curl = re.search(r"^  (curl .*)$", server.log, re.MULTILINE)[1]
    reply = json.loads(subprocess.check_output(curl, shell=True))
    assert re.fullmatch(r"\d{4}", reply["text_output"])


def test_it_listens_on_loopback_alone(server):
    listening = {
        (connection.laddr.ip.removeprefix("::ffff:"), connection.laddr.port)
        for process in Traces(server.process.pid).processes
        for connection in process.net_connections()
        if connection.status == "LISTEN"
    }
    assert listening == {("127.0.0.1", port) for port in server.ports}


def test_the_supervisor_loads_no_model_library(server):
    files = [region.path for region in Traces(server.process.pid).supervisor.memory_maps()]
    assert [path for path in files if re.search("libtorch|tokenizers|libopenvino", path)] == []


@pytest.mark.parametrize("name", ["smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_the_openai_api_knows_the_alias_and_the_hub_id(server, name):
    body = {"model": name, "prompt": "Hi", "max_tokens": 1}
    assert httpx.post(f"{server.openai_url}/completions", json=body, timeout=60).status_code == 200


def test_a_busy_port_is_named_before_the_model_is_looked_at():
    ports = free_ports(4)
    with socket.create_server(("127.0.0.1", ports[1])):
        result = run_jackstay("serve", "no-such-model", *port_flags(ports))
    assert result.returncode == 1
    assert f"Port {ports[1]} is in use. Choose another with --grpc-port" in result.stderr


def test_port_zero_is_a_free_port_and_a_name_becomes_an_address():
    zeros = dict.fromkeys(ServerOptions().ports, 0)
    options = resolve_ports(ServerOptions(host="localhost", **zeros))
    assert options.host == "127.0.0.1"
    assert len(set(options.ports.values()) - {0}) == 4


@pytest.mark.parametrize("name", ["my files", "long" * 20])
def test_a_tmpdir_that_triton_could_not_use_is_passed_over(tmp_path_factory, monkeypatch, name):
    (folder := tmp_path_factory.mktemp("t") / name).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    with open_workspace() as workspace:
        assert name not in str(workspace.folder)
        assert workspace.folder in [each.folder for each in sweep_workspaces()]


def test_one_port_cannot_serve_twice():
    (port,) = free_ports(1)
    with pytest.raises(SetupError, match="--http-port and --openai-port are both"):
        resolve_ports(ServerOptions(http_port=port, grpc_port=0, metrics_port=0, openai_port=port))
