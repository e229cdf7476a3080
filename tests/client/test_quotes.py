"""Quotes from a real model, through every interface."""

import json

import openai
import pytest
from pydantic import BaseModel

from jackstay import Client, Guide, Quote

NOTE = 'Ida wrote:\n"We fly to São Paulo."'
PROMPT = "Where does Ida fly? Answer as JSON."


class Trip(BaseModel):
    city: Quote


def book_flight(city: Quote) -> None:
    """Book a flight to a city."""


@pytest.mark.parametrize("url", ["grpc_url", "http_url", "openai_url"])
def test_replies_streams_and_calls_have_offsets(server, url):
    options = {"quote_source": NOTE, "max_tokens": 60}
    with Client(getattr(server, url)) as client:
        reply = client.reply(PROMPT, Trip, **options)
        assert NOTE[slice(*reply.quotes["/city"])] == reply.value.city

        with client.stream(NOTE, Guide.json_schema(Trip), raw=True, max_tokens=60) as stream:
            text = "".join(stream)
        assert NOTE[slice(*stream.reply.quotes["/city"])] == json.loads(text)["city"]

        options |= {"tools": [book_flight], "tool_choice": "book_flight"}
        with client.stream(PROMPT, **options) as stream:
            list(stream)
        for [call] in (client.reply(PROMPT, **options).tool_calls, stream.reply.tool_calls):
            assert NOTE[slice(*call.quotes["/city"])] == call.arguments["city"]


def test_the_responses_api_has_offsets(server):
    with openai.OpenAI(base_url=server.openai_url, api_key="unused") as sdk:
        response = sdk.responses.parse(model="smollm2-135m", input=NOTE, text_format=Trip)
    [quote] = response.output[0].quotes
    assert NOTE[quote["start"] : quote["end"]] == response.output_parsed.city
