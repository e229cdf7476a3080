"""The requests of NVIDIA's guided decoding walkthrough, sent as NVIDIA's own clients send them."""

import json
import queue
import re

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

from jackstay.types import MODEL_NAMES
from tests.server.front_door import post
from tests.server.scripted import guided

PROMPT = "What is the year after 2024? Answer:"
SCHEMA = {
    "properties": {"answer": {"title": "Answer", "type": "integer"}},
    "required": ["answer"],
    "title": "Answer",
    "type": "object",
}
GUIDES = {
    "none": ({}, r"(?s).*"),
    "json": ({"guided_decoding_guide_type": "json"}, r"\[.*\]|\{.*\}"),
    "json_schema": (guided("json_schema", SCHEMA), r'\{"answer": -?\d+\}'),
    "regex": (guided("regex", r"\d+"), r"\d+"),
    "ebnf_grammar": (guided("ebnf_grammar", "root ::= [0-9]+"), r"\d+"),
}
ALWAYS_SENT = {
    "text_input": PROMPT,
    "max_tokens": 30,
    "stream": False,
    "beam_width": 1,
    "temperature": 1.0,
    "exclude_input_in_output": True,
}
DTYPES = {str: object, int: np.int32, bool: bool, float: np.float32}

pytestmark = pytest.mark.parametrize("model", MODEL_NAMES)


def infer(server, model, values, output_names):
    """A result and an error for each response."""
    inputs = []
    for name, value in values.items():
        array = np.array([[value]], DTYPES[type(value)])
        inputs.append(grpcclient.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    answers = queue.Queue()
    with grpcclient.InferenceServerClient(server.grpc_url.removeprefix("grpc://")) as client:
        client.start_stream(lambda result, error: answers.put((result, error)))
        outputs = [grpcclient.InferRequestedOutput(name) for name in output_names]
        client.async_stream_infer(model, inputs, outputs=outputs, request_id="1")
        client.stop_stream()
    return answers.queue


def over_grpc(server, model, values):
    """The text and the error, of which one is None."""
    results, errors = zip(*infer(server, model, values, ["text_output"]), strict=True)
    if errors[-1]:
        return None, str(errors[-1])
    return "".join(result.as_numpy("text_output")[0].decode() for result in results), None


def over_http(server, model, values):
    answer = post(server, values, model=model)
    assert answer.status == (400 if answer.error else 200)
    return answer.last.get("text_output"), answer.error


@pytest.mark.parametrize("send", [over_grpc, over_http])
@pytest.mark.parametrize("name", GUIDES)
def test_the_five_requests(server, model, send, name):
    guide, pattern = GUIDES[name]
    text, error = send(server, model, ALWAYS_SENT | guide)
    if error:  # This small model may sample its way into the limit.
        assert guide
        assert "`max_tokens` (30)" in error
    else:
        assert re.fullmatch(pattern, text)


@pytest.mark.parametrize("stream", [False, True])
def test_without_its_flag_nvidias_client_asks_for_the_echo(server, model, stream):
    values = ALWAYS_SENT | guided("regex", r" 20\d\d") | {"exclude_input_in_output": False}
    text, _ = over_grpc(server, model, values | {"stream": stream})
    assert re.fullmatch(re.escape(PROMPT) + r" 20\d\d", text)


def test_numbers_come_in_nvidias_shapes(server, model):
    values = {"text_input": "Hi", "max_tokens": 1, "num_return_sequences": 2}
    names = ["sequence_index", "num_input_tokens", "num_output_tokens"]
    ((result, _),) = infer(server, model, values, names)
    assert [result.as_numpy(name).tolist() for name in names] == [[[0], [1]], *[[[1], [1]]] * 2]


def test_each_sequence_has_its_own_response_as_nvidias_client_expects(server, model):
    values = ALWAYS_SENT | guided("regex", "ok") | {"num_return_sequences": 3}
    answers = infer(server, model, values, ["text_output", "sequence_index"])
    assert [
        (result.as_numpy("sequence_index").tolist(), result.as_numpy("text_output").tolist())
        for result, _ in answers
    ] == [([[index]], [b"ok"]) for index in range(3)]


def test_the_curl_line(server, model):
    body = {"text_input": PROMPT, "max_tokens": 20, "bad_words": "", "stop_words": ""}
    body |= {"pad_id": 2, "end_id": 2, "guided_decoding_guide_type": "json"}
    text, error = over_http(server, model, body)
    if error:
        assert "`max_tokens` (20)" in error
    else:
        assert isinstance(json.loads(text), dict | list)
