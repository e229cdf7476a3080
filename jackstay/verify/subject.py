"""The server under test, as the checks see it."""

import re
from contextlib import aclosing
from typing import Any

import httpx

from jackstay.client.transports import Transport
from jackstay.errors import RequestError, UnavailableError
from jackstay.types import Output, Request, join_outputs

# It hints at no format, so a reply fits a guide only if the guide made it.
PROMPT = "Once upon a time there was"
TIMEOUT_S = 120


class Failure(Exception):
    """The server did something that it must not."""


class Skip(Exception):
    """The check does not apply to this server."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


def make_request(kind: str | None = None, guide: str | None = None, **inputs: Any) -> Request:
    """Not validated, since some checks send what the server must refuse."""
    usual = Request(text_input=PROMPT, max_tokens=200, timeout_s=TIMEOUT_S)
    inputs |= {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    return usual.model_copy(update=inputs)


class Subject:
    def __init__(self, transport: Transport, metrics_url: str | None) -> None:
        self.transport = transport
        self.metrics_url = metrics_url

    async def ask(self, *guide: str, **inputs: Any) -> Output:
        return join_outputs(await self.ask_in_pieces(*guide, **inputs))

    async def ask_in_pieces(self, *guide: str, **inputs: Any) -> list[Output]:
        async with aclosing(self.transport.send(make_request(*guide, **inputs))) as responses:
            return [piece async for pieces in responses for piece in pieces]

    async def expect_refusal(self, cause: str, *guide: str, **inputs: Any) -> None:
        """The server must blame the request, in words that hold `cause`."""
        try:
            answer = await self.ask(*guide, **inputs)
        except RequestError as error:
            expect(cause in str(error), f"the refusal does not name {cause}: {error}")
        else:
            raise Failure(f"{guide or inputs} must be refused, but got {answer.text_output!r}")

    async def read_metric(self, name: str) -> float:
        return sum(float(sample.rpartition(" ")[2]) for sample in await self._read_samples(name))

    async def read_labels(self, name: str) -> dict[str, str]:
        return dict(re.findall(r'(\w+)="([^"]*)"', (await self._read_samples(name))[0]))

    async def _read_samples(self, name: str) -> list[str]:
        assert self.metrics_url
        try:
            async with httpx.AsyncClient() as client:
                page = (await client.get(self.metrics_url)).raise_for_status().text
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise UnavailableError(f"no metrics at {self.metrics_url}: {error}") from None
        samples = [line for line in page.splitlines() if line.startswith(name + "{")]
        expect(samples, f"{self.metrics_url} has no {name}")
        return samples
