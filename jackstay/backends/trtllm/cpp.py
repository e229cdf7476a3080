"""The `cpp` backend: Triton's C++ `tensorrt_llm` model, called through this Triton's gRPC port.

Not through BLS: concurrent calls to a decoupled model deadlock the Python backend, whose response
iterator takes its mutex and the GIL in one order while `exec` takes them in the other.
"""

import argparse
import itertools
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import cached_property, partial
from typing import Any

import psutil
from tritonclient.grpc import service_pb2

from jackstay.backends.trtllm.driver import Order
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.runtime import TensorRTRuntime
from jackstay.config import Deployment
from jackstay.core.runtime import Update
from jackstay.errors import RequestError, ServerError, SetupError
from jackstay.models.tokenizer import Tokenizer
from jackstay.triton_wire import InferChannel, add_input, read_outputs
from jackstay.types import TOKEN_MODEL_NAME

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
    driver = CppDriver(find_grpc_address(_read_triton_command()))
    runtime = TensorRTRuntime(driver, deployment, tokenizer)
    return runtime.within(EngineConfig.read(deployment.engine_dir))


def _read_triton_command() -> list[str]:
    for ancestor in psutil.Process().parents():
        command = ancestor.cmdline()
        if any(word.startswith(("--model-repo", "--model-store")) for word in command):
            return command
    raise SetupError("The cpp backend runs only in `tritonserver`. Use `--backend python`.")


def find_grpc_address(triton_command: list[str]) -> str:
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
    if flags.grpc_address.startswith("unix:"):  # Triton adds the port to a socket's path too.
        return f"{flags.grpc_address}:{flags.grpc_port}"
    host = flags.grpc_address.strip("[]")
    host = _LOOPBACK_OF.get(host, host)
    return f"[{host}]:{flags.grpc_port}" if ":" in host else f"{host}:{flags.grpc_port}"


class CppDriver:
    def __init__(self, address: str) -> None:
        self._address = address

    @cached_property
    def _triton(self) -> InferChannel:
        """Opened by the first request, on the event loop that serves them all."""
        return InferChannel(self._address)

    async def run(self, order: Order) -> AsyncGenerator[Update, None]:
        num_tokens = 0
        async with aclosing(self._triton.infer(_encode(order))) as messages:
            async for message in messages:
                if message.error_message:
                    raise ServerError(message.error_message)
                response = message.infer_response
                update = Update(_read_tokens(response))
                num_tokens += len(update.token_ids)
                if response.parameters["triton_final_response"].bool_param:
                    # The backend gives no reason, but only an end token stops it short.
                    update.finish_reason = "stop" if num_tokens < order.max_tokens else "length"
                yield update
                if update.finish_reason:
                    return
        raise ServerError(f"{TOKEN_MODEL_NAME} broke off its reply.")

    def is_alive(self) -> bool:
        """The C++ backend lives in Triton's process, and we do not outlive that."""
        return True

    def close(self) -> None:
        """The channel ends with the process."""


def _encode(order: Order) -> Any:
    if "min_p" in order.sampling:
        raise RequestError("The cpp backend has no `min_p`. Use `top_p`, or `--backend python`.")
    message = service_pb2.ModelInferRequest(model_name=TOKEN_MODEL_NAME)
    message.parameters["triton_enable_empty_final_response"].bool_param = True
    message.outputs.add(name="output_ids")
    message.outputs.add(name="sequence_length")
    add = partial(add_input, message)
    add("input_ids", "INT32", order.prompt)
    add("input_lengths", "INT32", [len(order.prompt)])
    add("request_output_len", "INT32", [order.max_tokens])
    add("streaming", "BOOL", [order.stream])
    add("exclude_input_in_output", "BOOL", [True])
    if order.end_id is not None:
        add("end_id", "INT32", [order.end_id])
    for name, words in ("stop_words_list", order.stop_words), ("bad_words_list", order.bad_words):
        if words:
            add(name, "INT32", _join_words(words), rows=2)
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
    lists = read_outputs(response)
    return lists["output_ids"][: lists["sequence_length"][0]] if lists else []


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "on", "1")
