"""Triton's HTTP API: `/generate` and `/generate_stream`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from jackstay.client.transports.base import RemoteTransport
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.http import HttpSession
from jackstay.client.transports.triton import DEFAULT_MODEL, input_values, to_outputs
from jackstay.errors import JackstayError
from jackstay.types import Output, Request


class TritonHttp(RemoteTransport):
    def __init__(self, endpoint: Endpoint, model: str | None) -> None:
        super().__init__(endpoint)
        self._session = HttpSession(endpoint)
        self._model_path = f"/v2/models/{quote(model or DEFAULT_MODEL, safe='')}"

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        route = "generate_stream" if request.stream else "generate"
        events = self._session.post(f"{self._model_path}/{route}", input_values(request))
        async with aclosing(events):
            async for event in events:
                # Triton writes a tensor of one element as a scalar.
                columns = {k: v if isinstance(v, list) else [v] for k, v in event.items()}
                if outputs := to_outputs(columns):
                    yield outputs

    async def is_ready(self) -> bool:
        try:
            await self._session.get(f"{self._model_path}/ready")
        except JackstayError:
            return False
        return True

    async def aclose(self) -> None:
        await self._session.aclose()
