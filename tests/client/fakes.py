"""Servers that answer at once, as a test tells them to.

`python -m tests.client.fakes` serves an echoing Triton on a free port, and prints its URL.
"""

import json
import math
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import deserialize_bytes_tensor, triton_to_np_dtype

from jackstay.errors import JackstayError, RequestError


def last_prompt(inputs):
    return inputs.get("text_input") or json.loads(inputs["messages"])[-1]["content"]


class FakeTriton(service_pb2_grpc.GRPCInferenceServiceServicer):
    """`answer(prompt)` gives a text, or yields its parts, or raises a `JackstayError`.

    It may also give a dict of texts and their probabilities, of which the likeliest is the reply.
    """

    def __init__(self, answer=str):
        self.answer = answer
        self.gives_probabilities = True
        self.requests = []
        self.cancelled = threading.Event()
        self.port = 0
        self.start()

    def start(self):
        self._server = grpc.server(ThreadPoolExecutor(80))
        service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(self, self._server)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.url = f"grpc://127.0.0.1:{self.port}"
        self._server.start()

    def stop(self):
        self._server.stop(None).wait()

    @property
    def prompts(self):
        return [last_prompt(inputs) for inputs in self.requests]

    def ModelReady(self, request, context):
        return service_pb2.ModelReadyResponse(ready=True)

    def ModelStreamInfer(self, requests, context):
        inputs = _read_inputs(next(requests))
        self.requests.append(inputs)
        is_over = threading.Event()
        context.add_callback(lambda: is_over.is_set() or self.cancelled.set())
        try:
            yield from self._respond(inputs)
        except JackstayError as error:
            yield service_pb2.ModelStreamInferResponse(error_message=error.to_wire())
        is_over.set()

    def _respond(self, inputs):
        if not self.gives_probabilities and inputs.keys() & {"return_log_probs", "score_options"}:
            raise RequestError("this backend has no logprobs")
        answer = self.answer(last_prompt(inputs))
        if "score_options" in inputs:
            for index, option in enumerate(inputs["score_options"]):
                logprob = math.log(answer[option])
                yield _response(option, "stop", sequence_index=index, cum_log_probs=logprob)
        elif isinstance(answer, dict):
            yield _likeliest(answer, inputs.get("return_log_probs"))
        elif isinstance(answer, str):
            yield _response(answer, "stop")
        else:
            yield from (_response(part, "") for part in answer)
            yield _response("", "stop")


def _read_inputs(request):
    """Decoded by NVIDIA's own code, so that ours is checked against it."""
    inputs = {}
    for tensor, raw in zip(request.inputs, request.raw_input_contents, strict=True):
        if tensor.datatype == "BYTES":
            values = [text.decode() for text in deserialize_bytes_tensor(raw)]
        else:
            values = np.frombuffer(raw, triton_to_np_dtype(tensor.datatype)).tolist()
        inputs[tensor.name] = values if tensor.name.endswith(("_words", "_options")) else values[0]
    return inputs


def _likeliest(probabilities, has_logprobs):
    """One token for each byte. All of the doubt is in the last digit or letter."""
    text = max(probabilities, key=probabilities.get)
    if not has_logprobs:
        return _response(text, "stop")
    tokens = [{"id": 0, "token": "", "bytes": [byte], "logprob": 0.0} for byte in text.encode()]
    logprob = math.log(probabilities[text])
    tokens[len(text.rstrip('"]}').encode()) - 1]["logprob"] = logprob
    return _response(text, "stop", logprobs=json.dumps(tokens), cum_log_probs=logprob)


def _response(text, finish_reason, **more):
    response = service_pb2.ModelStreamInferResponse()
    for name, value in {"text_output": text, "finish_reason": finish_reason, **more}.items():
        if isinstance(value, str):
            datatype, data = "BYTES", struct.pack("<I", len(value.encode())) + value.encode()
        elif isinstance(value, int):
            datatype, data = "INT32", struct.pack("<i", value)
        else:
            datatype, data = "FP32", struct.pack("<f", value)
        response.infer_response.outputs.add(name=name, datatype=datatype, shape=[1])
        response.infer_response.raw_output_contents.append(data)
    return response


class FakeOpenAI(ThreadingHTTPServer):
    """Ignores every guide and says `text`, or fails with `failure`, a status and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _OpenAIHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.owner = "vllm"
        self.models = ["tiny"]
        self.text = "yes"
        self.finish_reason = "stop"
        self.failure = None
        self.bodies = []
        self.authorizations = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class _OpenAIHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        cards = [{"id": name, "owned_by": self.server.owner} for name in self.server.models]
        self._send(200, json.dumps({"data": cards}))

    def do_POST(self):
        fake = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        fake.bodies.append(body)
        fake.authorizations.append(self.headers["authorization"])
        usage = {"prompt_tokens": 7, "completion_tokens": 3}
        usage["prompt_tokens_details"] = {"cached_tokens": 5}

        def event(text, finish_reason):
            key = "delta" if body.get("stream") else "message"
            content = {key: {"content": text}} if "messages" in body else {"text": text}
            return {"choices": [{"index": 0, "finish_reason": finish_reason, **content}]}

        if fake.failure:
            self._send(*fake.failure)
        elif body.get("stream"):
            events = [event(letter, None) for letter in fake.text]
            events += [event("", fake.finish_reason), {"choices": [], "usage": usage}]
            lines = [*(json.dumps(each, ensure_ascii=False) for each in events), "[DONE]"]
            self._send(200, "".join(f"data: {line}\r\n\r\n" for line in lines), "text/event-stream")
        else:
            self._send(200, json.dumps({**event(fake.text, fake.finish_reason), "usage": usage}))

    def _send(self, status, text, content_type="application/json"):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    fake = FakeTriton()
    print(fake.url, flush=True)
    threading.Event().wait()
