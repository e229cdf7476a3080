"""Triton's HTTP routes as the gateway serves them, beside those of a bare `tritonserver`."""

import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.http as triton

from jackstay.client import Client
from jackstay.launch.options import ServerOptions
from jackstay.launch.serve import plan_launch
from jackstay.launch.triton import Triton
from jackstay.launch.workspace import Workspace, open_workspace
from jackstay.types import MODEL_NAMES
from tests.gateway.conftest import write_scripted
from tests.launch.traces import eventually, status_of
from tests.server.front_door import HTTP, post, url
from tests.servers import free_ports

FIRST_CONFIG = Path(__file__).with_name("config_0_1_0.pbtxt")
"""What jackstay 0.1.0 wrote for `ensemble`."""


@pytest.fixture(scope="module")
def stored_repository(qwen_tokenizer, tmp_path_factory):
    folder = write_scripted(qwen_tokenizer, tmp_path_factory.mktemp("stored"))
    for model in MODEL_NAMES:
        config = FIRST_CONFIG.read_text().replace('name: "ensemble"', f'name: "{model}"')
        (folder / model / "config.pbtxt").write_text(config)
    return folder


@pytest.fixture(scope="module")
def bare(stored_repository):
    http, grpc = free_ports(2)
    program = Triton.find()
    with open_workspace() as workspace:
        backends = program.link_backends(workspace.folder / "backends")
        command = [program.program, f"--model-repository={stored_repository}", "--log-info=false"]
        command += [f"--backend-directory={backends}", "--allow-metrics=false"]
        command += [f"--backend-config=python,shm-region-prefix-name={workspace.name}_"]
        command += ["--http-address=127.0.0.1", f"--http-port={http}"]
        command += ["--grpc-address=127.0.0.1", f"--grpc-port={grpc}"]
        process = subprocess.Popen(command, env=program.environment(), start_new_session=True)
        workspace.adopt([process.pid])
        server = SimpleNamespace(
            http_url=f"http://127.0.0.1:{http}",
            grpc_url=f"grpc://127.0.0.1:{grpc}",
            regions=lambda: list(Path("/dev/shm").glob(f"{workspace.name}_*")),
        )
        eventually(lambda: process.poll() is not None or status_of(url(server, "ready")) == 200)
        yield server
    process.wait()


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize(
    "body",
    [
        {"text_input": "say hé", "id": "7", "temperature": 1, "stop_words": ["x", "y"]},
        {"text_input": "say hi", "parameters": {"num_return_sequences": 2, "stop_words": ""}},
        {"text_input": "say hi", "cache_salt": "new since 0.1.0", "return_log_probs": False},
        {"text_input": "say hi", "top_p": 2},
        {"text_input": "say hi", "max_token": 2},
    ],
)
def test_replies_are_those_of_triton_itself(keyless, bare, model, body):
    for route in ("generate", "generate_stream", "versions/1/generate"):
        ours, theirs = (
            HTTP.post(url(server, route, model), json=body) for server in (keyless, bare)
        )
        assert ours.status_code == theirs.status_code
        assert json.loads(ours.text.removeprefix("data: ")) == json.loads(
            theirs.text.removeprefix("data: ")
        )


@pytest.mark.parametrize(
    "path", ["health/live", "models/ensemble/ready", "models/nothing", "models/ensemble/generate"]
)
def test_other_routes_are_answered_by_triton(keyless, bare, path):
    ours, theirs = (HTTP.get(f"{server.http_url}/v2/{path}") for server in (keyless, bare))
    assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text)


def test_a_stored_repository_gains_the_tensors_that_it_lacks(keyless, bare):
    def tensors(server):
        config = HTTP.get(url(server, "config")).json()
        return [{each["name"]: each for each in config[kind]} for kind in ("input", "output")]

    assert tensors(bare) == tensors(keyless)
    with Client(bare.grpc_url) as client:
        assert client.generate("say hi", raw=True) == "hi"


