"""NVIDIA's guided decoding walkthrough, on jackstay's scripts. `launch` types the first steps."""

import json
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import httpx
import pytest

from jackstay.client import Client
from jackstay.errors import JackstayError
from jackstay.models.tokenizer import Tokenizer
from tests.gpu.chain import type_in
from tests.gpu.pupil import QUESTION

SCHEMA = (
    '{"properties": {"answer": {"title": "Answer", "type": "integer"}}, "required": ["answer"], '
    '"title": "Answer", "type": "object"}'
)
TYPE, GUIDE = "--guided-decoding-guide-type", "--guided-decoding-guide"
ANSWERS = {
    "": " 2025, of course",
    f"{TYPE} json": "[2025]",
    f"{TYPE} json_schema {GUIDE} '{SCHEMA}'": '{"answer": 2025}',
    rf"{TYPE} regex {GUIDE} '\d+'": "2025",
    f"{TYPE} ebnf_grammar {GUIDE} 'root ::= [0-9]+'": "2025",
}
CHAINS = ["cpp-1", "cpp-2", "python-2", "cpu-1"]


@pytest.mark.parametrize("chain", CHAINS)
def test_the_grpc_client_with_each_guide_type(launch, chain):
    line = (
        f'python3 client/end_to_end_grpc_client.py -p "{QUESTION}" -o 30 --exclude-input-in-output '
        f"--verbose --model-name ensemble -u {launch(chain).grpc_url.removeprefix('grpc://')}"
    )
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda flags: type_in(f"{line} {flags}").stdout, ANSWERS)
    assert list(outputs) == [f"0: {answer}\n" for answer in ANSWERS.values()]


@pytest.mark.parametrize("chain", CHAINS)
def test_curl(launch, pupil, chain):
    end_id = Tokenizer(pupil).end_token_ids[0]
    body = {"text_input": QUESTION, "max_tokens": 20, "bad_words": "", "stop_words": ""}
    body |= {"pad_id": end_id, "end_id": end_id, "guided_decoding_guide_type": "json"}
    url = f"{launch(chain).http_url}/v2/models/ensemble/generate"
    reply = type_in(f"curl -X POST {url} -d {shlex.quote(json.dumps(body))}").stdout
    assert json.loads(reply)["text_output"] == "[2025]"


@pytest.mark.parametrize("name", ["tensorrt_llm", "tensorrt_llm\0"])
def test_clients_cannot_reach_the_token_level_model(launch, name):
    server = launch("cpp-1")
    for route in ("generate", "generate_stream", "infer", "versions/1/generate"):
        response = httpx.post(f"{server.http_url}/v2/models/{quote(name)}/{route}", json={})
        assert response.status_code == (404 if "\0" in name else 403)
    with (
        Client(server.grpc_url, model=name) as client,
        pytest.raises(JackstayError, match="closed"),
    ):
        client.generate("Hi")


def test_one_rank_needs_no_mpirun(launch):
    server = launch("cpp-1")
    assert "--world_size 1" in server.launch_line
    assert server.standins.events("mpirun") == []


@pytest.mark.parametrize(
    ("chain", "worker_model"), [("cpp-2", "tensorrt_llm"), ("python-2", "tensorrt_llm_bls")]
)
def test_two_ranks_are_launched_with_one_listening(launch, chain, worker_model):
    server = launch(chain)
    assert "--world_size 2" in server.launch_line
    (mpirun,) = server.standins.events("mpirun")
    leader, worker = mpirun["ranks"]
    assert mpirun["settings"]["OMPI_MCA_hwloc_base_binding_policy"] == "none"
    assert "--model-control-mode=explicit" not in leader
    assert [flag for flag in worker if flag.startswith("--load-model")] == [
        f"--load-model={worker_model}"
    ]
    assert {"--allow-http=false", "--allow-grpc=false", "--allow-metrics=false"} <= set(worker)
    assert sorted(event["rank"] for event in server.standins.events("executor")) == [0, 1]


def test_two_ranks_are_converted_and_built_once_for_both_backends(launch):
    machines = [launch(chain).standins for chain in ("cpp-2", "python-2")]
    conversions = [event for machine in machines for event in machine.events("convert")]
    assert [(event["rank"], event["tp_size"]) for event in conversions] == [(0, 2), (1, 2)]
    (build,) = [event for machine in machines for event in machine.events("build")]
    assert (build["workers"], build["use_paged_context_fmha"]) == (2, "enable")


def test_pytorch_spreads_over_gpus_by_itself(launch):
    standins = launch("pytorch-2").standins
    assert [event["tensor_parallel_size"] for event in standins.events("llm")] == [2]
    assert standins.events("mpirun") == standins.events("build") == []


def test_a_gpu_that_fails_ends_the_server(launch):
    server = launch("cpp-2")
    launch.forget("cpp-2")
    server.standins.set_fault("error")
    while server.is_up() or "illegal memory access" not in server.log_file.read_text():
        time.sleep(0.1)
