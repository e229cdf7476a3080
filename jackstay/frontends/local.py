"""`LLM` and `AsyncLLM`: the client's methods on a model in this process, with no Triton."""

import asyncio
import weakref
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jackstay.backends import get_backend
from jackstay.backends.prepare import prepare
from jackstay.client import AsyncClient, Client, background
from jackstay.client.transports import Transport
from jackstay.config import Deployment, ModelSettings
from jackstay.core.pipeline import Pipeline
from jackstay.errors import JackstayError, ServerError, SetupError, first_fault
from jackstay.extras import require_packages
from jackstay.models.tokenizer import Tokenizer
from jackstay.types import Output, Request


class AsyncLLM(AsyncClient):
    """`LLM`, which see, for `asyncio`. Making one blocks while the model is built and loaded."""

    shows_progress = True

    def __init__(self, model: str | Path, backend: str | None = None, **options: Any) -> None:
        require_packages(("transformers", "llguidance"), "local", "A model in this process")
        deployment = prepare(model, _read_settings({**options, "backend": backend}))
        transport = _LocalTransport(deployment.model, _load_pipeline(deployment))
        self._attach(transport, deployment.limits.request_timeout_s)


class LLM(Client):
    """A model in this process, with the methods of `Client`. It opens no port.

    >>> with LLM("smollm2-360m") as llm:
    ...     people = llm.generate_many(texts, Person)

    Args:
        model: An alias, a hub id or a folder.
        backend: Any but `cpp`, which needs Triton. Default: the first that can run the model here.
        options: The model flags of `jackstay serve`, such as `max_seq_len` and `kv_cache_mib`.
    """

    def __init__(self, model: str | Path, backend: str | None = None, **options: Any) -> None:
        self.aio = AsyncLLM(model, backend, **options)


def _read_settings(options: dict[str, Any]) -> ModelSettings:
    try:
        return ModelSettings.from_flat(options)
    except ValidationError as error:
        raise SetupError(first_fault(error)) from None


def _load_pipeline(deployment: Deployment) -> Pipeline:
    backend = get_backend(deployment.backend)
    if backend.launch.uses_mpirun(deployment.world_size, num_nodes=1):
        raise SetupError(
            f"The {backend.name} backend needs a process for each of its GPUs. Use `jackstay "
            "serve`, or the pytorch backend, which starts its own."
        )
    tokenizer = Tokenizer(deployment.checkpoint_dir, deployment.trust_remote_code)
    return Pipeline(tokenizer, backend.load_runtime(deployment, tokenizer), deployment.limits)


class _LocalTransport(Transport):
    """The pipeline runs on the `background` loop, so callers' own loops may come and go."""

    def __init__(self, name: str, pipeline: Pipeline) -> None:
        self.name = name
        self._pipeline: Pipeline | None = pipeline
        self._answers: set[Future[None]] = set()
        # A notebook cell that is run again drops its model without closing it.
        self._close_pipeline = weakref.finalize(self, pipeline.close)

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        if self._pipeline is None:
            raise self._closed()
        loop = asyncio.get_running_loop()
        inbox: asyncio.Queue[list[Output] | None] = asyncio.Queue()

        def deliver(outputs: list[Output] | None, _is_last: bool = True) -> None:
            try:
                loop.call_soon_threadsafe(inbox.put_nowait, outputs)
            except RuntimeError:  # The caller's loop is closed, so nobody reads the rest.
                answer.cancel()

        answer = background.submit(self._pipeline.answer(request, deliver))
        self._answers.add(answer)
        answer.add_done_callback(self._answers.discard)
        answer.add_done_callback(lambda _: deliver(None))
        try:
            while (outputs := await inbox.get()) is not None:
                if news := [output for output in outputs if output.has_news]:
                    yield news
        finally:
            answer.cancel()
        if answer.cancelled():
            raise self._closed()
        if isinstance(error := answer.exception(), JackstayError):
            raise error
        if error:
            raise ServerError(f"{self.name} failed with {error!r}") from error

    async def is_ready(self) -> bool:
        return self._pipeline is not None and self._pipeline.find_failure() is None

    async def aclose(self) -> None:
        self._pipeline = None
        for answer in self._answers.copy():
            answer.cancel()
        await asyncio.to_thread(self._close_pipeline)

    def _closed(self) -> SetupError:
        return SetupError(f"the LLM of {self.name} has been closed")