def test_the_launcher_lets_only_a_stored_repository_complete_its_configs(
    stored_repository, repository, tmp_path
):
    options = ServerOptions(**dict.fromkeys(ServerOptions().ports, 0))
    for folder in (stored_repository, repository):
        command = plan_launch(folder, options).triton_command(Workspace(tmp_path), None)
        assert ("--disable-auto-complete-config" in command) == (folder == repository)


def test_under_a_bare_triton_shared_memory_is_private_too(bare):
    assert [region.stat().st_mode & 0o777 for region in bare.regions()] == [0o600] * 2


def test_under_a_bare_triton_a_key_that_is_not_utf8_is_refused_like_any_other(bare):
    response = HTTP.post(url(bare, "generate"), content=b'{"text_input": "Hi", "caf\xe9": 1}')
    assert "[invalid_request] `caf" in response.json()["error"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not JSON"),
        (b'{"caf\xe9": 1}', "not JSON"),
        (b'{"text_input": "\\ud800"}', "not JSON"),
        (b"[]", "must be a JSON object"),
        (b"{}", "`text_input` or `messages`"),
        (b'{"guided_decoding_guide": {"type": "object"}}', "JSON inside a string"),
        (b'{"max_tokens": 1.5}', "`max_tokens` must be a whole number"),
        (b'{"max_tokens": true}', "`max_tokens` must be a whole number"),
        (b'{"seed": -1}', "`seed` is out of range"),
        (b'{"top_p": 1e300}', "`top_p` is out of range"),
        (b'{"top_k": 1, "parameters": {"top_k": 2}}', "`top_k` is given twice"),
    ],
)
def test_a_malformed_body_is_a_400_that_names_the_cause(keyless, body, cause):
    response = HTTP.post(url(keyless, "generate"), content=body)
    assert response.status_code == 400
    assert re.match(rf"\[invalid_request\] .*{cause}", response.json()["error"])


def test_generate_gives_one_whole_reply_even_with_stream_or_nulls(keyless):
    answer = post(
        keyless, {"text_input": "say 7777", "stream": True, "seed": None, "bad_words": []}
    )
    assert (answer.status, answer.text) == (200, "7777")


@pytest.mark.parametrize("model", MODEL_NAMES)
@pytest.mark.parametrize("is_binary", [False, True])
def test_tritons_http_client_gets_a_whole_reply(keyless, model, is_binary):
    inputs = [
        triton.InferInput(name, [1, 1], datatype).set_data_from_numpy(
            np.array([[value]], kind), is_binary
        )
        for name, datatype, kind, value in [
            ("text_input", "BYTES", object, "say héllo"),
            ("num_return_sequences", "INT32", np.int32, 2),
            ("stream", "BOOL", bool, True),
        ]
    ]
    named = [
        triton.InferRequestedOutput(name, is_binary) for name in ("text_output", "sequence_index")
    ]
    with triton.InferenceServerClient(keyless.http_url.removeprefix("http://")) as client:
        assert client.get_model_metadata(model)["name"] == model
        for outputs in (named, None):
            result = client.infer(model, inputs, outputs=outputs, request_id="7")
            texts = result.as_numpy("text_output").tolist()
            assert texts in (["héllo".encode()] * 2, ["héllo"] * 2)
            assert result.as_numpy("sequence_index").tolist() == [[0], [1]]
            assert result.get_response()["id"] == "7"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "prompt"}, "Did you mean `text_input`"),
        ({"datatype": "INT32"}, "must have the datatype BYTES"),
        ({"shape": [1, 2]}, "unexpected shape"),
        ({"data": [["a"], ["b"]]}, "text_input"),
        ({"parameters": {"binary_data_size": 9}}, "do not add up"),
        ({"parameters": {"shared_memory_region": "r"}}, "shared_memory_region"),
    ],
)
def test_a_malformed_tensor_is_a_400_that_names_the_cause(keyless, changes, cause):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["say hi"]}
    response = HTTP.post(url(keyless, "infer"), json={"inputs": [tensor | changes]})
    assert (response.status_code, cause in response.json()["error"]) == (400, True), response.text
