"""Triton's HTTP. It notices that a client has left only when it writes, so every reply streams."""

from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import quote

from jackstay.client.transports.base import RemoteTransport
from jackstay.client.transports.endpoint import Endpoint
from jackstay.client.transports.http import HttpSession
from jackstay.client.transports.triton import DEFAULT_MODEL, input_values, to_outputs
from jackstay.errors import JackstayError
from jackstay.types import Output, Request, join_outputs


class TritonHttp(RemoteTransport):
    def __init__(self, endpoint: Endpoint, model: str | None) -> None:
        super().__init__(endpoint)
        self._session = HttpSession(endpoint)
        self._model_path = f"/v2/models/{quote(model or DEFAULT_MODEL, safe='')}"

    async def _exchange(self, request: Request) -> AsyncGenerator[list[Output], None]:
        body = input_values(request) | {"stream": True}
        events = self._session.post(f"{self._model_path}/generate_stream", body)
        held: dict[int, list[Output]] = defaultdict(list)
        async with aclosing(events):
            async for event in events:
                # Triton writes a tensor of one element as a scalar.
                columns = {k: v if isinstance(v, list) else [v] for k, v in event.items()}
                pieces = to_outputs(columns)
                if not request.stream:
                    for piece in pieces:
                        held[piece.sequence_index].append(piece)
                    pieces = [
                        join_outputs(held[p.sequence_index]) for p in pieces if p.finish_reason
                    ]
                if pieces:
                    yield pieces

    async def is_ready(self) -> bool:
        try:
            await self._session.get(f"{self._model_path}/ready")
        except JackstayError:
            return False
        return True

    async def aclose(self) -> None:
        await self._session.aclose()
