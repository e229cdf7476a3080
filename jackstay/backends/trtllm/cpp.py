"""The `cpp` backend: Triton's C++ `tensorrt_llm` model, called through this Triton's gRPC port.

Not through BLS: concurrent calls to a decoupled model deadlock the Python backend, whose response
iterator takes its mutex and the GIL in one order while `exec` takes them in the other.
"""

import argparse
import itertools
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import psutil
from tritonclient.grpc import service_pb2

from jackstay.backends.trtllm.driver import Order
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.runtime import TensorRTRuntime
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.triton_grpc import TritonGrpc, pack, unpack
from jackstay.config import Deployment
from jackstay.core.runtime import Update
from jackstay.errors import RequestError, ServerError, SetupError
from jackstay.models.tokenizer import Tokenizer

MODEL_NAME = "tensorrt_llm"

_SAMPLING_TENSORS = {
    "temperature": ("temperature", "FP32"),
    "top_k": ("runtime_top_k", "INT32"),
    "top_p": ("runtime_top_p", "FP32"),
    "seed": ("seed", "UINT64"),
    "repetition_penalty": ("repetition_penalty", "FP32"),
    "presence_penalty": ("presence_penalty", "FP32"),
    "frequency_penalty": ("frequency_penalty", "FP32"),
}
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTRuntime:
    assert deployment.engine_dir
    driver = CppDriver(find_grpc_url(_read_triton_command()))
    runtime = TensorRTRuntime(driver, deployment, tokenizer)
    return runtime.within(EngineConfig.read(deployment.engine_dir))


def _read_triton_command() -> list[str]:
    for ancestor in psutil.Process().parents():
        command = ancestor.cmdline()
        if any(word.startswith(("--model-repo", "--model-store")) for word in command):
            return command
    raise SetupError("The cpp backend runs only in `tritonserver`. Use `--backend python`.")


def find_grpc_url(triton_command: list[str]) -> str:
    """Read from its own command line, Triton's address is right whoever launched it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--grpc-address", default="0.0.0.0")
    parser.add_argument("--grpc-port", default="8001")
    parser.add_argument("--allow-grpc", default="true", type=_is_true)
    parser.add_argument("--grpc-use-ssl", default="false", type=_is_true)
    flags, _ = parser.parse_known_args(triton_command[1:])
    if flags.grpc_use_ssl or not flags.allow_grpc:
        raise SetupError(
            "The cpp backend needs Triton's gRPC port, without TLS. Drop --allow-grpc and "
            "--grpc-use-ssl (a proxy can add TLS), or use `--backend python`."
        )
    host = flags.grpc_address.strip("[]")
    host = _LOOPBACK_OF.get(host, host)
    return (
        f"grpc://[{host}]:{flags.grpc_port}" if ":" in host else f"grpc://{host}:{flags.grpc_port}"
    )


class CppDriver:
    def __init__(self, url: str) -> None:
        self._triton = TritonGrpc(Endpoint.resolve(url, None, None), MODEL_NAME)

    async def run(self, order: Order) -> AsyncGenerator[Update, None]:
        num_tokens = 0
        async with aclosing(self._triton.infer(_encode(order))) as responses:
            async for response in responses:
                update = Update(_read_tokens(response))
                num_tokens += len(update.token_ids)
                if response.parameters["triton_final_response"].bool_param:
                    # The backend gives no reason, but only an end token stops it short.
                    update.finish_reason = "stop" if num_tokens < order.max_tokens else "length"
                yield update
                if update.finish_reason:
                    return
        raise ServerError(f"{MODEL_NAME} broke off its reply.")

    def is_alive(self) -> bool:
        """The C++ backend lives in Triton's process, and we do not outlive that."""
        return True

    def close(self) -> None:
        """The channel ends with the process."""


def _encode(order: Order) -> Any:
    if "min_p" in order.sampling:
        raise RequestError("The cpp backend has no `min_p`. Use `top_p`, or `--backend python`.")
    message = service_pb2.ModelInferRequest(model_name=MODEL_NAME)
    message.parameters["triton_enable_empty_final_response"].bool_param = True
    message.outputs.add(name="output_ids")
    message.outputs.add(name="sequence_length")

    def add(name: str, datatype: str, values: list[Any], *rows: int) -> None:
        shape = (1, *rows, len(values) // math.prod(rows))
        message.inputs.add(name=name, datatype=datatype, shape=shape)
        message.raw_input_contents.append(pack(datatype, values))

    add("input_ids", "INT32", order.prompt)
    add("input_lengths", "INT32", [len(order.prompt)])
    add("request_output_len", "INT32", [order.max_tokens])
    add("streaming", "BOOL", [order.stream])
    add("exclude_input_in_output", "BOOL", [True])
    if order.end_id is not None:
        add("end_id", "INT32", [order.end_id])
    for name, words in ("stop_words_list", order.stop_words), ("bad_words_list", order.bad_words):
        if words:
            add(name, "INT32", _join_words(words), 2)
    for keyword, tensor in _SAMPLING_TENSORS.items():
        if keyword in order.sampling:
            add(*tensor, [order.sampling[keyword]])
    if order.grammar is not None:
        add("guided_decoding_guide_type", "BYTES", ["ebnf_grammar"])
        add("guided_decoding_guide", "BYTES", [order.grammar])
    return message


def _join_words(words: list[list[int]]) -> list[int]:
    """Two rows of one length: all tokens, then where each word ends, padded with -1."""
    tokens = list(itertools.chain(*words))
    ends = list(itertools.accumulate(map(len, words)))
    return tokens + ends + [-1] * (len(tokens) - len(ends))


def _read_tokens(response: Any) -> list[int]:
    outputs = zip(response.outputs, response.raw_output_contents, strict=True)
    lists = {tensor.name: unpack("INT32", raw) for tensor, raw in outputs}
    return lists["output_ids"][: lists["sequence_length"][0]] if lists else []


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "on", "1")
