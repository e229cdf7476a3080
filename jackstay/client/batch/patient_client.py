"""Requests that wait out a server's restart or full queue, and the errors that end a run."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_random

from jackstay import errors
from jackstay.client.async_client import AsyncClient
from jackstay.client.batch.progress import Progress

T = TypeVar("T")
Call = Callable[[AsyncClient], Awaitable[T]]


class PatientClient:
    def __init__(self, client: AsyncClient, patience_s: float, progress: Progress) -> None:
        self._client = client
        self._patience_s = patience_s
        self._progress = progress
        self._has_met_server = False

    async def look_for_server(self) -> None:
        self._has_met_server = await self._client.is_ready()

    async def call(self, call: Call[T]) -> T:
        """A server that was never there is not waited for."""
        try:
            return await self._try(call)
        except errors.UnavailableError:
            if not self._has_met_server:
                raise
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(errors.UnavailableError),
            stop=stop_after_delay(self._patience_s),
            wait=wait_random(0, 0.5),
            reraise=True,
        )
        self._progress.num_waiting += 1
        try:
            return await retrying(self._try, call)
        finally:
            self._progress.num_waiting -= 1

    async def would_meet_every_row(self, error: errors.JackstayError) -> bool:
        if isinstance(error, errors.UnavailableError):
            return not await self._client.is_ready()
        if isinstance(error, errors.GuideError):
            return not self._progress.num_resumed + self._progress.num_answered
        return isinstance(error, errors.AuthenticationError | errors.SetupError)

    async def _try(self, call: Call[T]) -> T:
        try:
            result = await call(self._client)
        except (errors.ServerError, errors.DeadlineError) as error:
            if await self._client.is_ready():
                raise
            # The server is going down, or the URL leads to something else.
            raise errors.UnavailableError(str(error)) from error
        self._has_met_server = True
        return result
