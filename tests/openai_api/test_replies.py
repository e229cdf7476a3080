"""Thinking, words and calls in the shapes that the official SDK's types define."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from jackstay.errors import DeadlineError
from jackstay.types import CallPiece, Logprob, Output

HELLO = [{"role": "user", "content": "Hello"}]
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", **FUNCTION}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def call(index, arguments, is_complete):
    piece = CallPiece(
        index=index, id=f"id{index}", name="weather", arguments=arguments, is_complete=is_complete
    )
    return Output(tool_calls=[piece])


def make_turn():
    """Seven steps."""
    calls = [call(0, '{"a"', False), call(0, ": 1}", True), call(1, "{}", True)]
    return [Output(reasoning_output="H"), Output(reasoning_output="m"), "So", *calls]


def respond(http, stream, **fields):
    """The response, once it and every event have been checked against the SDK's types."""
    reply = http.post("/responses", json={"input": "Hello", "stream": stream, **fields})
    assert reply.status_code == 200, reply.text
    if not stream:
        return Response.model_validate(reply.json())
    blocks = [block.split("\n") for block in reply.text.strip().split("\n\n")]
    events = [EVENT.validate_json(data.removeprefix("data: ")) for _, data in blocks]
    assert [name for name, _ in blocks] == [f"event: {event.type}" for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    return events[-1].response


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.mark.parametrize(("max_tokens", "reason"), [(9, "tool_calls"), (5, "length")])
def test_a_chat_with_calls(scripted_sdk, model, stream, max_tokens, reason):
    model.replies = [make_turn()]
    tools = [{"type": "function", "function": FUNCTION}]
    fields = {"model": "scripted", "messages": HELLO, "tools": tools, "max_tokens": max_tokens}
    if stream:
        with scripted_sdk.chat.completions.stream(**fields) as chunks:
            list(chunks)
            (choice,) = chunks.current_completion_snapshot.choices
    else:
        (choice,) = scripted_sdk.chat.completions.create(**fields).choices
    calls = [(one.id, one.function.arguments) for one in choice.message.tool_calls or ()]
    assert (choice.message.reasoning, choice.message.content) == ("Hm", "So")
    assert choice.finish_reason == reason
    cut = [("id0", '{"a"')] if stream else []
    assert calls == (cut if reason == "length" else [("id0", '{"a": 1}'), ("id1", "{}")])


def test_a_response_goes_back_as_the_turn_that_it_was(http, model, stream):
    model.replies = [make_turn()]
    response = respond(http, stream, tools=TOOLS)
    assert (response.status, response.output_text) == ("completed", "So")
    assert response.usage.total_tokens == 17

    results = [{"type": "function_call_output", "call_id": f"id{n}", "output": "7"} for n in (0, 1)]
    items = [*HELLO, *(item.model_dump(by_alias=True) for item in response.output), *results]
    assert respond(http, stream, input=items, instructions="Be brief.").output_text == ""
    system, user, turn, *answers = json.loads(model.requests[1].messages)
    assert (system, [user]) == ({"role": "system", "content": "Be brief."}, HELLO)
    assert (turn["reasoning"], turn["content"]) == ("Hm", "So")
    assert [one["function"]["arguments"] for one in turn["tool_calls"]] == ['{"a": 1}', "{}"]
    assert [answer["tool_call_id"] for answer in answers] == ["id0", "id1"]


def test_a_cut_response_is_incomplete_and_holds_no_finished_call(http, model, stream):
    model.replies = [make_turn()]
    response = respond(http, stream, tools=TOOLS, max_output_tokens=5)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert [item.status for item in response.output[2:]] == (["incomplete"] if stream else [])


def test_a_response_has_logprobs_if_asked(http, model, stream):
    rival = Logprob(id=2, token="b", bytes=[98], logprob=-2.0)
    model.replies = [Output("a", logprobs=[{**rival, "token": "a", "top": [rival]}])]
    (token,) = respond(http, stream, top_logprobs=1).output[0].content[0].logprobs
    assert (token.token, token.top_logprobs[0].token) == ("a", "b")
    assert (model.requests[0].return_log_probs, model.requests[0].top_logprobs) == (True, 1)


def test_the_fields_of_a_response_reach_the_core(http, model):
    schema = {"type": "json_schema", "name": "n", "strict": True, "schema": {"type": "object"}}
    allowed = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "weather"}],
    }
    fields = {"text": {"format": schema}, "reasoning": {"effort": "low"}, "truncation": "auto"}
    respond(http, False, tools=TOOLS, tool_choice=allowed, max_output_tokens=100, **fields)
    assert (
        model.requests[0].model_dump().items()
        >= {
            "guided_decoding_guide": '{"type":"object"}',
            "thinking_budget": 50,
            "truncate_prompt_tokens": -1,
            "tool_choice": "required",
            "allowed_tools": ["weather"],
        }.items()
    )


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the earlier items"),
        ({"conversation": "c"}, "conversation", "send the earlier items"),
        ({"background": True}, "background", "stream"),
        (
            {"tools": [{"type": "web_search"}]},
            "tools[0]",
            "'web_search' is not supported; define a",
        ),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "send the item itself"),
        (
            {"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]},
            "input[0].call_id",
            "send the earlier items",
        ),
    ],
)
def test_what_needs_state_or_hosted_tools_is_refused_with_advice(http, fields, param, advice):
    reply = http.post("/responses", json={"input": "Hello", **fields})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert advice in reply.json()["error"]["message"]


def test_a_failure_inside_a_streamed_response_is_raised(scripted_sdk, model):
    model.replies = [["So", DeadlineError("Too late.")]]
    with pytest.raises(openai.APIError, match="Too late"):
        list(scripted_sdk.responses.create(model="scripted", input="Hello", stream=True))
