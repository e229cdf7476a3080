#!/usr/bin/env python3
"""Send raw prompts to Triton over gRPC, with the flags of NVIDIA's script of this name.

Unlike that script, it is greedy and leaves the prompt out unless told otherwise, and an error
exits non-zero.
"""

import argparse
import asyncio
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from runpy import run_path
from typing import Any

if not find_spec("jackstay"):
    run_path(f"{Path(__file__).resolve().parents[1]}/scripts/setup_venv.py")["enter_venv"]()

from jackstay.client.requests import checked_request
from jackstay.client.transports import Endpoint, Transport
from jackstay.client.transports.triton_grpc import TritonGrpc
from jackstay.errors import JackstayError, RequestError
from jackstay.types import INPUTS, MODEL_NAMES, Output, Request, join_outputs

UNSUPPORTED_FLAGS = (
    "--lora-path",
    "--lora-task-id",
    "--overwrite-output-text",
    "--return-context-logits",
    "--return-generation-logits",
    "--return-perf-metrics",
)


class Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any) -> None:
        parser.error(f"jackstay does not support {self.option_strings[0]}")


def parse_flags() -> argparse.Namespace:
    """A flag whose `dest` is the name of an input tensor becomes that tensor."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("-p", "--prompt", required=True, help="a text, or a JSON array of texts")
    add("-u", "--url", default=os.environ.get("JACKSTAY_URL"), help="default: localhost:8001")
    add("--model-name", choices=MODEL_NAMES, default=MODEL_NAMES[0])
    add("--request-id", default="")
    add("-v", "--verbose", action="store_true", help="no effect: replies are always printed")
    add("--batch-inputs", action="store_true", help="send the prompts as one batch, not in turn")
    add("--check-outputs", action="store_true", help="compare with --expected-outputs")
    add("--expected-outputs", help="a text, or a JSON array with one for each prompt")
    add("-o", "--output-len", dest="max_tokens", type=int, default=100)
    add("-S", "--streaming", dest="stream", action="store_true")
    add("-n", "--num-return-sequences", type=int)
    add("-b", "--beam-width", type=int)
    add("--return-log-probs", action="store_true", default=None)
    add("--exclude-input-in-output", action="store_true", default=None, help="the default")
    add("--include-input-in-output", dest="exclude_input_in_output", action="store_false")
    add("--guided-decoding-guide-type")
    add("--guided-decoding-guide")
    for name in ("temperature", "top-p", "repetition-penalty", "presence-penalty"):
        add(f"--{name}", type=float)
    for name in ("frequency-penalty", "length-penalty"):
        add(f"--{name}", type=float)
    for name in ("top-k", "seed", "end-id", "pad-id"):
        add(f"--{name}", type=int)
    for name in ("stop-words", "bad-words", "embedding-bias-words"):
        add(f"--{name}", nargs="+")
    add("--embedding-bias-weights", nargs="+", type=float)
    for flag in UNSUPPORTED_FLAGS:
        add(flag, nargs="*", action=Refuse, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.check_outputs != (flags.expected_outputs is not None):
        parser.error("--check-outputs and --expected-outputs go together")
    return flags


def read_texts(argument: str) -> list[str]:
    try:
        texts = json.loads(argument)
    except ValueError:
        return [argument]
    is_list = isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)
    return texts if is_list else [argument]


async def ask(transport: Transport, index: int, request: Request) -> list[str]:
    pieces: list[Output] = []
    is_live = bool(request.stream) and request.num_sequences == 1
    async for response in transport.send(request):
        for piece in response:
            if is_live:
                label = "" if pieces else f"{index}: "
                ending = "\n" if piece.finish_reason else ""
                print(label + piece.text_output, end=ending, flush=True)
            pieces.append(piece)
    return print_reply(index, request, pieces, is_text_printed=is_live)


async def ask_batch(transport: TritonGrpc, requests: list[Request]) -> list[list[str]]:
    rows: list[list[Output]] = [[] for _ in requests]
    for piece in await transport.send_batch(requests):
        rows[piece.batch_index].append(piece)
    return [print_reply(index, requests[index], pieces) for index, pieces in enumerate(rows)]


def print_reply(
    index: int, request: Request, pieces: list[Output], is_text_printed: bool = False
) -> list[str]:
    """Returns the text of each sequence."""
    sequences: list[list[Output]] = [[] for _ in range(request.num_sequences)]
    for piece in pieces:
        sequences[piece.sequence_index].append(piece)
    outputs = list(map(join_outputs, sequences))
    for number, output in enumerate(outputs):
        if not is_text_printed:
            print(f"{index} [{number}]:" if len(outputs) > 1 else f"{index}:", output.text_output)
        if request.return_log_probs:
            print("output_log_probs:", [round(token["logprob"], 6) for token in output.logprobs])
            print("cum_log_probs:", round(output.cum_log_probs, 6))
    return [output.text_output for output in outputs]


async def run(flags: argparse.Namespace) -> None:
    inputs = {name: value for name, value in vars(flags).items() if name in INPUTS}
    requests = [checked_request(inputs | {"text_input": text}) for text in read_texts(flags.prompt)]
    url = f"grpc://{flags.url}" if flags.url and "://" not in flags.url else flags.url
    if (endpoint := Endpoint.resolve(url, None, None)).protocol != "grpc":
        raise RequestError(f"{endpoint.url} is no gRPC address: pass --url HOST:8001")
    async with TritonGrpc(endpoint, flags.model_name, flags.request_id) as transport:
        if flags.batch_inputs:
            outputs = await ask_batch(transport, requests)
        else:
            outputs = [await ask(transport, *each) for each in enumerate(requests)]
    if flags.check_outputs:
        expected = read_texts(flags.expected_outputs)
        if [set(texts) for texts in outputs] != [{text} for text in expected]:
            raise RequestError(f"expected {expected}, got {outputs}")


if __name__ == "__main__":
    try:
        asyncio.run(run(parse_flags()))
    except JackstayError as error:
        sys.exit(f"error: {error}")
