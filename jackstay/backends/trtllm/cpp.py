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

from jackstay.backends.trtllm.driver import ExecutorRequest, add_engine_logprobs
from jackstay.backends.trtllm.engine_config import EngineConfig
from jackstay.backends.trtllm.features import ENGINE_FEATURES, Features
from jackstay.backends.trtllm.runtime import TensorRTEngineRuntime
from jackstay.config import Deployment
from jackstay.core.runtime import Update
from jackstay.errors import ServerError, SetupError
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
    "beam_width": ("beam_width", "INT32"),
    "length_penalty": ("len_penalty", "FP32"),
    "early_stopping": ("early_stopping", "INT32"),
}
_FEATURES = Features("The cpp backend", ENGINE_FEATURES)
_OLDER_FEATURES = Features(
    "Until `jackstay repo` writes it again, this cpp repository", ENGINE_FEATURES - {"logprobs"}
)
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def load(deployment: Deployment, tokenizer: Tokenizer) -> TensorRTEngineRuntime:
    assert deployment.engine_dir
    engine = EngineConfig.read(deployment.engine_dir)
    features = _OLDER_FEATURES if deployment.normalizes_logprobs else _FEATURES
    driver = CppDriver(find_grpc_address(_read_triton_command()), features, engine.vocab_size)
    return TensorRTEngineRuntime(driver, deployment, tokenizer, engine)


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
    def __init__(self, address: str, features: Features, vocab_size: int) -> None:
        self.features = features
        self._address = address
        self._vocab_size = vocab_size

    @cached_property
    def _triton(self) -> InferChannel:
        """Opened by the first request, on the event loop that serves them all."""
        return InferChannel(self._address)

    async def run(self, request: ExecutorRequest) -> AsyncGenerator[Update, None]:
        num_sent = 0
        async with aclosing(self._triton.infer(_encode(request, self._vocab_size))) as messages:
            async for message in messages:
                if message.error_message:
                    raise ServerError(message.error_message)
                response = message.infer_response
                updates = _read_beams(read_outputs(response), request)
                if response.parameters["triton_final_response"].bool_param:
                    for update in updates:
                        num_tokens = num_sent + len(update.token_ids)
                        update.finish_reason = request.infer_finish_reason(num_tokens)
                        yield update
                    return
                num_sent += len(updates[0].token_ids)
                yield updates[0]
        raise ServerError(f"{TOKEN_MODEL_NAME} broke off its reply.")

    def is_alive(self) -> bool:
        """The C++ backend runs in Triton's process. If that ends, so does ours."""
        return True

    def close(self) -> None:
        """The channel ends with the process."""


def _encode(request: ExecutorRequest, vocab_size: int) -> Any:
    message = service_pb2.ModelInferRequest(model_name=TOKEN_MODEL_NAME)
    message.parameters["triton_enable_empty_final_response"].bool_param = True
    add = partial(add_input, message)
    outputs = ["output_ids", "sequence_length"]
    if request.wants_logprobs:
        outputs += ["output_log_probs", "cum_log_probs"]
        add("return_log_probs", "BOOL", [True])
    for name in outputs:
        message.outputs.add(name=name)
    add("input_ids", "INT32", request.prompt)
    add("input_lengths", "INT32", [len(request.prompt)])
    add("request_output_len", "INT32", [request.max_tokens])
    add("streaming", "BOOL", [request.stream])
    add("exclude_input_in_output", "BOOL", [True])
    if request.end_id is not None:
        add("end_id", "INT32", [request.end_id])
    word_lists = {"stop_words_list": request.stop_words, "bad_words_list": request.bad_words}
    for name, words in word_lists.items():
        if words:
            add(name, "INT32", _join_words(words), rows=2)
    for keyword, tensor in _SAMPLING_TENSORS.items():
        if keyword in request.sampling:
            add(*tensor, [request.sampling[keyword]])
    if request.logit_bias:
        message.inputs.add(name="embedding_bias", datatype="FP32", shape=(1, vocab_size))
        message.raw_input_contents.append(request.make_embedding_bias(vocab_size).tobytes())
    if request.grammar is not None:
        add("guided_decoding_guide_type", "BYTES", ["ebnf_grammar"])
        add("guided_decoding_guide", "BYTES", [request.grammar])
    return message


def _join_words(words: list[list[int]]) -> list[int]:
    """Two rows of one length: all tokens, then where each word ends, padded with -1."""
    tokens = list(itertools.chain(*words))
    ends = list(itertools.accumulate(map(len, words)))
    return tokens + ends + [-1] * (len(tokens) - len(ends))


def _read_beams(outputs: dict[str, list[Any]], request: ExecutorRequest) -> list[Update]:
    """A tensor has one row for each beam, padded to the longest."""
    if not outputs:
        return [Update()]

    def read_row(name: str, beam: int) -> list[Any]:
        width = len(outputs[name]) // request.beam_width
        return outputs[name][beam * width : (beam + 1) * width]

    updates = []
    for beam, length in enumerate(outputs["sequence_length"]):
        update = Update(read_row("output_ids", beam)[:length])
        if request.wants_logprobs:
            row = read_row("output_log_probs", beam)
            logprobs = row[:length] if request.beam_width > 1 else row
            add_engine_logprobs(update, request, logprobs, outputs["cum_log_probs"][beam])
        updates.append(update)
    return updates


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "on", "1")
