"""The real API on a real socket, in front of a model that says what a test tells it to."""

import asyncio
import contextlib
import socket
import threading
from types import SimpleNamespace

import uvicorn

from jackstay.client.transports import RemoteTransport
from jackstay.frontends.gateway.access import NO_TENANT
from jackstay.frontends.openai.app import create_app
from jackstay.types import Output, join_outputs

HANG = object()


class ScriptedModel(RemoteTransport):
    """Answers each request with the next of `replies`, a character a token.

    A reply is a text, or a list of texts, pieces, errors to raise and HANG.
    """

    def __init__(self):
        super().__init__(SimpleNamespace(url="grpc://scripted"))
        self.reset()

    def reset(self):
        self.replies = []
        self.requests = []
        self.ready = True
        self.is_hanging = threading.Event()
        self.was_cancelled = threading.Event()

    def answer(self, request):
        return self.replies.pop(0) if self.replies else ""

    async def _exchange(self, request):
        self.requests.append(request)
        reply = self.answer(request)
        steps = [step for part in as_list(reply) for step in as_steps(part)]
        is_cut = request.max_tokens is not None and len(steps) > request.max_tokens
        whole = Output(num_input_tokens=10)
        for step in steps[: request.max_tokens]:
            if isinstance(step, Exception):
                raise step
            if step is HANG:
                await self._hang()
            whole.num_output_tokens += 1
            if request.stream:
                step.num_input_tokens, step.num_output_tokens = 10, whole.num_output_tokens
                yield [step]
            else:
                whole.text_output += step.text_output
                whole.reasoning_output += step.reasoning_output
                whole.tool_calls += step.tool_calls
                whole.logprobs += step.logprobs
        whole.finish_reason = "length" if is_cut else "stop"
        yield [join_outputs([whole])]

    async def _hang(self):
        self.is_hanging.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.was_cancelled.set()

    async def is_ready(self):
        return self.ready

    async def aclose(self):
        pass


def as_list(reply):
    return reply if isinstance(reply, list) else [reply]


def as_steps(part):
    return [Output(char) for char in part] if isinstance(part, str) else [part]


@contextlib.contextmanager
def serve(model):
    """Yield the API's /v1 URL."""
    api = create_app({NO_TENANT: model}, ["scripted", "Org/Scripted"])

    async def app(scope, receive, send):
        await api(scope | {"tenant": NO_TENANT}, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join()
