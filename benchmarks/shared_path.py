"""What the request's path costs: a runtime that takes no time, against a model that does nothing.

Both run in one Triton and take turns. jackstay is called by both its names, of which `ensemble` is
one process further away. The client shares the machine, so it does the least it can: one gRPC
stream, and a request that is serialized once.

    python -m benchmarks.shared_path
"""

import json
import queue
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import cyclopts
import grpc
from tritonclient.grpc import service_pb2

from benchmarks.server_load import LocalServer, serve_repository, write_model_file, write_with_model
from jackstay.client.transports.triton_grpc import encode_request
from jackstay.config import Deployment
from jackstay.models.sources import fetch_checkpoint
from jackstay.types import MODEL_NAMES, Request

MIN_REQUEST_RATIO = 0.4
MIN_TOKEN_RATIO = 3
NUM_STREAMED_TOKENS = 128

PROMPT = (
    "Label this review. The parcel came two days before the date that the shop had promised, "
    "packed with care, though the courier left it out in the rain."
)
SCHEMA = {
    "type": "object",
    "properties": {
        "sentiment": {"enum": ["positive", "negative", "neutral"]},
        "topic": {"type": "string", "maxLength": 40},
        "stars": {"type": "integer", "minimum": 1, "maximum": 5},
        "is_urgent": {"type": "boolean"},
    },
    "required": ["sentiment", "topic", "stars", "is_urgent"],
}
DO_NOTHING_CONFIG = """
backend: "python"
max_batch_size: 64
model_transaction_policy { decoupled: true }
instance_group [{ count: 1 kind: KIND_CPU }]
dynamic_batching {}
input [
  { name: "text_input" data_type: TYPE_STRING dims: [1] },
  { name: "max_tokens" data_type: TYPE_INT32 dims: [1] }
]
output [{ name: "text_output" data_type: TYPE_STRING dims: [-1] }]
"""


@dataclass
class Case:
    name: str
    model: str
    request: Request
    units_per_request: int = 1


def make_cases() -> list[tuple[Case, list[Case], float]]:
    """Each baseline, the cases that are compared with it, and the ratio that they must reach."""
    free = Request(text_input=PROMPT, max_tokens=64)
    guide = {
        "guided_decoding_guide_type": "json_schema",
        "guided_decoding_guide": json.dumps(SCHEMA),
    }
    chat = {"text_input": None, "messages": json.dumps([{"role": "user", "content": PROMPT}])}
    whole = {
        "free": free,
        "guided": free.model_copy(update=guide),
        "guided chat": free.model_copy(update=guide | chat),
    }
    count = NUM_STREAMED_TOKENS
    echoes = Request(text_input="word", max_tokens=count)
    streamed = Request(text_input=PROMPT, max_tokens=count, stream=True)
    return [
        (
            Case("do-nothing requests", "do_nothing", Request(text_input=PROMPT, max_tokens=1)),
            [
                Case(f"{name}, {model}", model, request)
                for name, request in whole.items()
                for model in MODEL_NAMES
            ],
            MIN_REQUEST_RATIO,
        ),
        (
            Case("do-nothing streamed responses", "do_nothing", echoes, count),
            [Case(f"streamed tokens, {model}", model, streamed, count) for model in MODEL_NAMES],
            MIN_TOKEN_RATIO,
        ),
    ]


def measure(server: LocalServer, case: Case, in_flight: int, seconds: float) -> tuple[float, float]:
    """Units a second, and the server's processor time for one."""
    message = encode_request(case.request, case.model)
    message.parameters["triton_enable_empty_final_response"].bool_param = True
    payload = message.SerializeToString()
    outgoing: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    for _ in range(in_flight):
        outgoing.put(payload)
    with grpc.insecure_channel(server.grpc_url.removeprefix("grpc://")) as channel:
        infer = channel.stream_stream(
            "/inference.GRPCInferenceService/ModelStreamInfer",
            response_deserializer=service_pb2.ModelStreamInferResponse.FromString,
        )
        num_done, start, start_cpu_s = 0, time.perf_counter(), server.read_cpu_s()
        for response in infer(iter(outgoing.get, None), timeout=seconds + 60):
            if response.error_message:
                outgoing.put(None)
                raise RuntimeError(response.error_message)
            if response.infer_response.parameters["triton_final_response"].bool_param:
                num_done += 1
                outgoing.put(payload if time.perf_counter() < start + seconds else None)
        elapsed_s, cpu_s = time.perf_counter() - start, server.read_cpu_s() - start_cpu_s
    num_units = num_done * case.units_per_request
    return num_units / elapsed_s, cpu_s / num_units


def write_models(model: str, repository: Path) -> None:
    folder = fetch_checkpoint(model, weights=False).folder
    deployment = Deployment(model=model, backend="cpu", checkpoint_dir=folder, max_seq_len=2048)
    write_with_model(deployment, repository, "benchmarks.shared_path_models:SharedPathModel")
    write_model_file(repository, "do_nothing", "benchmarks.shared_path_models:DoNothingModel")
    (repository / "do_nothing/config.pbtxt").write_text(DO_NOTHING_CONFIG)


def main(
    model: str = "smollm2-135m", in_flight: int = 256, rounds: int = 5, seconds: float = 2
) -> None:
    """Print each case's median rate at saturation, and exit with 1 if one misses its ratio."""
    groups = make_cases()
    cases = [case for baseline, others, _ in groups for case in (baseline, *others)]
    samples: dict[str, list[tuple[float, float]]] = {case.name: [] for case in cases}
    with tempfile.TemporaryDirectory() as scratch:
        write_models(model, Path(scratch))
        with serve_repository(Path(scratch)) as server:
            for case in cases:
                measure(server, case, in_flight, seconds / 10)
            for case in cases * rounds:
                samples[case.name].append(measure(server, case, in_flight, seconds))
    medians = {
        name: [statistics.median(column) for column in zip(*rows, strict=True)]
        for name, rows in samples.items()
    }
    print(f"{'':34} {'per second':>10} {'server CPU':>12} {'ratio':>6} {'target':>6}")
    is_met = True
    for baseline, others, target in groups:
        for case in (baseline, *others):
            rate, cpu_s = medians[case.name]
            ratio = rate / medians[baseline.name][0]
            verdict = "" if case is baseline else f" {ratio:6.2f} {target:6.2f}"
            print(f"{case.name:34} {rate:10.0f} {cpu_s * 1e6:9.0f} µs{verdict}")
            is_met &= case is baseline or ratio >= target
    sys.exit(not is_met)


if __name__ == "__main__":
    cyclopts.run(main)
